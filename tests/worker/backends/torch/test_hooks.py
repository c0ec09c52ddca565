"""Every hook of a worker equals the block's arithmetic written out, whatever the scheduler does."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rolltap._wire.hooks import NAMES
from rolltap.client import Capture, InvalidRequestError
from rolltap.worker.backends.torch.runners.cache_runner import CacheRunner
from tests.support import reference
from tests.support.activations import MODELS, assert_same, every_hook, hooked_model, narrowed, solo_activations
from tests.support.models import tiny_model
from tests.worker.families import FAMILIES
from tests.worker.harness import Bench, prompt, submission

SOME = ["token_ids", "resid_post", "k", "attn_pattern", "attn_scores", "mlp_out:norm", "final_logits"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: hooked_model(tmp_path_factory.mktemp(name), name) for name in MODELS}


@pytest.fixture(params=MODELS)
def model(models, request):
    return models[request.param]


def consumed(bench, request, index=0):
    return [*request.prompt, *bench.of(request)[index].tokens][:-1]


def taken(bench, request, start=0):
    return bench.sink.read(start, request.rollouts[0].request_id)


def finished(bench, tokens, capture, **options):
    request = bench.submit(submission(tokens, capture=capture, **{"max_tokens": 4, **options}))
    bench.finish()
    return request


def expected(bench, request, hooks, layers=None, start=0, end=None, index=0):
    return {
        (hook, layer): narrowed(hook, values, start, end)
        for (hook, layer), values in solo_activations(bench.model, consumed(bench, request, index)).items()
        if hook in hooks and (layers is None or layer is None or layer in layers)
    }


def assert_all_same(actual, wanted):
    assert wanted
    assert actual.keys() == wanted.keys()
    for site, values in wanted.items():
        assert_same(actual[site], values, site)


def test_the_three_models_cover_every_name(models):
    """tests/tap/test_lens_names.py has the hooks that only a few families have."""
    rare = {"embed_ln", *(name for name in NAMES if name.endswith("_scaled"))}
    assert {hook for model in models.values() for hook in every_hook(model) if ":" not in hook} == set(NAMES) - rare


@pytest.mark.parametrize("settings", [{}, {"max_step_tokens": 7}], ids=["roomy", "chunked prefill"])
def test_every_hook_of_overlapping_requests(model, device, settings):
    bench, hooks, requests = Bench(model, device, **settings), every_hook(model), []
    assert {hook.name for hook in bench.engine.description.capabilities.hooks} & {*NAMES} == {*hooks} & {*NAMES}
    for length, max_tokens in [(19, 5), (1, 9), (6, 1)]:
        requests.append(bench.submit(submission(prompt(length), capture=Capture(hooks), max_tokens=max_tokens)))
        bench.step()
    bench.finish()
    for request in requests:
        assert_all_same(taken(bench, request), expected(bench, request, hooks))


def test_preempted_positions_are_taken_once(model, device):
    bench = Bench(model, device, pages=8 if reference.load(model).config.model_type == "gpt2" else 4)  # 64 tokens
    requests = [bench.submit(submission(prompt(14, seed), capture=Capture(SOME), max_tokens=22)) for seed in range(3)]
    bench.finish()
    assert sum(bench.step_tokens) > 3 * 35
    for request in requests:
        assert_all_same(taken(bench, request), expected(bench, request, SOME))


def test_samples_share_the_prompts_rows_and_attend_to_its_keys(model, device):
    bench = Bench(model, device)
    request = finished(bench, prompt(20), Capture(SOME), n=3)
    assert len({tuple(result.tokens) for result in bench.of(request)}) == 3
    sent, owner = bench.sink.sent, request.rollouts[0].request_id
    shared = [rows for rows in sent if rows.start < 20]
    assert {rows.request_id for rows in shared} == {owner}
    for index, rollout in enumerate(request.rollouts):
        bench.sink.sent = shared + [rows for rows in sent if rows.start >= 20 and rows.request_id == rollout.request_id]
        actual = bench.sink.read(0, *dict.fromkeys([owner, rollout.request_id]))
        assert_all_same(actual, expected(bench, request, SOME, index=index))


def test_different_captures_side_by_side(model, device):
    bench = Bench(model, device)
    cases = [  # each with its layers and its positions, for a prompt of 9 tokens
        (Capture(SOME, [2, 0]), [0, 2], 0, None),
        (Capture(["resid_post", "q", "embed"], [range(1, 3)]), [1, 2], 0, None),
        (Capture(["attn_pattern", "z:norm"], "0-1"), [0, 1], 0, None),
        (Capture(SOME, tokens="prompt"), None, 0, 9),
        (Capture(SOME, tokens="output"), None, 9, None),
        (Capture(SOME, tokens=range(3, 11)), None, 3, 11),
        (Capture(SOME, tokens=range(4, 5)), None, 4, 5),
        (Capture(SOME, tokens=range(11, 500)), None, 11, None),
    ]
    captures = [None, *(case[0] for case in cases), Capture(SOME, tokens=range(14, 20))]
    plain, *requests, too_late = [
        bench.submit(submission(prompt(9, seed), capture=capture, max_tokens=6))
        for seed, capture in enumerate(captures)
    ]
    bench.finish()
    assert bench.step_tokens == [90] + [10] * 5
    for request, (capture, *narrowing) in zip(requests, cases, strict=True):
        assert_all_same(taken(bench, request, narrowing[1]), expected(bench, request, capture.hooks, *narrowing))
    assert taken(bench, plain) == taken(bench, too_late) == {}
    for request in [plain, *requests]:  # asking for more logits must not change which are sampled from
        (result,) = bench.of(request)
        solo = reference.solo(model, request.prompt, result.tokens)
        reference.assert_logprobs(solo.logprobs(), result["token_ids"], result["logprobs"])


def test_a_window_lets_the_prefix_before_it_come_from_the_cache(model, device):
    bench = Bench(model, device)
    finished(bench, prompt(50), None)
    request = finished(bench, prompt(50), Capture(SOME, tokens=range(40, 52)))
    assert request.cached_tokens == 32
    assert_all_same(taken(bench, request, 40), expected(bench, request, SOME, start=40, end=52))


def test_a_scored_sequence(model, device):
    bench = Bench(model, device, max_step_tokens=8)
    request = bench.submit(submission(prompt(5), capture=Capture(SOME), scored=prompt(13)))
    bench.finish()
    assert consumed(bench, request) == prompt(5) + prompt(13)[:-1]
    assert_all_same(taken(bench, request), expected(bench, request, SOME))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_smaller_dtype_rounds_all_but_integers_and_norms(model, device, name):
    bench, capture = Bench(model, device), Capture(every_hook(model))
    messages = [submission(prompt(7), capture=each, max_tokens=3) for each in (capture, replace(capture, dtype=name))]
    full, small = map(bench.submit, messages)
    bench.finish()
    assert consumed(bench, full) == consumed(bench, small)
    actual, wanted = taken(bench, small), expected(bench, full, capture.hooks)
    assert_all_same(taken(bench, full), wanted)
    assert actual.keys() == wanted.keys()
    for site, values in wanted.items():
        if values.dtype == np.int32 or site[0].endswith(":norm"):
            assert_same(actual[site], values, site)
        else:
            assert actual[site].dtype.name == name
            assert_same(
                actual[site].astype(np.float32),
                values,
                site,
                reference.TOLERANCE + torch.finfo(getattr(torch, name)).eps,
            )


def test_a_value_that_float16_cannot_hold_fails_its_request_alone(models, device):
    bench = Bench(models["llama"], device)
    bench.engine.model.model.embed_tokens.weight.data[7, 0] = 1e5
    cases = [([5, 7, 9], "float16"), ([5, 6, 9], "float16"), ([5, 7, 9], "bfloat16")]
    messages = [submission(ids, capture=Capture(["embed"], dtype=dtype), max_tokens=1) for ids, dtype in cases]
    too_large, *others = map(bench.submit, messages)
    bench.finish()
    assert "embed has a value beyond 65,504" in str(bench.of(too_large)[0].failure)
    for request in others:
        assert len(bench.of(request)[0].tokens) == 1
        assert np.isfinite(taken(bench, request)["embed", None].astype(np.float32)).all()


def test_a_bfloat16_model_gives_its_own_dtype_unless_asked(models, device):
    bench, capture = Bench(models["llama"], device, "bfloat16"), Capture(every_hook(models["llama"]))
    for name in (None, "float32"):
        request = finished(bench, prompt(12), replace(capture, dtype=name))
        actual = taken(bench, request)
        for site, values in expected(bench, request, capture.hooks).items():
            own = values.dtype.name if values.dtype == np.int32 or site[0].endswith(":norm") else name or "bfloat16"
            assert actual[site].dtype.name == own, site
            seen = np.isfinite(values)
            assert np.array_equal(np.isfinite(actual[site]), seen)
            error = actual[site].astype(np.float32)[seen] - values[seen]
            assert np.linalg.norm(error) < 0.2 * np.linalg.norm(values[seen]), site


def test_modules_by_path(models, device):
    bench = Bench(models["gpt2"], device)
    paths = ["transformer.h.*.mlp.act", "transformer.h.1.attn", "transformer.h.1.ln_2:norm", "transformer.wpe"]
    request = finished(bench, prompt(6), Capture(paths, [0, 2]))
    solo = solo_activations(bench.model, consumed(bench, request))
    wanted = {
        **{("transformer.h.*.mlp.act", layer): solo["mlp_post", layer] for layer in (0, 2)},
        ("transformer.h.*.attn", 1): solo["attn_out", 1],
        ("transformer.h.*.ln_2:norm", 1): solo["ln2:norm", 1],
        ("transformer.wpe", None): reference.load(bench.model).transformer.wpe.weight[:9].detach().numpy(),
    }
    assert_all_same(taken(bench, request), wanted)


def test_a_path_means_the_layers_that_have_it(models, device):
    bench = Bench(models["qwen3_moe"], device)
    request = finished(bench, prompt(6), Capture(["model.layers.*.mlp.experts", "model.layers.*.mlp.down_proj"]))
    solo = solo_activations(bench.model, consumed(bench, request))
    names = ["experts", "down_proj", "experts"]
    wanted = {(f"model.layers.*.mlp.{name}", layer): solo["mlp_out", layer] for layer, name in enumerate(names)}
    assert_all_same(taken(bench, request), wanted)


@pytest.mark.parametrize(
    ("capture", "problem"),
    [
        (Capture(["model.layers"]), "no hook 'model.layers'"),  # never runs
        (Capture(["lm_head"]), "no hook 'lm_head'.*final_logits"),  # sees only some tokens
        (Capture(["model.layers.0.mlp.experts.act_fn"]), "no hook"),  # its rows are sorted by expert
        (Capture(["model.layers.3.mlp"]), "on layer 3"),
        (Capture(["router_logits"], [0, 1]), r"no router_logits on layer 1, only on \[0, 2\]"),
        (Capture(["attn_pattern:norm"]), "has no norm"),
    ],
)
def test_what_has_no_row_for_each_token_is_refused(models, capture, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        Bench(models["qwen3_moe"]).submit(submission(prompt(3), capture=capture))


def test_transformer_lens_spellings(model, device):
    bench = Bench(model, device)
    spellings = {
        "hook_embed": ("embed", None),
        "blocks.0.hook_resid_mid": ("resid_mid", 0),
        "blocks.2.attn.hook_pattern": ("attn_pattern", 2),
        "blocks.1.mlp.hook_post": ("mlp_post", 1),
        "blocks.2.ln1.hook_normalized:norm": ("ln1_normalized:norm", 2),
        "blocks.0.ln2.hook_normalized": ("ln2_normalized", 0),
        "blocks.1.hook_mlp_in": ("ln2_in", 1),
        "blocks.1.hook_in": ("resid_pre", 1),
        "blocks.2.hook_out": ("resid_post", 2),
        "attn.hook_v": ("v", 1),
        "ln_final.hook_normalized": ("final_ln_normalized", None),
    }
    request = finished(bench, prompt(6), Capture([*spellings], [1]))
    solo = solo_activations(model, consumed(bench, request))
    assert_all_same(taken(bench, request), {site: solo[site] for site in spellings.values()})


@pytest.mark.parametrize("start", [0, 3])
def test_the_recomputed_mark_may_end_inside_a_pass(model, device, start):
    bench = Bench(model, device, max_step_tokens=8)
    message = submission(prompt(20), capture=Capture(SOME, tokens=range(start, 99)), max_tokens=3)
    message.recomputed_end = 11
    request = bench.submit(message)
    bench.finish()
    marks = [rows.recomputed for rows in bench.sink.sent for _ in range(*rows.lengths)]
    assert marks == [position < 11 for position in range(start, 22)]
    assert_all_same(taken(bench, request, start), expected(bench, request, SOME, start=start))


@pytest.mark.parametrize("hooks", [["resid_post"], ["attn_pattern"]], ids=str)
def test_a_small_capture_buffer_shortens_steps(models, device, hooks):
    step_bytes = 10 * 3 * 32 * 4  # ten positions of resid_post
    bench = Bench(models["llama"], device, capture_buffer_mb=2 * step_bytes / 2**20)
    request = finished(bench, prompt(45), Capture(hooks))
    assert bench.step_tokens[0] == (10 if hooks == ["resid_post"] else step_bytes // (3 * 4 * 45 * 4))
    assert max(bench.step_tokens) <= 10
    assert_all_same(taken(bench, request), expected(bench, request, hooks))
    bench.step_tokens.clear()
    finished(bench, prompt(45, seed=1), None)
    assert bench.step_tokens[0] == 45


@torch.no_grad()
def plain_pass(bench, request):
    model = reference.load(bench.model)
    return model(torch.tensor([consumed(bench, request)]), use_cache=False, output_attentions=True)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
def test_attention_past_a_sliding_window(tmp_path, device, family):
    bench = Bench(tiny_model(tmp_path, family, **FAMILIES[family]), device, max_step_tokens=11)
    assert isinstance(bench.engine._runner, CacheRunner)
    hooks = ["attn_pattern"] if family == "gpt_oss" else ["attn_pattern", "attn_scores"]
    for length, start in [(3, 0), (27, 0), (28, 13)]:
        request = finished(bench, prompt(length), Capture(hooks, tokens=range(start, 99)), max_tokens=10)
        actual, patterns = taken(bench, request, start), plain_pass(bench, request).attentions
        assert not patterns[0][0, :, -1, :-8].any()
        for layer, pattern in enumerate(patterns):
            assert_same(actual["attn_pattern", layer], pattern[0, :, start:, start:].numpy(), layer)
            if "attn_scores" in hooks and not start:
                assert_same(torch.from_numpy(actual["attn_scores", layer]).softmax(2).numpy(), pattern[0].numpy())


SWEPT = {
    **FAMILIES,
    "granitemoe": {**FAMILIES["granitemoe"], "residual_multiplier": 0.5},
    "phi3": {},  # one projection for q, k and v
    "gpt_bigcode": {"multi_query": False, "num_key_value_heads": 4},  # likewise, but interleaved
    "codegen": {"rotary_dim": 4},  # interleaved in another way
    "granitemoeshared": {"shared_intermediate_size": 16},  # two MLPs side by side
    "glm4": {"head_dim": 8},  # norms after each block
}


@pytest.mark.slow
@pytest.mark.parametrize("family", SWEPT)
def test_the_hooks_of_each_family_fit_together(tmp_path, device, family):
    settings = SWEPT[family]
    bench = Bench(tiny_model(tmp_path, family, **settings), device, max_step_tokens=8)
    hooks = [hook.name for hook in bench.engine.description.capabilities.hooks]
    assert {"token_ids", "embed", "resid_pre", "ln1", "resid_post", "final_ln", "final_logits"} <= {*hooks}
    request = finished(bench, prompt(13), Capture(hooks))  # with every path, as each must give its rows
    got, tokens, plain = taken(bench, request), consumed(bench, request), plain_pass(bench, request)
    model = reference.load(bench.model)
    assert got["token_ids", None].tolist() == tokens
    assert_same(got["final_logits", None], plain.logits[0].numpy())
    with torch.no_grad():
        assert_same(got["embed", None], model.get_input_embeddings()(torch.tensor(tokens)).numpy())
        logits = model.get_output_embeddings()(torch.from_numpy(got["final_ln", None])).numpy()
    cap = getattr(model.config, "final_logit_softcapping", None)
    assert_same(got["final_logits", None], np.tanh(logits / cap) * cap if cap else logits)

    attending = [layer for hook, layer in got if hook == "attn_pattern"]
    patterns = [each for each in getattr(plain, "attentions", None) or () if each is not None]
    for layer, pattern in zip(sorted(attending), patterns, strict=True):
        assert_same(got["attn_pattern", layer], pattern[0].numpy(), layer)
    residuals = reference.solo(bench.model, tokens, [0]).resid_post
    for layer, residual in enumerate(residuals):
        own = {hook: values for (hook, at), values in got.items() if at == layer}
        assert_same(own["resid_post"], residual)
        if layer:
            assert_same(own["resid_pre"], residuals[layer - 1])
        check_layer(own, settings.get("residual_multiplier", 1))


def check_layer(own, multiplier):
    def has(*hooks):
        return own.keys() >= {*hooks}

    if has("resid_mid", "attn_out"):
        assert_same(own["resid_mid"], own["resid_pre"] + multiplier * own["attn_out"], "attn_out")
    if has("resid_mid", "mlp_out"):
        assert_same(own["resid_post"], own["resid_mid"] + multiplier * own["mlp_out"], "mlp_out")
    if has("ln2", "mlp_in"):
        assert_same(own["mlp_in"], own["ln2"], "mlp_in")
    if has("attn_scores"):
        assert_same(own["attn_pattern"], torch.from_numpy(own["attn_scores"]).softmax(2).numpy(), "attn_scores")
    if has("attn_pattern", "q", "v", "z"):  # where only q is lacking, the heads are gated before they are projected
        values = own["v"].repeat(own["z"].shape[1] // own["v"].shape[1], 1)
        assert_same(own["z"], np.einsum("hqk,khd->qhd", own["attn_pattern"], values), "z")
    if has("router_logits"):
        best = np.argsort(-own["router_logits"])[:, : own["router_experts"].shape[1]]
        assert np.array_equal(np.sort(own["router_experts"]), np.sort(best))
        chosen = np.take_along_axis(own["router_logits"], own["router_experts"], 1)
        assert np.array_equal(np.argsort(own["router_weights"]), np.argsort(chosen))
