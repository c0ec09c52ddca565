"""`tap()` on a model on the device, with a stand-in for the telemetry sender."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from rolltap.client import Readout, Steer
from rolltap.tap import _tap, tap
from tests.support.edited_passes import edited_pass, vector
from tests.support.reference import assert_close
from tests.support.tapping import CAPTURE, LAYER, PROMPTS, padded, solo
from tests.worker.harness import Sink


class TapSink(Sink):
    dropped_ranges = 0

    def _nothing(self, *_):
        pass

    check_token = wait_for_room = send_record = flush = close = _nothing


def test_generate_gives_the_rows_of_solo_passes(tiny_llama, device, monkeypatch):
    sink = TapSink()
    monkeypatch.setattr(_tap, "Sender", lambda *_, **__: sink)
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32).to(device)
    batch = {name: value.to(device) for name, value in padded(PROMPTS).items()}
    with tap(model, "127.0.0.1:1", CAPTURE) as taken:
        outputs = model.generate(**batch, max_new_tokens=5, eos_token_id=None, pad_token_id=0)[:, -5:].tolist()
    for request_id, prompt, output in zip(taken.request_ids, PROMPTS, outputs, strict=True):
        stored = sink.read(0, request_id)
        resid_post, pattern = solo(tiny_llama, prompt + output[:-1])
        np.testing.assert_array_equal(stored["token_ids", None], prompt + output[:-1])
        assert_close(stored["resid_post", LAYER], resid_post)
        assert_close(stored["attn_pattern", LAYER], pattern)


def test_readouts_and_edits_equal_a_solo_pass(tiny_llama, device, monkeypatch):
    sink = TapSink()
    monkeypatch.setattr(_tap, "Sender", lambda *_, **__: sink)
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32).to(device)
    edits = [Steer("resid_post", 0, vector=vector(32), scale=3)]
    probe = Readout("p", "resid_post", 1, weight=vector(32) / 32)
    with tap(model, "127.0.0.1:1", readouts=["entropy", probe], edits=edits):
        output = model.generate(torch.tensor(PROMPTS[:1], device=device), max_new_tokens=5, eos_token_id=None)
    expected = edited_pass(tiny_llama, PROMPTS[0], output[0, -5:].tolist(), edits)
    for rows, readout in zip(sink.sent, ["entropy", probe], strict=True):
        [[values]] = rows.tensors.values()
        assert_close(values, expected.readout(readout))
