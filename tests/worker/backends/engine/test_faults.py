"""What the worker does when its engine misbehaves."""

import shutil
from pathlib import Path

import grpc
import numpy as np
import pytest

from rolltap._wire import errors
from rolltap.client import Capture
from rolltap.worker.backends.shared.residency import Resident
from tests.support.activations import assert_same, solo_activations
from tests.support.services import eventually
from tests.worker.backends.test_updates import assert_serves, checked
from tests.worker.calls import failure_of, healthy
from tests.worker.harness import assert_replay, from_folder, prompt, submission


def test_a_token_that_the_engine_drops_in_a_preemption_is_not_sampled_again(on_stand_in, tiny_llama):
    worker = on_stand_in(tiny_llama)
    worker.engine.preempt_at = 9  # its second prefill has noisy logits, which would choose another token
    worker.check(worker.submit(submission(prompt(5), k=4, layers=[1], max_tokens=8)))
    assert worker.engine.preempt_at is None


def test_a_refused_run_fails_its_rollouts_and_a_dead_engine_ends_the_stream(on_stand_in, tiny_llama):
    worker = on_stand_in(tiny_llama)
    worker.engine.refusal = "no room"
    for result in worker.run(submission(prompt(5), n=2)):
        assert (result.failure.reason, "no room" in str(result.failure)) == ("INTERNAL", True)
    worker.engine.refusal = None
    message, _ = worker.stall(prompt(5))
    worker.engine.cause = "the scheduler has died"
    with pytest.raises(grpc.RpcError) as caught:
        worker.call.wait(message)
    assert errors.from_rpc(caught.value, "worker").reason == "WORKER_LOST"
    eventually(lambda: not healthy(worker.channel))


def test_an_engine_that_gives_no_result_fails_the_health_check(on_stand_in, tiny_llama):
    worker = on_stand_in(tiny_llama, max_step_seconds=60)
    worker.engine.start = lambda runs: None
    worker.submit(submission(prompt(5)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rolltap.worker.backends.engine.loop.time", type("Later", (), {"monotonic": lambda: np.inf}))
        eventually(lambda: not healthy(worker.channel))
    worker.call.replies.cancel()
    eventually(lambda: healthy(worker.channel))


def test_hooks_that_fail_the_trial_are_refused_by_name(on_stand_in, moe):
    worker = on_stand_in(moe[0], misread={"attn_out": "resid_mid", "embed": None, "router_experts": None})
    assert {hook.name for hook in worker.describe().capabilities.hooks} == {"resid_pre", "resid_post", "final_ln"}
    [refused] = worker.run(submission(prompt(5), capture=Capture(["attn_out"])))
    assert "no hook 'attn_out'; it has resid_pre, resid_post, final_ln on this backend" in str(refused.failure)
    assert (
        worker.run(submission(prompt(5), outputs={"routed_experts": True}))[0].failure.field == "outputs.routed_experts"
    )

    worker.engine.misread["resid_post"] = None  # as if the engine took another path for some batches
    [lacking] = worker.run(submission(prompt(5), layers=[2]))
    assert "resid_post on layer 2 did not give one row" in str(lacking.failure)
    assert not worker.sink.sent


def test_norms_and_dtypes_and_a_prompt_that_overflows_the_buffer(on_stand_in, tiny_llama):
    worker = on_stand_in(tiny_llama, capture_buffer_mb=0.03)
    message = submission(prompt(30), capture=Capture(["mlp_out", "resid_post:norm"], dtype="float16"), max_tokens=3)
    [result] = worker.run(message)
    assert [len(run.token_ids) for run in worker.engine.started[2:]] == [*range(4, 30, 4), 30]
    expected = solo_activations(tiny_llama, prompt(30) + result.tokens[:-1])
    stored = worker.sink.read(0, message.rollouts[0].request_id)
    assert len(stored) == 6
    for layer in range(3):
        assert_same(stored["mlp_out", layer], expected["mlp_out", layer].astype(np.float16), tolerance=2e-3)
        assert_same(stored["resid_post:norm", layer], np.linalg.norm(expected["resid_post", layer], axis=1))


def test_without_slots_a_cached_prefix_is_computed_again_for_its_experts(on_stand_in, moe):
    worker = on_stand_in(moe[0], max_step_tokens=7)
    worker.run(submission(prompt(20), max_tokens=1))
    outputs = {"routed_experts": True, "routed_experts_start": 6}
    for result in worker.run(submission(prompt(20), n=2, max_tokens=3, outputs=outputs)):
        assert result.chunks[-1].cached_tokens == 6
        assert_replay(moe[0], prompt(20), result, 6)


def test_a_load_that_fails_goes_back_to_weights_whose_folder_is_gone(on_stand_in, moe, tmp_path):
    worker = on_stand_in(shutil.copytree(moe[0], str(tmp_path / "model")))
    shutil.rmtree(tmp_path / "model")
    worker.engine.failing_loads = 1
    assert "keeps its old ones: out of memory" in str(failure_of(lambda: worker.update(from_folder(moe[1]))))
    assert_serves(worker, moe[0], "0")
    assert failure_of(lambda: worker.update(checked(moe[1], moe[0]))).reason == "WEIGHT_CHECK_FAILED"
    assert_serves(worker, moe[0], "0")
    worker.update(from_folder(moe[1]))
    spools = [each for each in Path(worker.engine.loaded[-1]).parent.iterdir() if each.is_dir()]
    assert spools == worker.engine.loaded[-1:]

    worker.engine.failing_loads = 2
    failure_of(lambda: worker.update(from_folder(moe[0])))
    eventually(lambda: not healthy(worker.channel))


def test_an_engine_that_cannot_reload_its_model_refuses_an_update_and_serves_on(on_stand_in, moe):
    worker = on_stand_in(moe[0])
    worker.engine.update_refusal = "its weights are repacked"
    assert "its weights are repacked" in str(failure_of(lambda: worker.update(from_folder(moe[1]))))
    assert worker.engine.loaded == []
    assert_serves(worker, moe[0], "0")


def test_a_sleeping_engine_takes_only_the_memory_that_an_update_needs(on_stand_in, moe):
    worker = on_stand_in(moe[0])
    worker.sleep()
    worker.update(from_folder(moe[1]))
    worker.update(checked(moe[0], moe[0]))
    nothing, weights, everything = Resident
    assert worker.engine.resident == [everything, nothing, weights, nothing, everything, nothing]


def test_an_engine_with_no_room_to_wake_stays_asleep_with_its_weights(on_stand_in, moe):
    worker = on_stand_in(moe[0])
    worker.sleep()
    worker.engine.failing_wakes = 3
    updates = (lambda: worker.update(from_folder(moe[1])), lambda: worker.update(checked(moe[1], moe[1])))
    for call in (worker.wake, *updates):
        assert "still asleep: out of memory" in str(failure_of(call))
        worker.assert_holds_submissions()
    assert healthy(worker.channel)
    worker.wake()
    assert_serves(worker, moe[0], "0")
