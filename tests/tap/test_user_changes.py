"""A tap stores what the model used, whatever hooks and wrappers the user has put on it, and however it is called."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from rolltap.client import Capture, InvalidRequestError, TelemetryClient
from rolltap.tap import tap
from tests.support.activations import assert_same
from tests.support.models import tiny_model
from tests.support.tapping import CAPTURE, PROMPTS, assert_request, padded, solo

IDS = torch.tensor(PROMPTS[:1])
STREAM = ["resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post"]


@pytest.fixture(scope="module")
def store(telemetry):
    with TelemetryClient(telemetry) as client:
        yield client


@pytest.fixture
def model(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama).requires_grad_(False)


def scale_output(factor):
    return lambda _module, _args, out: (out[0] * factor, *out[1:]) if isinstance(out, tuple) else out * factor


def read_stream(store, taken):
    """Layer 1's hooks, after a check that they add up."""
    got = {hook: store.read(taken.request_ids[0], hook, 1) for hook in STREAM}
    assert_same(got["resid_mid"], got["resid_pre"] + got["attn_out"], "attn_out")
    assert_same(got["resid_post"], got["resid_mid"] + got["mlp_out"], "mlp_out")
    return got


@pytest.mark.parametrize("inside", [False, True], ids=["hooked before the block", "hooked inside it"])
@pytest.mark.parametrize(("path", "hook"), [("mlp", "mlp_out"), ("self_attn", "attn_out")])
def test_a_block_that_a_hook_zeroes(model, store, telemetry, path, hook, inside):
    module = model.model.layers[1].get_submodule(path)
    if not inside:
        module.register_forward_hook(scale_output(0))
    with tap(model, telemetry, Capture([*STREAM, f"model.layers.1.{path}"], [1])) as taken:
        if inside:
            module.register_forward_hook(scale_output(0))
        model.generate(IDS, max_new_tokens=3)
    assert not read_stream(store, taken)[hook].any()
    assert not store.read(taken.request_ids[0], f"model.layers.1.{path}").any()


@pytest.mark.parametrize(
    ("model_type", "paths"),
    [("gpt2", ["transformer.h.1.attn", "transformer.h.1.mlp"]), ("bloom", ["transformer.h.1.self_attention"])],
)
def test_hooks_on_the_blocks_of_other_families(tmp_path, store, telemetry, model_type, paths):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path, model_type))
    for path in paths:
        model.get_submodule(path).register_forward_hook(scale_output(0.5))
    with tap(model, telemetry, Capture(STREAM, [1])) as taken:
        model(IDS)
    read_stream(store, taken)


@pytest.mark.parametrize("model_type", ["gpt2", "phi3"])
def test_dropout_is_part_of_what_a_block_adds(tmp_path, store, telemetry, model_type):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path, model_type, resid_pdrop=0.5)).train()
    with tap(model, telemetry, Capture(STREAM, [1])) as taken:
        model(IDS)
    assert (read_stream(store, taken)["mlp_out"] == 0).any()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_pre_hook_on_a_norm_changes_the_residual_stream_only_in_place(model, store, telemetry, in_place):
    norm = model.model.layers[1].post_attention_layernorm
    norm.register_forward_pre_hook(lambda _module, args: args[0].add_(1) if in_place else args[0] + 1)
    with tap(model, telemetry, Capture(STREAM, [1])) as taken:
        model(IDS)
    got = {hook: store.read(taken.request_ids[0], hook, 1) for hook in STREAM}
    assert_same(got["resid_mid"], got["resid_pre"] + got["attn_out"] + in_place)
    assert_same(got["resid_post"], got["resid_mid"] + got["mlp_out"])


def test_a_softmax_in_a_hook_is_not_the_models(tiny_llama, store, telemetry):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, attn_implementation="eager")
    sharpened = []
    model.model.layers[1].self_attn.register_forward_hook(lambda *call: sharpened.append((9 * call[2][1]).softmax(3)))
    with tap(model, telemetry, CAPTURE) as taken:
        model(IDS)
    assert_request(store, tiny_llama, taken.request_ids[0], PROMPTS[0], [], None)


def force_token(_module, _args, logits):
    logits = logits.clone()
    logits[:, -1, 42] += 100
    return logits


