"""New weights arrive whole or not at all, and nothing that the old weights computed is used again."""

import queue
import re
from functools import partial

import numpy as np
import pytest

from rolltap._wire.chunks import weight_spans
from rolltap._wire.tensors import to_tensor
from rolltap.client import InvalidRequestError, RolltapError
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP
from rolltap.v1.worker_pb2 import ReadWeightsRequest
from tests.support import reference
from tests.support.reference import assert_close, assert_logprobs, solo
from tests.support.services import eventually
from tests.worker.calls import failure_of
from tests.worker.harness import (
    HEAD,
    NORM,
    from_folder,
    prompt,
    spoiled,
    submission,
    two_versions,
    update_requests,
    weight_parts,
)


def assert_serves(worker, model, version):
    worker.flush()
    [result] = worker.check(worker.submit(submission(prompt(6), k=8, max_tokens=1)), model)
    assert result.chunks[-1].weight_version == worker.describe().weight_version == version


def test_each_token_and_row_is_that_of_the_weights_that_sampled_it(moe_worker, moe):
    assert_versions_stay_apart(moe_worker, moe)


@pytest.mark.parametrize("running", [False, True])
def test_no_prefix_outlives_its_weights(moe_worker, moe, running):
    assert_no_old_prefix(moe_worker, moe, running)


@pytest.mark.parametrize("backend", ["torch"])
def test_the_same_holds_on_the_runner_for_sliding_windows(worker_for, tmp_path_factory):
    versions = two_versions(tmp_path_factory, "gpt_oss")
    for check in (assert_versions_stay_apart, *(partial(assert_no_old_prefix, running=each) for each in (False, True))):
        worker = worker_for(versions[0])
        check(worker, versions)
        worker.reset()


def assert_versions_stay_apart(worker, versions):
    message, results = worker.stall(prompt(20), n=2, max_tokens=9, outputs={"routed_experts": True})
    worker.pause(PAUSE_MODE_KEEP).result()
    worker.assert_holds_submissions()
    counts = [len(result.tokens) for result in results]
    worker.update(from_folder(versions[1]))
    worker.sink.make_room()
    worker.resume()
    for rollout, result, count in zip(message.rollouts, worker.wait(message), counts, strict=True):
        assert weight_spans(result.chunks) == [("0", 0, count), ("new", count, 9)]
        activations, change = np.concatenate(worker.rows(message, rollout, 1)), 19 + count
        assert len(activations) == len(result["routed_experts"]) == 28
        for rows in worker.sink.sent:
            if rows.request_id == rollout.request_id:
                assert rows.weight_version == ("0" if rows.start < change else "new")
        halves = zip(versions, [slice(count), slice(count, 9)], [slice(change), slice(change, 28)], strict=True)
        for model, tokens, rows in halves:
            alone = solo(model, prompt(20), result.tokens)
            assert_logprobs(alone.logprobs()[tokens], result["token_ids"][tokens], result["logprobs"][tokens])
            assert_close(activations[rows], alone.resid_post[1][rows])
            experts = reference.routed_experts(model, [*prompt(20), *result.tokens[:-1]])
            np.testing.assert_array_equal(result["routed_experts"][rows], experts[rows])


def assert_no_old_prefix(worker, versions, running):
    if running:
        worker.stall(prompt(40))
    else:
        worker.run(submission(prompt(40), max_tokens=1))
    worker.update(from_folder(versions[1]))
    for cached in (False, True):
        message = worker.submit(submission([*prompt(40), 5, 6, *[7] * cached], max_tokens=1))
        [result] = worker.check(message, versions[1])
        assert bool(result.chunks[-1].cached_tokens) == cached


def test_rollouts_that_ask_for_one_version_fail_under_another(moe_worker, moe):
    under_way, late = (submission(prompt(10), layers=[0], max_tokens=2) for _ in range(2))
    under_way.weight_version = late.weight_version = "0"
    moe_worker.sink.full = True
    moe_worker.submit(under_way)
    assert_serves(moe_worker, moe[0], "0")
    moe_worker.update(weight_parts(reference.load(moe[1]).state_dict()))
    moe_worker.submit(late)
    assert [moe_worker.wait(message)[0].failure.reason for message in (under_way, late)] == ["OTHER_WEIGHTS"] * 2
    assert_serves(moe_worker, moe[1], "new")


def test_a_bad_update_leaves_the_old_weights_serving(moe_worker, moe, tiny_llama):
    state = reference.load(moe[1]).state_dict()
    source, *body, end = weight_parts(state)
    _, *norm, _ = weight_parts({NORM: state[NORM]})
    for parts, problem in [
        *((weight_parts(tensors), problem) for tensors, problem in spoiled(state)),
        ([source, *body, *norm, end], f"'{NORM}' is given twice"),
        ([source, *body[:-1], end], f"'{HEAD}' has .* bytes"),
        ([source, *body, {"data": b"x"}, end], f"'{HEAD}' has .* bytes"),
        ([source, *body], f"stopped at '{HEAD}'"),
        ([source, {"tensor": {**norm[0]["tensor"], "dtype": 0}}], f"dtype.*{NORM}"),
        ([source, {"data": b"x"}], "expected a tensor, not data"),
        ([*body, end], "source: must come first"),
        ([{"source": {}}, *body, end], "version"),
        ([*from_folder(moe[1]), *body], "no tensors may follow"),
        (from_folder(tiny_llama), "holds a llama model"),
    ]:
        failure = failure_of(partial(moe_worker.update, parts))
        assert isinstance(failure, InvalidRequestError)
        assert re.search(problem, str(failure))
        assert_serves(moe_worker, moe[0], "0")


