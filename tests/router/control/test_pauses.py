"""Pauses that fail, time out or lose their caller or router, and leases under wrong clocks. The workers are canned."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rolltap._wire import errors
from rolltap.client import ConflictError, DeadlineError, RolltapError, UnavailableError
from rolltap.router import request
from rolltap.router.control import pauses
from rolltap.router.fleet import heartbeats
from rolltap.router.fleet.shared import SharedState
from rolltap.router.generation import dispatch
from rolltap.router.store import open_store
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.v1 import fleet_pb2, fleet_pb2_grpc
from rolltap.v1.fleet_store_pb2 import StoredFleet
from tests.serving.monitoring.harness import Scrape, fetch
from tests.support.canned import CannedWorker
from tests.support.services import eventually, in_process, run

WEIGHTS, PROMPT = {"w": np.ones(4, np.float32)}, [[5, 6]]


@pytest.fixture(autouse=True)
def slow_pauses(monkeypatch):
    """A worker stops taking work, and then fails with its `pause_failure`, or waits while it is `held`."""
    pause_worker = CannedWorker.pause_worker

    async def pause(self, request, context):
        reply = await pause_worker(self, request, context)
        if failure := getattr(self, "pause_failure", None):
            raise failure
        while self.held and request.mode == fleet_pb2.PAUSE_MODE_WAIT:
            await asyncio.sleep(0.01)
        return reply

    monkeypatch.setattr(CannedWorker, "pause_worker", pause)


@pytest.fixture
def short_deadlines(monkeypatch):
    """The router gives up after a second, however long the caller's timeout, so that its error always comes first."""
    for module in (pauses, dispatch):
        monkeypatch.setattr(module, "seconds_to_explain", lambda deadline: 1)


@pytest.fixture
def replica(connect, tmp_path):
    return lambda *workers, **settings: connect(*workers, data_dir=tmp_path, **settings)


@pytest.fixture
def stored(stack, tmp_path):
    """Edits the shared state, as another router would, and returns it."""
    shared = SharedState(stack.enter_context(in_process(open_store(tmp_path, None, 600))).value("fleet"))

    def change(edit=lambda state: None):
        run(shared.change(edit))
        return shared.state

    return change


@pytest.fixture
def channel(stack):
    return lambda client: stack.enter_context(grpc.insecure_channel(client.address))


def assert_running(workers, *clients):
    for worker in workers:
        worker.held = False
    for client in clients:
        eventually(lambda client=client: {each.state for each in client.workers()} == {"serving"})
        assert len(client.generate(PROMPT)[0].token_ids) == 4
    assert not any(worker.description.paused for worker in workers)


def test_a_pause_that_times_out_is_undone_on_every_replica(canned, replica, short_deadlines):
    workers = quick, slow = canned(), canned()
    first, second = replica(quick, slow), replica(quick, slow)
    slow.held = True
    with pytest.raises(DeadlineError, match="the pause ran out of time, and was undone"):
        first.pause(timeout=600)
    assert_running(workers, first, second)


def test_a_pause_that_every_worker_fails_is_undone_but_not_one_that_some_fail(canned, replica):
    workers = canned(), canned()
    client = replica(*workers)
    for worker in workers:
        worker.pause_failure = errors.error("INTERNAL", "it broke")
    with pytest.raises(RolltapError, match="2 of 2 workers failed"):
        client.pause()
    assert_running(workers, client)
    workers[0].pause_failure = None
    with pytest.warns(RuntimeWarning, match="1 of 2 workers failed"):
        client.pause()
    assert [each.detail for each in client.workers()] == ["the fleet is paused"] * 2


def test_a_cancelled_pause_takes_back_only_itself(canned, replica, channel, stored):
    worker = canned()
    first, second = replica(worker), replica(worker)
    pause, worker.held = fleet_pb2_grpc.FleetServiceStub(channel(first)).Pause, True

    def cancel_during(other):
        count, call = len(stored().pauses), pause.future(fleet_pb2.PauseRequest())
        eventually(lambda: len(stored().pauses) > count and worker.description.paused)
        other()
        call.cancel()
        eventually(lambda: all(each.done for each in stored().pauses))
        return stored().paused

    assert cancel_during(lambda: second.pause("keep"))
    assert cancel_during(lambda: None) and worker.description.paused
    stored(lambda state: state.ClearField("pauses"))  # as the first release stored a pause
    assert cancel_during(lambda: None)
    for _ in range(3):
        second.pause("keep")
    assert len(stored().pauses) == 2
    second.resume()
    assert not cancel_during(lambda: None)
    assert_running([worker], first, second)


def test_a_resume_interrupts_a_pause_that_is_waiting(canned, replica):
    worker = canned()
    first, second = replica(worker), replica(worker)
    worker.held = True
    with ThreadPoolExecutor(1) as pool:
        pausing = pool.submit(first.pause)
        eventually(lambda: worker.description.paused)
        second.resume()
    assert pausing.exception().reason == "PAUSE_INTERRUPTED"
    assert_running([worker], first, second)