def test_a_hook_on_the_head_acts_as_it_does_without_the_tap(model, store, telemetry):
    plain = model(IDS).logits[0].numpy()
    model.lm_head.register_forward_hook(force_token)
    with tap(model, telemetry, Capture(["final_logits"])) as taken:
        assert model.generate(IDS, max_new_tokens=2)[0, -2:].tolist() == [42, 42]
    plain[-1, 42] += 100
    assert_same(store.read(taken.request_ids[0], "final_logits")[: len(plain)], plain)


def test_a_hook_on_the_model_may_watch_the_logits_but_not_change_them(model, store, telemetry):
    def change(module, args, output):
        output.logits = force_token(module, args, output.logits)

    model.register_forward_hook(lambda *_: None)
    with tap(model, telemetry, Capture(["final_logits"])) as taken:
        logits = model(IDS).logits[0].numpy()
        model.register_forward_hook(change)
        with pytest.raises(InvalidRequestError, match="put the hook on the output head"):
            model.generate(IDS, max_new_tokens=2)
    assert_same(store.read(taken.request_ids[0], "final_logits"), logits)
    assert len(model._forward_hooks) == 2


class Doubled(nn.Module):
    """Stands around a projection, as an adapter does."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    def forward(self, x):
        return 2 * self.base_layer(x)


def test_a_module_that_is_wrapped_inside_the_block(model, store, telemetry):
    attention = model.model.layers[1].self_attn
    with tap(model, telemetry, Capture(["v", "model.layers.*.self_attn.v_proj"], [1])) as taken:
        model(IDS)
        attention.v_proj = Doubled(attention.v_proj)
        model(IDS)
    for hook in "v", "model.layers.*.self_attn.v_proj":
        before, after = (store.read(each, hook, 1) for each in taken.request_ids)
        assert_same(after, 2 * before, hook)


@pytest.mark.parametrize("way", ["inner model", "inner forward", "forward of the class", "forward from before"])
def test_any_way_into_the_model_is_stored_once(model, store, telemetry, tiny_llama, way):
    earlier = model.forward
    calls = {
        "inner model": lambda **batch: model.model(**batch),
        "inner forward": lambda **batch: model.model.forward(batch["input_ids"], batch["attention_mask"]),
        "forward of the class": lambda **batch: type(model).forward(model, **batch),
        "forward from before": earlier,
    }
    with tap(model, telemetry, CAPTURE) as taken:
        calls[way](**padded(PROMPTS))
    for request_id, prompt in zip(taken.request_ids, PROMPTS, strict=True):
        assert_request(store, tiny_llama, request_id, prompt, [], None)


def test_an_inner_call_from_a_hook_is_a_request_of_its_own(model, store, telemetry, tiny_llama):
    def run_another_prompt(*_):
        model.model(torch.tensor(PROMPTS[1:2]))

    model.lm_head.register_forward_hook(run_another_prompt)
    with tap(model, telemetry, Capture(["resid_post"], [1])) as taken:
        model(IDS)
    for request_id, prompt in zip(taken.request_ids, PROMPTS[:2], strict=True):
        assert_same(store.read(request_id, "resid_post", 1), solo(tiny_llama, prompt)[0])


def test_calls_that_cannot_be_stored_are_refused(model, telemetry):
    hidden = model.model.embed_tokens(IDS)
    rotation = model.model.rotary_emb(hidden, torch.arange(IDS.shape[1])[None])
    with tap(model, telemetry, Capture(["resid_post", "final_logits"])):
        with pytest.raises(InvalidRequestError, match="call the model that has the output head"):
            model.model(IDS)
        with pytest.raises(InvalidRequestError, match="inputs_embeds"):
            model.model(inputs_embeds=hidden)
        with pytest.raises(InvalidRequestError, match="a layer was called by itself"):
            model.model.layers[0](hidden, position_embeddings=rotation)


def test_a_wrapper_of_two_models_is_refused(model, telemetry, tiny_llama):
    pair = nn.ModuleDict({"reference": AutoModelForCausalLM.from_pretrained(tiny_llama), "policy": model})
    with pytest.raises(InvalidRequestError, match="wraps 2 transformers models"), tap(pair, telemetry, CAPTURE):
        pair["policy"](IDS)