def test_one_update_at_a_time_and_a_cancelled_one_changes_nothing(worker, tiny_llama):
    def refusal():
        return failure_of(lambda: worker.update([])).reason

    requests = queue.SimpleQueue()
    for request in update_requests(weight_parts(reference.load(tiny_llama).state_dict())[:-1]):
        requests.put(request)
    first = worker.stub.UpdateWorker.future(iter(requests.get, None))
    eventually(requests.empty)
    eventually(lambda: refusal() == "UPDATE_UNDER_WAY")
    first.cancel()
    requests.put(None)
    eventually(lambda: refusal() == "INVALID_FIELD")
    assert worker.describe().weight_version == "0"


def checked(weights, expected):
    """The parts that load the folder `weights`, with a check that the folder `expected` passes."""
    tokens = prompt(24, seed=5)
    logprobs = solo(expected, tokens[:1], tokens[1:]).logprobs()[np.arange(23), tokens[1:]]
    check = {"token_ids": to_tensor(np.int32(tokens)), "logprobs": to_tensor(np.float32(logprobs)), "tolerance": 1e-3}
    return [{"source": {"version": "new", "folder": weights, "check": check}}, {"end": True}]


@pytest.mark.parametrize("ending", ["a failed check", "a passed check and no commit"])
def test_rollouts_under_way_take_nothing_from_weights_that_are_not_committed(moe_worker, moe, ending):
    message, results = moe_worker.stall(prompt(20), n=2, max_tokens=9)
    pinned = submission(prompt(10), layers=[1], max_tokens=2)
    pinned.weight_version = "0"
    moe_worker.submit(pinned)
    update = moe_worker.stage(checked(moe[1], moe[0] if ending == "a failed check" else moe[1]))
    update.answer()
    if ending == "a failed check":
        with pytest.raises(RolltapError, match=r"off by .* tolerance is 0\.001") as caught:
            update.step("CHECK")
        assert caught.value.reason == "WEIGHT_CHECK_FAILED"
    else:
        update.step("CHECK")
        moe_worker.sink.make_room()
        moe_worker.assert_holds_submissions()
        assert moe_worker.describe().weight_version == "0"
    update.drop()
    moe_worker.sink.make_room()
    for result in (*moe_worker.check(message), *moe_worker.check(pinned)):
        assert {chunk.weight_version for chunk in result.chunks} == {"0"}
    assert_serves(moe_worker, moe[0], "0")
    assert all(result.ended for result in results)


@pytest.mark.parametrize("mode", [PAUSE_MODE_KEEP, PAUSE_MODE_ABORT])
def test_a_check_runs_in_a_pause_and_leaves_the_worker_paused(moe_worker, moe, mode):
    moe_worker.pause(mode).result()
    moe_worker.update(checked(moe[1], moe[1]))
    moe_worker.assert_holds_submissions()
    moe_worker.resume()
    assert_serves(moe_worker, moe[1], "new")


def test_staged_weights_serve_only_after_the_commit(moe_worker, moe):
    replaced = moe_worker.stage([*from_folder(moe[0]), {"end": True}])
    replaced.answer()
    update = moe_worker.stage(weight_parts(reference.load(moe[1]).state_dict()))
    update.answer()
    with pytest.raises(RolltapError, match="a later update has replaced"):
        replaced.answer()
    assert_serves(moe_worker, moe[0], "0")
    update.step("COMMIT")
    assert_serves(moe_worker, moe[1], "new")


def test_the_weights_that_a_worker_gives_a_peer_are_the_loaded_ones(moe_worker, moe):
    def read(version):
        return [reply.part for reply in moe_worker.stub.ReadWeights(ReadWeightsRequest(weight_version=version))]

    moe_worker.update(from_folder(moe[1]))
    parts = read("new")
    assert failure_of(lambda: read("0")).reason == "OTHER_WEIGHTS"
    moe_worker.update([{"source": {"version": "0", "folder": moe[0]}}])
    moe_worker.update([{"source": {"version": "copy"}}, *parts])
    assert_serves(moe_worker, moe[1], "copy")


def test_a_router_that_freezes_after_the_check_does_not_hold_rollouts_for_ever(moe_worker, moe, monkeypatch):
    update = moe_worker.stage(checked(moe[1], moe[1]))
    update.answer()
    monkeypatch.setattr("rolltap.worker.rpc.updates.SILENCE_SECONDS", 0.5)  # from the next wait on
    update.step("CHECK")
    assert_serves(moe_worker, moe[0], "0")
    with pytest.raises(RolltapError, match="sent nothing"):
        update.answer()
