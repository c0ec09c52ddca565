"""Rollouts that move or are aborted keep exactly what was delivered."""

import asyncio
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rolltap._wire.errors import error, invalid, to_message
from rolltap.client import AsyncClient, InvalidRequestError, RolltapError, UnavailableError
from rolltap.v1.worker_pb2 import ServeResponse
from tests.support.canned import canned_rows
from tests.support.services import eventually, run


def counting(worker):
    """Each token is its position plus 10, whatever the worker."""

    def script(submission, _):
        start = 10 + len(submission.prompt_token_ids.data) // 4
        return list(range(start, start + 50))

    worker.script = script
    return worker


def states(client):
    return {each.url: each.state for each in client.workers()}


@pytest.mark.parametrize("event", ["unhealthy", "hung", "drained", "removed"])
def test_a_rollout_goes_on_with_another_worker(canned, connect, event):
    first, second = counting(canned()), counting(canned())
    first.held, second.weight_version = True, lambda _: "second"
    client = connect(first, second, health_timeout=1)
    stream = client.stream([[1, 2, 3]], max_tokens=4, routed_experts=True, routed_experts_start=1, seed=3)
    pieces = [next(stream)]
    {
        "unhealthy": lambda: run(first.server.set_healthy(False)),
        "hung": lambda: setattr(first, "hung", True),
        "drained": lambda: client.drain_worker(first.url),
        "removed": lambda: client.remove_worker(first.url),
    }[event]()
    pieces += stream
    first.hung = False

    assert [token for piece in pieces for token in piece.token_ids] == [13, 14, 15, 16]
    rows = np.concatenate([piece.routed_experts for piece in pieces])
    np.testing.assert_array_equal(rows, canned_rows([1, 2, 3, 13, 14, 15])[1:])
    assert [piece.weight_versions[0].version for piece in pieces] == ["canned", "second", "second", "second"]
    [before], [after] = first.submissions, second.submissions
    assert (after.attempt, after.resumed_tokens, after.recomputed_end, after.sampling.seed) == (1, 1, 3, 3)
    assert after.rollouts[0].request_id == before.rollouts[0].request_id == pieces[-1].request_id


def test_a_constrained_rollout_moves_with_its_grammar_to_a_worker_that_can_apply_it(canned, connect):
    first, unable, able = (counting(canned(grammar=each)) for each in (True, False, True))
    first.held = True
    client = connect(first, unable)
    stream = client.stream([[1, 2, 3]], max_tokens=3, regex=".*")
    pieces = [next(stream)]
    client.add_worker(able.url)
    client.remove_worker(first.url)
    pieces += stream

    assert [mark for piece in pieces for mark in piece.constrained] == [1, 1, 1]
    [before], [after] = first.submissions, able.submissions
    assert (after.grammar, len(after.grammar.phases), after.resumed_tokens) == (before.grammar, 1, 1)
    assert not unable.submissions


def test_the_last_worker_keeps_its_rollouts_when_drained_and_fails_them_when_lost(canned, connect):
    worker = canned()
    worker.held = True
    client = connect(worker)
    stream = client.stream([[1]])
    next(stream)
    client.drain_worker(worker.url)
    assert [(each.state, each.load) for each in client.workers()] == [("draining", 1)]
    run(worker.server.set_healthy(False))
    with pytest.raises(UnavailableError, match=worker.url) as caught:
        list(stream)
    assert (caught.value.reason, caught.value.metadata) == ("WORKER_LOST", {"worker": worker.url})


@pytest.mark.parametrize("reason", ["INTERNAL", "WORKER_LOST"])
def test_a_worker_that_fails_its_calls_is_taken_out_and_loses_none(canned, connect, reason):
    failing, sound = canned(), canned()
    failing.failure = error(reason, "it broke")
    client = connect(failing, sound)
    assert [len(client.generate([[1]])[0].token_ids) for _ in range(10)] == [4] * 10
    assert (len(failing.submissions), states(client)[failing.url]) == (3, "down")


def test_one_failed_step_is_one_failure_however_many_calls_it_ends(canned, connect):
    async def fail_together(submission, rollout, replies):
        keys.append(rollout.key)
        if len(keys) == 5:
            failure = {"keys": keys, "error": to_message(error("INTERNAL", "the step failed"))}
            await replies.put(ServeResponse(failures=[failure]))

    worker, keys = canned(), []
    worker._run = fail_together
    client = connect(worker, max_attempts=1)
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(client.generate, [[1]]) for _ in range(5)]
    assert [call.exception().reason for call in calls] == ["INTERNAL"] * 5
    assert states(client) == {worker.url: "serving"}


def test_a_rollout_that_fails_everywhere_stops_after_its_attempts(canned, connect):
    workers = [canned() for _ in range(4)]
    client = connect(*workers)
    for failure, kind, attempts in [
        (error("INTERNAL", "NaN"), RolltapError, 3),
        (invalid("x", "NaN"), InvalidRequestError, 1),
    ]:
        for worker in workers:
            worker.failure, worker.submissions = failure, []
        with pytest.raises(kind, match="NaN"):
            client.generate([[1]])
        assert sum(len(worker.submissions) for worker in workers) == attempts


@pytest.fixture(params=["sqlite", "valkey"])
def replica(request, connect, tmp_path):
    store = request.getfixturevalue("own_valkey_url") if request.param == "valkey" else None
    return lambda *workers, **settings: connect(*workers, data_dir=tmp_path, store=store, **settings)


