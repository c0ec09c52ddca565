"""A tap's labels, texts, readouts and edits, read back from the telemetry service."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, WatermarkingConfig

from rolltap.client import Ablate, Capture, InvalidRequestError, Readout, Steer, TelemetryClient
from rolltap.tap import tap
from tests.support import reference
from tests.support.activations import assert_same
from tests.support.edited_passes import edited_pass, vector
from tests.support.tapping import PROMPTS, load, padded

ENDLESS = {"max_new_tokens": 5, "eos_token_id": None, "pad_token_id": 0}
STEER = Steer("resid_pre", 1, vector=vector(32), scale=3, start=1)
EDITS = [STEER, Ablate("mlp_out", [0, 2], tokens="output"), Ablate("embed", direction=vector(32), tokens="prompt")]
READOUTS = {
    "entropy": "entropy",
    "one": Readout("one", "resid_post", 0, weight=vector(32), bias=2.0),
    "many": Readout("many", "final_ln", weight=vector(3, 32), bias=vector(3)),
}


@pytest.fixture(scope="module")
def store(telemetry):
    with TelemetryClient(telemetry) as client:
        yield client


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"prefill_chunk_size": 4}])
def test_each_row_of_a_padded_batch_equals_its_solo_pass(tiny_llama, telemetry, store, options):
    model = load(tiny_llama)
    with tap(model, telemetry, Capture(["resid_post"], [0]), readouts=READOUTS.values(), edits=EDITS) as taken:
        model.generate(**padded(PROMPTS), **ENDLESS, do_sample=True, temperature=0.7, top_k=3, **options)
    for request_id, prompt in zip(taken.request_ids, PROMPTS, strict=True):
        record = store.request(request_id)
        solo = edited_pass(tiny_llama, prompt, record.token_ids, EDITS)
        reference.assert_logprobs(solo.logprobs(0.7), record.token_ids, record.logprobs)
        assert_same(store.read(request_id, "resid_post", 0), solo.rows["resid_post", 0])
        assert_same(edited_pass(tiny_llama, prompt, record.token_ids, record.edits).logits, solo.logits)
        for name, readout in READOUTS.items():
            expected = solo.readout(readout, 0.7)
            assert_same(store.read(request_id, f"readout/{name}"), expected, tolerance=2e-3)
            assert record.series[f"readout/{name}", None] == range(len(prompt), len(prompt) + 5)
            summary = record.readouts[name]
            np.testing.assert_allclose([summary.mean, summary.maximum], [expected.mean(0), expected.max(0)], atol=2e-3)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_row_that_stops_early_has_readouts_for_only_its_tokens(tiny_llama, telemetry, store):
    model = load(tiny_llama)
    stop = int(model.generate(**padded(PROMPTS), **ENDLESS)[1, -4])
    with tap(model, telemetry, readouts=READOUTS.values()) as taken:
        model.generate(**padded(PROMPTS), **ENDLESS | {"eos_token_id": stop})
    records = [store.request(request_id) for request_id in taken.request_ids]
    assert len(records[1].token_ids) == 2 < len(records[2].token_ids)
    for record in records:
        solo = edited_pass(tiny_llama, record.prompt_token_ids, record.token_ids)
        assert_same(store.read(record.request_id, "readout/many"), solo.readout(READOUTS["many"]), tolerance=2e-3)


def test_a_forward_pass_is_edited_with_gradients_and_has_no_output_to_read(tiny_llama, telemetry, store):
    model, plain = (reference.load.__wrapped__(tiny_llama) for _ in range(2))
    ids, shift = torch.tensor(PROMPTS[:1]), torch.tensor(3 * STEER.vector) * (torch.arange(6) >= 1)[:, None]
    with tap(model, telemetry, readouts=READOUTS.values(), edits=[STEER, Ablate("resid_mid", 2, end=1)]) as taken:
        model(ids, labels=ids).loss.backward()
    plain.model.layers[0].register_forward_hook(lambda _module, _args, output: output + shift)
    plain.model.layers[2].register_forward_hook(lambda _module, _args, output: output * (shift != 0))
    plain(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        reference.assert_close(ours.grad.numpy(), theirs.grad.numpy())
    assert store.request(taken.request_ids[0]).readouts["one"].mean is None
    assert not store.request(taken.request_ids[0]).series["readout/one", None]


def test_labels_groups_and_text(tiny_llama, telemetry, store):
    model, tokenizer = load(tiny_llama), AutoTokenizer.from_pretrained(tiny_llama)
    prompts = [tokenizer.encode(text) for text in ("<|im_start|>The quick fox", "é")]
    options = {**padded(prompts), **ENDLESS, "do_sample": True, "num_return_sequences": 2, "forced_eos_token_id": 0}
    with tap(model, telemetry, labels={"run": "tapped", "step": 40}, tokenizer=tokenizer) as taken:
        outputs = model.generate(**options)[:, -5:]
    records = [store.request(request_id) for request_id in taken.request_ids]
    assert [record.group_id for record in records] == [taken.request_ids[row] for row in (0, 0, 2, 2)]
    assert [record.text for record in records] == tokenizer.batch_decode(outputs, skip_special_tokens=True)
    assert "".join(records[0].token_texts) == tokenizer.decode(records[0].all_token_ids)
    assert (records[3].labels, records[3].series, taken.captured) == ({"run": "tapped", "step": "40"}, {}, [])
    with tap(model, telemetry, labels={"group": "mine"}) as taken:
        model.generate(**options)
    assert {store.request(request_id).group_id for request_id in taken.request_ids} == {"mine"}


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"edits": [Steer("resid_post", 0, vector=[1.0])]}, "edits[0].steer.vector"),
        ({"edits": [Ablate("ln1_normalized", 0)]}, "edits[0].hook"),
        ({"readouts": [Readout("p", "resid_post", weight=vector(32))]}, "outputs.readouts[0].probe.layer"),
        ({"readouts": ["entropie"]}, "outputs.readouts[0].probe"),
        ({"labels": {"": "a"}}, "labels"),
        ({"tokenizer": "gpt2"}, "tokenizer"),
    ],
)
def test_refusals_come_before_the_block(tiny_llama, telemetry, options, field):
    with pytest.raises(InvalidRequestError) as refusal, tap(load(tiny_llama), telemetry, **options):
        pytest.fail("the block ran")
    assert refusal.value.field == field


def test_what_would_be_silently_wrong_is_refused(tiny_llama, telemetry):
    model, ids = reference.load.__wrapped__(tiny_llama), torch.tensor(PROMPTS[:1])
    with pytest.raises(InvalidRequestError, match="entropy"), tap(model, telemetry, readouts=["entropy"]):
        model.generate(ids, **ENDLESS, do_sample=True, top_k=3, watermarking_config=WatermarkingConfig())
    model.train().gradient_checkpointing_enable()
    with pytest.raises(InvalidRequestError, match="checkpointing"), tap(model, telemetry, edits=[STEER]):
        model(ids)