def test_only_the_pause_of_a_silent_router_expires(canned, replica, stored, monkeypatch):
    worker = canned()
    client = replica(worker)
    monkeypatch.setattr(pauses, "beat_seconds", lambda: 0)
    worker.held = True
    with ThreadPoolExecutor(1) as pool:
        pausing = pool.submit(client.pause)
        eventually(lambda: [each.beat >= 2 for each in stored().pauses] == [True])
        worker.held = False
    pausing.result()

    monkeypatch.setattr(heartbeats, "LEASE_SECONDS", 0.1)
    stored(lambda state: state.pauses.add(id="of a dead router"))
    eventually(lambda: len(stored().pauses) == 1)
    assert stored().paused and worker.description.paused
    stored(lambda state: setattr(state.pauses[0], "done", False))
    assert_running([worker], client)


def test_a_pause_whose_trainer_died_shows_everywhere_and_can_be_resumed(
    canned, replica, channel, short_deadlines, caplog
):
    worker = canned()
    trainer = replica(worker, http_port=0)
    watched = {"http_port": 0, "monitoring": MonitoringConfig(metrics_port=0), "max_queued_calls": 1}
    client = replica(worker, pause_alarm_seconds=0.2, **watched)
    health = health_pb2_grpc.HealthStub(channel(client))

    def serving(name):
        return health.Check(health_pb2.HealthCheckRequest(service=name)).status == 1

    def http_health(client):
        status, text = fetch(client.address.http, "/health")
        return status, json.loads(text)["status"]

    def metric(name):
        return Scrape(client.address.metrics)(f"router_{name}")

    trainer.pause()
    eventually(lambda: not serving("rolltap.v1.GenerationService"))
    assert serving("") and serving("liveness") and serving("rolltap.v1.FleetService")
    eventually(lambda: http_health(client) == (200, "pause_overdue"))
    assert http_health(trainer) == (200, "paused")
    assert metric("pause_overdue") == 1 and metric("pause_seconds") > 0.2
    named = r"the fleet is paused since 20.* UTC, by ipv4:127\.0\.0\.1.*call resume"
    eventually(lambda: "if its trainer died" in caplog.text)
    with pytest.raises(DeadlineError, match=named):
        client.generate(PROMPT, timeout=600)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(client.generate, PROMPT)
        try:
            eventually(lambda: metric("queued_calls"))
            with pytest.raises(UnavailableError, match=named):
                client.generate(PROMPT)
        finally:
            client.resume()
    assert held.result()[0].finish_reason == "length"
    eventually(lambda: serving("rolltap.v1.GenerationService"))
    assert (http_health(client), metric("pause_overdue"), metric("pause_seconds")) == ((200, "ok"), 0, 0)


def test_a_suspended_rollout_names_the_pause_at_its_deadline(canned, replica, monkeypatch):
    worker, timers = canned(), []
    client = replica(worker)
    fail_if_paused = dispatch.Dispatch._fail_if_paused
    monkeypatch.setattr(dispatch, "seconds_to_explain", lambda deadline: 0)
    monkeypatch.setattr(dispatch.Dispatch, "_fail_if_paused", lambda self: timers.append(self))

    async def deadline_nears():
        fail_if_paused(timers[0])

    worker.held = True
    stream = client.stream(PROMPT, timeout=600)
    next(stream)
    run(deadline_nears())
    client.pause("keep")
    run(deadline_nears())
    with pytest.raises(DeadlineError, match="because the fleet is paused"):
        next(stream)


@pytest.mark.parametrize(("left", "expected"), [(1, 0.8), (600, 599)])
def test_the_router_gives_up_just_before_a_deadline(monkeypatch, left, expected):
    monkeypatch.setattr(request, "time", type("Clock", (), {"monotonic": lambda: 50}))
    assert request.seconds_to_explain(50 + left) == pytest.approx(expected)


@pytest.mark.parametrize("skew", [3600, -3600])
def test_a_lease_ignores_the_wall_clock(canned, replica, stored, monkeypatch, skew):
    client = replica(canned())
    monkeypatch.setattr(heartbeats, "LEASE_SECONDS", 600)
    lease = StoredFleet(lease_id="of another router", updating_until={"seconds": int(time.time()) + skew})
    stored(lambda state: state.MergeFrom(lease))
    client.workers()  # reads the state
    with pytest.raises(ConflictError, match="has not ended"):
        client.update_weights(WEIGHTS, version="1")
    monkeypatch.setattr(heartbeats, "LEASE_SECONDS", 0.5)
    time.sleep(0.5)
    assert client.update_weights(WEIGHTS, version="1").update_order == 1


def test_a_lease_lives_while_its_counter_moves(monkeypatch):
    now, beats = 0, heartbeats.Heartbeats()
    monkeypatch.setattr(heartbeats, "time", type("Clock", (), {"monotonic": lambda: now}))
    for now, beat, alive in [(0, 1, True), (19, 1, True), (30, 2, True), (49, 2, True), (50, 2, False)]:
        beats.observe(StoredFleet(lease_id="a", lease_beat=beat))
        assert beats.is_alive("a", beat) == alive, now
