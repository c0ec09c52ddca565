"""An edit changes its own request's passes as a plain forward hook would, and no other request's."""

import numpy as np
import pytest

from rolltap._wire.chunks import weight_spans
from rolltap.client import Ablate, Capture, Readout, Steer
from tests.support.activations import assert_same
from tests.support.edited_passes import SITES, edited_pass, vector
from tests.support.models import tiny_adapter
from tests.worker import calls
from tests.worker.harness import assert_edited, from_folder, prompt, submission

V, W = vector(32), vector(32, seed=1)
STEER = Steer("resid_post", 0, vector=V, scale=4)
PROBES = [Readout(f"p{n}", *site, weight=vector(2, 32)) for n, site in enumerate(SITES)]


def test_each_request_of_a_batch_gets_its_own_edits_on_every_hook(dense_or_moe):
    cases = [[Steer(*site, vector=V, scale=-2)] for site in SITES]
    cases += [[], [Ablate("attn_out", [0, 2])], [Ablate("resid_post", 1, direction=1e-30 * W)], []]
    messages = [submission(prompt(6), edits=own, readouts=PROBES if own else (), max_tokens=3) for own in cases]
    dense_or_moe.call.send(*messages)
    for message in messages:
        dense_or_moe.check_edited(message)


def test_edits_of_one_tensor_apply_in_order_and_captures_see_them(worker):
    add, remove = Steer("resid_pre", 1, vector=V, scale=3), Ablate("resid_post", 0, direction=V + W)
    capture = Capture(["resid_pre", "resid_post", "mlp_out"])
    cases = [[add, remove], [remove, add], [add, Ablate("mlp_out", 1), add]]
    messages = [submission(prompt(7), edits=own, capture=capture, max_tokens=3) for own in cases]
    worker.call.send(*messages)
    for message in messages:
        worker.check_edited(message)


def test_windows_hold_through_chunked_prefill_shared_prompts_and_preemption(cramped):
    edits = [
        Steer("resid_post", 0, vector=V, scale=3, tokens="prompt", start=5),
        Ablate("mlp_out", 1, tokens="output", end=40),
        Ablate("resid_post", 1, direction=W, tokens=range(17, 23)),
        Steer("embed", vector=W, tokens="prompt", start=30),  # no position
    ]
    cramped.check_edited(cramped.submit(submission(prompt(20), n=3, edits=edits, readouts=PROBES, max_tokens=40)))


def test_scoring(cramped):
    edits = [Steer("resid_post", [0, 1], vector=V, scale=3, tokens="output")]
    cramped.check_edited(cramped.submit(submission(prompt(11), scored=prompt(30), edits=edits, readouts=["entropy"])))


def test_resumed_tokens_are_output(worker):
    message = submission(prompt(20), edits=[Steer("resid_post", 0, vector=V, scale=4, tokens="output")], max_tokens=4)
    message.resumed_tokens = 6
    worker.check_edited(worker.submit(message))


def test_only_equal_edits_share_a_cached_prefix(worker):
    others = [Steer("resid_post", 0, vector=V, scale=5), Steer("resid_post", 0, vector=W, scale=4)]
    others += [Steer("resid_post", 1, vector=V, scale=4), Steer("resid_post", 0, vector=V, scale=4, start=1)]
    for edits, shares in [([STEER], False), ([], False), *(([each], False) for each in others), ([STEER], True)]:
        [result] = worker.check_edited(worker.submit(submission(prompt(40), edits=edits, max_tokens=2)))
        assert (result.chunks[0].cached_tokens >= 32) == shares


def test_an_edited_output_is_not_edited_when_it_comes_back_in_a_prompt(worker):
    edits = [Steer("resid_post", 0, vector=V, scale=4, tokens="output")]
    [first] = worker.check_edited(worker.submit(submission(prompt(5), edits=edits, max_tokens=40)))
    for own in (edits, []):
        worker.check_edited(worker.submit(submission(prompt(5) + first.tokens, edits=own, max_tokens=2)))


def test_an_edit_that_overflows_fails_only_its_request_and_is_not_the_workers_fault(tiny_llama, monkeypatch):
    monkeypatch.setattr("rolltap._wire.edits._MAX_SHIFT", np.inf)
    huge = Steer("resid_post", 0, vector=np.full(32, 3e38, np.float32))
    bad, good = submission(prompt(20), edits=[huge, huge], max_tokens=3), submission(prompt(20), max_tokens=3)
    with calls.start(tiny_llama) as worker, calls.connect(worker.address) as call:
        call.send(bad, good)
        [result] = call.wait(bad)
        assert (result.failure.reason, result.failure.field) == ("INVALID_FIELD", "edits")
        assert_edited(tiny_llama, good, *call.wait(good))


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"edits": [Steer("resid_post", 0, vector=vector(31))]}, "edits[0].steer.vector"),
        ({"edits": [STEER, Steer("resid_post", 0, vector=V, scale=1e20)]}, "edits[1].steer.scale"),
        ({"edits": [Ablate("resid_post", 3)]}, "edits[0].layers"),
        ({"edits": [Ablate("resid_post", 0, start=4, end=4)]}, "edits[0].end"),
        ({"edits": [STEER, Ablate("ln1_normalized", 0)]}, "edits[1].hook"),
        ({"edits": [Ablate("final_logits")]}, "edits[0].hook"),
        ({"readouts": [Readout("p", "resid_post", 0, weight=vector(2, 33))]}, "outputs.readouts[0].probe.weight"),
        ({"readouts": [Readout("p", "token_ids", weight=[1])]}, "outputs.readouts[0].probe.hook"),
    ],
)
def test_refusals(worker, options, field):
    [result] = worker.run(submission(prompt(4), **options))
    assert (result.failure.field, result.chunks) == (field, [])


def test_edits_and_probes_come_after_an_adapter(worker, tmp_path):
    folder = tiny_adapter(tmp_path, worker.model)
    worker.update([{"source": {"version": "1", "folder": folder, "adapter": "a"}}, {"end": True}])
    options = {"edits": [Ablate("mlp_out", 0, direction=V), STEER], "readouts": PROBES, "max_tokens": 3}
    adapted, base = submission(prompt(6), adapter="a", **options), submission(prompt(6), **options)
    worker.call.send(adapted, base)
    assert_edited(folder, adapted, *worker.wait(adapted))
    worker.check_edited(base)


def test_keys_that_are_recomputed_after_a_weight_update_are_edited_again(moe_worker, moe):
    edits, probe = [Steer("resid_post", 0, vector=V, scale=4, start=10)], PROBES[-1]
    message, [result] = moe_worker.stall(prompt(20), max_tokens=12, edits=edits, readouts=[probe])
    moe_worker.update(from_folder(moe[1]))
    moe_worker.sink.make_room()
    moe_worker.wait(message)
    for model, (_, start, end) in zip(moe, weight_spans(result.chunks), strict=True):
        expected = edited_pass(model, prompt(20), result.tokens, edits).readout(probe)
        assert_same(result[f"readout/{probe.name}"][start:end], expected[start:end], tolerance=2e-3)
