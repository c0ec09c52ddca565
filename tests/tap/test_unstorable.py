"""Values that storage would change are refused: attention to later tokens, and numbers too large for the dtype."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rolltap.client import Capture, InvalidRequestError, TelemetryClient
from rolltap.tap import tap
from tests.support.activations import assert_same
from tests.support.images import IDS, with_image


@pytest.fixture(scope="module")
def store(telemetry):
    with TelemetryClient(telemetry) as client:
        yield client


@pytest.mark.parametrize(("attention", "hook"), [("eager", "attn_pattern"), ("sdpa", "attn_scores")])
@pytest.mark.parametrize("family", ["gemma3", "paligemma"])
def test_attention_to_later_image_tokens_is_refused(telemetry, family, attention, hook):
    model, inputs = with_image(family, attention)
    with tap(model, telemetry, Capture([hook], [1])):
        for call in model, lambda **given: model.generate(**given, max_new_tokens=2):
            with pytest.raises(InvalidRequestError, match=f"{hook} on layer 1 is not causal"):
                call(**inputs)


@pytest.mark.parametrize("family", ["gemma3", "paligemma"])
def test_other_hooks_and_causal_positions_work_with_an_image(store, telemetry, family):
    model, inputs = with_image(family, "eager")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True}
    plain = model.generate(**inputs, **options, output_attentions=True, output_hidden_states=True)
    with tap(model, telemetry, Capture(["resid_post"], [1])) as taken:
        model.generate(**inputs, **options)
    residuals = torch.cat([step[2][0] for step in plain.hidden_states])
    assert_same(store.read(taken.request_ids[0], "resid_post", 1), residuals.numpy())
    with tap(model, telemetry, Capture(["attn_pattern"], [1], tokens="output")) as taken:
        model.generate(**inputs, **options)
    last_row = plain.attentions[-1][1][0, :, 0, IDS.shape[1] :]
    assert_same(store.read(taken.request_ids[0], "attn_pattern", 1)[:, -1], last_row.numpy())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_bidirectional_config_is_refused(telemetry, tiny_llama, attention):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, attn_implementation=attention)
    model.config.is_causal = False
    with tap(model, telemetry, Capture(["attn_pattern"])), pytest.raises(InvalidRequestError, match="not causal"):
        model(IDS)


def test_a_mask_that_a_hook_opens_for_one_pair_is_refused(telemetry, tiny_llama):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    model.model.layers[2].register_forward_pre_hook(
        lambda _module, args, options: (args, {**options, "attention_mask": mask}), with_kwargs=True
    )
    with tap(model, telemetry, Capture(["attn_pattern"])):
        model(IDS)
        mask[0, 0, 6, 7] = True
        with pytest.raises(InvalidRequestError, match="attn_pattern on layer 2 is not causal"):
            model(IDS)


def test_a_value_that_float16_cannot_hold_is_refused(telemetry, tiny_llama):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    model.model.embed_tokens.weight.data[7, 0] = 1e5
    with tap(model, telemetry, Capture(["resid_pre", "attn_scores"], [0], dtype="float16")):
        model(torch.tensor([[5, 6]]))
        with pytest.raises(InvalidRequestError, match="resid_pre on layer 0 has a value beyond 65,504") as refusal:
            model(torch.tensor([[5, 7]]))
    assert refusal.value.field == "capture.dtype"
