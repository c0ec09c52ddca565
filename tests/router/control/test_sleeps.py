"""Sleeps across replicas, pauses, restarts and failures. The workers are canned."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from rolltap._wire import errors
from rolltap.client import DeadlineError, RolltapError
from rolltap.router.control import sleeps
from rolltap.router.generation import dispatch
from rolltap.v1.fleet_pb2 import SleepRequest
from rolltap.v1.fleet_pb2_grpc import FleetServiceStub
from tests.support.canned import CannedWorker
from tests.support.services import eventually

PROMPT = [[5, 6]]


@pytest.fixture
def replica(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(sleeps, "_RETRY_SECONDS", 0)
    return lambda *workers: connect(*workers, data_dir=tmp_path, health_interval=0.1)


def details(client):
    return {each.detail for each in client.workers()}


def asleep(*workers):
    return [each.description.asleep for each in workers]


def test_calls_on_every_replica_wait_until_the_wake_and_not_a_resume(canned, replica, monkeypatch):
    worker = canned()
    first, second = replica(worker), replica(worker)
    first.sleep()
    second.sleep()
    second.resume()
    assert (details(second), asleep(worker), worker.description.paused) == ({"the fleet is asleep"}, [True], True)
    with monkeypatch.context() as patch, pytest.raises(DeadlineError, match="the fleet is asleep"):
        patch.setattr(dispatch, "seconds_to_explain", lambda deadline: 0.1)
        second.generate(PROMPT, timeout=600)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(first.generate, PROMPT)
        assert [each.url for each in second.wake()] == [worker.url]
        assert (len(held.result()[0].token_ids), asleep(worker)) == (4, [False])
    assert first.wake() == []


def test_a_worker_that_joins_or_restarts_falls_asleep_and_wakes_with_the_rest(canned, replica):
    workers = restarted, late = canned(), canned()
    client = replica(restarted)
    client.sleep()
    client.add_worker(late.url)
    restarted.description.asleep = restarted.description.paused = False
    eventually(lambda: all(asleep(*workers)))
    client.wake()
    assert (asleep(*workers), [each.state for each in client.workers()]) == ([False] * 2, ["serving"] * 2)


def test_a_sleep_that_is_cancelled_is_undone(canned, replica, monkeypatch):
    async def hang(self, request, context):
        self.description.asleep = True
        await asyncio.Event().wait()

    monkeypatch.setattr(CannedWorker, "sleep_worker", hang)
    client = replica(worker := canned())
    with grpc.insecure_channel(client.address) as channel:
        call = FleetServiceStub(channel).Sleep.future(SleepRequest())
        eventually(lambda: worker.description.asleep)
        call.cancel()
    assert len(client.generate(PROMPT)[0].token_ids) == 4
    assert (asleep(worker), worker.description.paused) == ([False], False)


def test_a_worker_that_cannot_wake_gets_no_work_until_it_can(canned, replica, monkeypatch):
    async def wake(self, request, context, wake=CannedWorker.wake_worker):
        if self in full:
            raise errors.error("WORKER_FAILED", "out of memory")
        return await wake(self, request, context)

    monkeypatch.setattr(CannedWorker, "wake_worker", wake)
    client = replica(*(full := [canned(), canned()]))
    client.sleep()
    with pytest.raises(RolltapError, match="2 of 2 workers failed"):
        client.wake()
    assert details(client) == {"the fleet is asleep"}
    full.pop()
    with pytest.warns(RuntimeWarning, match="1 of 2 workers failed"):
        client.wake()
    assert {(each.state, each.detail) for each in client.workers()} == {
        ("serving", ""),
        ("stale", "it cannot wake: out of memory"),
    }
    assert len(client.generate(PROMPT, n=4)) == 4
    full.pop()
    eventually(lambda: details(client) == {""})


def test_a_router_that_has_lost_its_store_can_wake_the_workers(canned, connect):
    worker = canned()
    worker.description.asleep = worker.description.paused = True
    client = connect(worker)
    assert details(client) == {"it is asleep"}
    client.wake()
    assert len(client.generate(PROMPT)[0].token_ids) == 4
