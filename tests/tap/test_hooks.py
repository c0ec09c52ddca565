"""Every hook of a tap, read back from storage, equals the block's arithmetic written out."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rolltap.client import Capture, InvalidRequestError, NotFoundError, TelemetryClient
from rolltap.tap import tap
from tests.support import reference
from tests.support.activations import MODELS, assert_same, assert_stored, every_hook, hooked_model, solo_activations
from tests.support.models import tiny_model
from tests.worker.families import FAMILIES
from tests.worker.harness import prompt

PROMPTS = [prompt(4), prompt(7)]
NEW_TOKENS = 5


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: hooked_model(tmp_path_factory.mktemp(name), name) for name in MODELS}


@pytest.fixture(scope="module")
def store(telemetry):
    with TelemetryClient(telemetry) as store:
        yield store


@pytest.fixture
def run(telemetry):
    return partial(generate, telemetry)


def generate(telemetry, folder, capture, attention="sdpa", **options):
    """Runs PROMPTS in a left-padded batch. Returns the id and the consumed tokens of each, the padded one first."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention)
    ids = torch.tensor([[0] * (7 - len(each)) + each for each in PROMPTS])
    options |= {"attention_mask": (ids != 0).long(), "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    with tap(model, telemetry, capture) as taken:
        outputs = model.generate(ids, pad_token_id=0, **options)
    assert torch.equal(outputs, model.generate(ids, pad_token_id=0, **options))
    rows = zip(taken.request_ids, PROMPTS, outputs[:, 7:-1].tolist(), strict=True)
    return [(request_id, given + sampled) for request_id, given, sampled in rows]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", MODELS)
def test_every_hook(models, run, store, name, attention):
    """A read takes a while, so this leaves the other layers and norms to the worker's test_recording.py."""
    hooks = [hook for hook in every_hook(models[name]) if ":" not in hook] + ["resid_post:norm", "q:norm"]
    padded, full = run(models[name], Capture(hooks), attention)
    if name == "qwen3_moe":
        assert_stored(store, padded[0], models[name], padded[1], ["mlp_post"], [1])
        hooks.remove("mlp_post")
    assert_stored(store, padded[0], models[name], padded[1], hooks, [2])
    assert_stored(store, full[0], models[name], full[1], ["attn_scores", "resid_post", "final_logits"], [0])


@pytest.mark.parametrize(
    ("tokens", "windows"),
    [
        ("prompt", [range(4), range(7)]),
        ("output", [range(4, 8), range(7, 11)]),
        (range(2, 9), [range(2, 8), range(2, 9)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_window_narrows_attention_on_both_axes(models, run, store, attention, tokens, windows):
    hooks = ["attn_pattern", "attn_scores", "final_logits"]
    rows = run(models["llama"], Capture(hooks, [1], tokens=tokens), attention)
    for (request_id, consumed), window in zip(rows, windows, strict=True):
        assert_stored(store, request_id, models["llama"], consumed, hooks, [1], window)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"use_cache": False}], ids=str)
def test_attention_whatever_the_cache(models, run, store, attention, options):
    hooks = ["attn_pattern", "attn_scores"]
    for request_id, consumed in run(models["llama"], Capture(hooks, [2]), attention, **options):
        assert_stored(store, request_id, models["llama"], consumed, hooks, [2])


@pytest.mark.parametrize(("family", "attention"), [("mistral", "sdpa"), ("mistral", "eager"), ("gpt_oss", "eager")])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_attention_past_a_sliding_window(tmp_path, run, store, family, attention, cache):
    folder = tiny_model(tmp_path, family, **FAMILIES[family])
    for request_id, consumed in run(folder, Capture(["attn_pattern"], [0]), attention, cache_implementation=cache):
        with torch.no_grad():
            plain = reference.load(folder)(torch.tensor([consumed]), use_cache=False, output_attentions=True)
        assert_same(store.read(request_id, "attn_pattern", 0), plain.attentions[0][0].numpy())


@pytest.mark.parametrize("layers", [[2, 1], [range(1, 3)], "1-2"], ids=str)
def test_only_the_listed_layers_are_stored(models, run, store, layers):
    request_id, consumed = run(models["gpt2"], Capture(["mlp_out"], layers))[0]
    assert_stored(store, request_id, models["gpt2"], consumed, ["mlp_out"], [1, 2])
    with pytest.raises(NotFoundError, match="layer"):
        store.read(request_id, "mlp_out", 0)


@pytest.mark.parametrize(("name", "tolerance"), [("float16", 2e-3), ("bfloat16", 1e-2)])
def test_a_smaller_dtype_rounds_all_but_integers_and_norms(models, run, store, name, tolerance):
    folder, rounded, exact = models["qwen3_moe"], ["resid_post", "attn_scores"], ["router_experts", "resid_post:norm"]
    request_id, consumed = run(folder, Capture(rounded + exact, [2], dtype=name))[0]
    assert_stored(store, request_id, folder, consumed, exact, [2])
    for hook in rounded:
        stored = store.read(request_id, hook, 2)
        assert stored.dtype.name == name
        assert_same(stored.astype(np.float32), solo_activations(folder, consumed)[hook, 2], hook, tolerance)


def test_paths_and_transformer_lens_spellings_in_a_capture_and_a_read(models, run, store):
    folder = models["gpt2"]
    paths = ["transformer.h.*.mlp.act", "transformer.h.1.attn", "transformer.wpe"]
    lens = ["blocks.2.attn.hook_pattern", "hook_embed", "blocks.1.ln2.hook_normalized:norm"]
    request_id, consumed = run(folder, Capture(paths + lens, [0]))[0]
    solo, read = solo_activations(folder, consumed), partial(store.read, request_id)
    for spellings, site in [
        ([("transformer.h.*.mlp.act", 0), ("transformer.h.0.mlp.act",)], ("mlp_post", 0)),
        ([("transformer.h.*.attn", 1), ("transformer.h.1.attn",)], ("attn_out", 1)),
        ([("attn_pattern", 2), (lens[0],)], ("attn_pattern", 2)),
        ([("embed",), (lens[1],)], ("embed", None)),
        ([("ln2_normalized:norm", 1), (lens[2],)], ("ln2_normalized:norm", 1)),
    ]:
        for spelling in spellings:
            assert_same(read(*spelling), solo[site], spelling)
    positions = reference.load(folder).transformer.wpe.weight.detach().numpy()
    assert_same(read("transformer.wpe"), positions[: len(consumed)])


@pytest.mark.parametrize("hook", ["model.layers", "lm_head", "model.layers.0.mlp.experts.act_fn", "resid"])
def test_what_has_no_row_for_each_token_is_refused(models, run, hook):
    with pytest.raises(InvalidRequestError, match=f"no hook '{hook}'; it has token_ids, embed, "):
        run(models["qwen3_moe"], Capture([hook]))