def test_an_abort_through_another_replica_returns_the_partial_rollout(canned, replica):
    worker = counting(canned(max_running=1))
    worker.held = True
    client, other = replica(worker), replica(worker)
    stream = client.stream([[1]], n=2, max_tokens=3)
    first, _ = next(stream), next(stream)
    other.abort(first.request_id)
    last = next(stream)
    assert (last.request_id, last.finish_reason) == (first.request_id, "abort")
    worker.held = False
    assert [piece.finish_reason for piece in stream] == [None, "length"]

    worker.held = True
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.generate, [[1]] * 5, max_tokens=3, top_logprobs=2, routed_experts=True)
        eventually(lambda: len(worker.running) == 2)
        other.abort_all()
    shapes = [(r.finish_reason, r.prompt_token_ids.tolist(), r.top_logprobs.shape) for r in call.result()]
    assert shapes == [("abort", [1], (1, 2))] * 2 + [("abort", [1], (0, 2))] * 3
    worker.held = False
    assert client.generate([[1]], max_tokens=3)[0].finish_reason == "length"


def test_replicas_and_restarts_agree_on_the_members(canned, replica, tiny_llama):
    flagged, added = canned(), canned()
    client, other = replica(flagged), replica(flagged)
    assert client.add_worker(added.url.upper() + "/").state == "serving"
    other.remove_worker(flagged.url)
    assert states(client) == states(replica(model=tiny_llama)) == {added.url: "serving"}
    client.drain_worker(added.url)
    assert states(other) == {added.url: "draining"}
    assert other.add_worker(added.url).state == "serving"
    with pytest.raises(InvalidRequestError, match="url"):
        client.add_worker("ftp://127.0.0.1:1")
    assert states(replica(flagged, reset_fleet=True)) == {flagged.url: "serving"}


def test_a_pause_holds_every_replicas_new_requests_and_is_no_death(canned, replica):
    worker = canned()
    client = replica(worker)
    assert [(result.url, result.error) for result in client.pause("keep")] == [(worker.url, None)]
    late = replica(worker)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(late.generate, [[1]])
        for _ in range(20):
            assert (states(late), worker.submissions) == ({worker.url: "paused"}, [])
        client.resume()
    assert call.result()[0].finish_reason == "length"


def test_only_workers_on_the_fleets_weights_serve(canned, replica):
    updated, failing, newcomer = canned(), canned(), canned()
    failing.failure = invalid("folder", "no such folder")
    client, other = replica(updated, failing), replica(updated, failing)
    with pytest.warns(RuntimeWarning, match="no such folder"):
        results = client.update_weights({"w": np.ones(4_000_000, np.float32)}, version="v2")
    assert [result.error and result.error.field for result in results] == [None, "folder"]
    newcomer.failure = failing.failure
    other.add_worker(newcomer.url)
    eventually(lambda: sorted(states(other).values()) == ["serving", "stale", "stale"])
    other.generate([[1]] * 6)
    assert (len(updated.submissions), failing.submissions, newcomer.submissions) == (6, [], [])

    failing.failure = newcomer.failure = None
    with warnings.catch_warnings(action="error"):
        other.update_weights("/weights", version="v2")
    eventually(lambda: set(states(other).values()) == {"serving"})


def test_a_router_starts_empty_and_finds_workers_by_dns(canned, connect, tiny_llama):
    worker = canned()
    empty = connect(model=tiny_llama)
    with pytest.raises(UnavailableError, match="none has answered"):
        empty.generate(["a"])
    empty.add_worker(worker.url)
    assert len(empty.generate(["a"])) == 1
    assert states(connect(f"dns+grpc://localhost:{worker.url.rpartition(':')[2]}")) == {worker.url: "serving"}


def test_an_update_that_fails_everywhere_spares_the_rollouts_under_way(canned, connect):
    first, second = canned(), canned()
    first.held = second.held = True
    client = connect(first, second)
    stream = client.stream([[1], [2]])
    pieces = [next(stream), next(stream)]
    first.failure = second.failure = invalid("folder", "no such folder")
    with pytest.raises(RolltapError, match="2 of 2"):
        client.update_weights("/typo", version="v2")
    assert set(states(client).values()) == {"serving"}
    first.held = second.held = False
    assert sum(len(piece.token_ids) for piece in [*pieces, *stream]) == 8


def test_a_waiting_rollout_may_return_to_the_worker_that_it_left(canned, connect):
    first, second = canned(max_running=1), canned(max_running=1)
    first.held = second.held = True
    client = connect(first, second)
    stream = client.stream([[1]] * 4, max_tokens=4)
    pieces = [next(stream) for _ in range(4)]
    client.drain_worker(first.url)
    eventually(lambda: not first.running)
    client.add_worker(first.url)
    eventually(lambda: len(first.running) == 2)
    first.held = second.held = False
    assert sum(len(piece.token_ids) for piece in [*pieces, *stream]) == 16


def test_a_worker_that_missed_a_resume_gets_it_when_it_is_back(canned, connect):
    away, present = canned(), canned()
    client = connect(away, present)
    client.pause()
    run(away.server.set_healthy(False))
    eventually(lambda: states(client)[away.url] == "down")
    with pytest.warns(RuntimeWarning, match=away.url):
        client.resume()
    run(away.server.set_healthy(True))
    eventually(lambda: states(client)[away.url] == "serving")
    assert not away.description.paused


@pytest.fixture
def canned_and_router(canned, connect):
    worker = canned(max_running=1)
    worker.held = True
    return worker, connect(worker, max_queued_calls=4).address


async def test_a_burst_cannot_pass_the_queues_limit(canned_and_router):
    worker, address = canned_and_router
    async with AsyncClient(address, retry_seconds=0) as client:
        calls = [asyncio.create_task(client.generate(["a"])) for _ in range(50)]
        await asyncio.to_thread(eventually, lambda: sum(call.done() for call in calls) >= 44)
        worker.held = False
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert {result.reason for result in results if isinstance(result, RolltapError)} == {"OVERLOADED"}
    assert len(worker.submissions) <= 2 + 4
