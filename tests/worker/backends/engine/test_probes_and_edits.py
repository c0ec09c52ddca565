"""The limits of probes and edits on an engine, and what happens to them when the engine misbehaves."""

import errno
from pathlib import Path

import pytest

from rolltap.client import Ablate, Capture, Readout, Steer
from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine import array_files
from rolltap.worker.config import WorkerConfig
from tests.support.edited_passes import vector
from tests.worker.backends.test_capture import HOOKS
from tests.worker.harness import prompt, submission

STEER = Steer("attn_out", 1, vector=vector(32), scale=4)
PROBE = Readout("p", "attn_out", 1, weight=vector(256, 32))
EVERY_SITE = [
    Readout(f"{hook}{layer}", hook, layer, weight=vector(32))
    for hook in HOOKS
    for layer in ([None] if hook in ("embed", "final_ln") else range(3))
]


def files_of(worker):
    return {*Path(worker.engine.folder).glob("*.npy")}


def test_they_need_no_telemetry_service(on_stand_in, tiny_llama):
    worker = on_stand_in(tiny_llama, telemetry=None)
    assert not worker.describe().capabilities.hooks
    worker.check_edited(worker.submit(submission(prompt(9), n=2, edits=[STEER], readouts=[PROBE], max_tokens=4)))


def test_a_model_with_no_hooks_refuses_them_and_gives_entropy(on_stand_in, tiny_llama):
    worker = on_stand_in(tiny_llama, backend="vllm", telemetry=None, no_hooks=True)
    assert worker.run(submission(prompt(5), edits=[STEER]))[0].failure.field == "edits[0].hook"
    assert worker.run(submission(prompt(5), readouts=[PROBE]))[0].failure.field == "outputs.readouts[0].probe.hook"
    worker.check_edited(worker.submit(submission(prompt(5), readouts=["entropy"], max_tokens=3)))
    for settings in ({}, {"backend": "vllm", "telemetry": "127.0.0.1:1"}):
        with pytest.raises(StartupError, match="--no-hooks"):
            WorkerConfig(tiny_llama, no_hooks=True, **settings)


@pytest.mark.parametrize(
    ("lost", "kept"), [("attn_out", "resid_post"), ("resid_post", "mlp_out"), ("embed", "mlp_out")]
)
def test_a_hook_whose_edits_the_model_ignores_takes_only_probes(on_stand_in, tiny_llama, lost, kept):
    capabilities = on_stand_in(tiny_llama, misread={lost: lost}).describe().capabilities
    assert {hook.name for hook in capabilities.probe_hooks} == {*HOOKS}
    editable = {hook.name for hook in capabilities.edit_hooks}
    assert (lost in editable, kept in editable) == (False, True)


def test_a_pass_that_skips_a_hook_fails_its_requests_and_leaves_nothing_in_the_cache(on_stand_in, tiny_llama):
    worker = on_stand_in(tiny_llama)
    worker.engine.misread["attn_out"] = None
    messages = [submission(prompt(9), max_tokens=4, **own) for own in ({"edits": [STEER]}, {"readouts": [PROBE]}, {})]
    worker.call.send(*messages)
    for message, field in zip(messages, ("edits", "outputs.readouts"), strict=False):
        [result] = worker.wait(message)
        assert (result.failure.field, "attn_out on layer 1" in str(result.failure), result.chunks) == (field, True, [])
    worker.check_edited(messages[-1])
    worker.engine.misread.clear()
    worker.check_edited(worker.submit(submission(prompt(9), edits=[STEER], max_tokens=4)))


def test_a_token_that_the_engine_drops_keeps_its_one_row(on_stand_in, tiny_llama):
    worker = on_stand_in(tiny_llama)
    worker.engine.preempt_at = 9
    worker.check_edited(worker.submit(submission(prompt(5), edits=[STEER], readouts=[PROBE], max_tokens=8)))
    assert worker.engine.preempt_at is None


def test_probes_and_captures_of_every_site_share_the_smallest_buffer(on_stand_in, tiny_llama):
    worker = on_stand_in(tiny_llama, capture_buffer_mb=0.01)
    both = {"readouts": EVERY_SITE, "capture": Capture(HOOKS), "edits": [Ablate("mlp_out", 0, tokens="output")]}
    messages = [submission(prompt(4), scored=prompt(5), **both), submission(prompt(4), max_tokens=3, **both)]
    messages += [submission(prompt(3), scored=prompt(9), readouts=EVERY_SITE)]
    messages += [submission(prompt(6), n=4, max_tokens=3, readouts=EVERY_SITE)]
    worker.call.send(*messages)
    for message in messages:
        worker.check_edited(message)


def test_an_array_crosses_to_the_engine_once(on_stand_in, tiny_llama):
    worker = on_stand_in(tiny_llama)
    before, stamps = files_of(worker), set()
    for seed in range(3):
        worker.check_edited(worker.submit(submission(prompt(5, seed), n=2, readouts=[PROBE], max_tokens=2)))
        [file] = files_of(worker) - before
        stamps.add(file.stat().st_mtime_ns)
    assert len(stamps) == 1
    assert max(len(run.plan) for run in worker.engine.started[2:]) < PROBE.weight.nbytes / 10


def test_requests_whose_arrays_pass_the_limit_take_turns_and_old_files_go(on_stand_in, tiny_llama, monkeypatch):
    worker = on_stand_in(tiny_llama)
    monkeypatch.setattr(array_files, "MAX_HELD_BYTES", 2 * PROBE.weight.nbytes)
    monkeypatch.setattr(array_files, "MAX_SPARE_BYTES", 0)
    probes = [Readout(f"p{n}", "embed", weight=vector(256, 32, seed=n)) for n in range(7)]
    messages = [submission(prompt(5), readouts=own, max_tokens=4) for own in (*zip(probes[:4]), probes[4:])]
    worker.engine.most_runs = 0
    worker.call.send(*messages)
    for message in messages:
        worker.check_edited(message)
    assert worker.engine.most_runs == 2
    worker.check(worker.submit(submission(prompt(5), max_tokens=2)))
    assert not files_of(worker)


def test_a_full_disk_fails_only_the_request_whose_array_is_new(on_stand_in, tiny_llama, monkeypatch):
    def save(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    worker = on_stand_in(tiny_llama)
    with monkeypatch.context() as patch:
        patch.setattr(array_files.np, "save", save)
        worker.call.send(bad := submission(prompt(5), edits=[STEER]), good := submission(prompt(5), max_tokens=3))
        assert "under TMPDIR: No space left" in str(worker.wait(bad)[0].failure)
        worker.check(good)
    worker.check_edited(worker.submit(submission(prompt(5), edits=[STEER], max_tokens=3)))
