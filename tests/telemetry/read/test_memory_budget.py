"""Callers that stop reading, against the service's memory budget."""

import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from rolltap._wire.channels import MIB
from rolltap._wire.errors import from_rpc
from rolltap.client import UnavailableError
from rolltap.serving.process import memory_budget
from rolltap.telemetry import app
from rolltap.telemetry.read import series
from rolltap.telemetry.read.row_selection import Plan
from rolltap.v1.query_pb2 import QueryRequest
from rolltap.v1.telemetry_pb2 import ReadRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.support.services import eventually, in_process, run
from tests.telemetry.clickhouse.harness import Replica
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, values

BUDGET_MB = 20  # two reads of LARGE fit
LARGE, SMALL = values(2048, 1024), values(1, 4)


@pytest.fixture
def replica(config, monkeypatch):
    budget = memory_budget.MemoryBudget(BUDGET_MB)
    monkeypatch.setattr(app, "MemoryBudget", lambda _: budget)
    with in_process(app.serve(dataclasses.replace(config, max_reads=64))) as server, Replica(server.address) as store:
        store.write(batch("large", LARGE), records=[record("large", len(LARGE))])
        store.budget = budget
        yield store


@contextmanager
def unread(replica, count, rpc="Read", request=None):
    """Starts calls whose replies gRPC takes only as the test reads them."""
    with grpc.insecure_channel(replica.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = getattr(TelemetryServiceStub(channel), rpc)
        calls = [call(request or ReadRequest(request_id="large", hook=HOOK, layer=0)) for _ in range(count)]
        yield calls  # a call is cancelled once nothing refers to it
    eventually(lambda: (replica.budget.used, replica.budget.waiting) == (0, 0))


def outcome(call):
    try:
        data = b"".join(reply.data for reply in call)
    except grpc.RpcError as failure:
        return from_rpc(failure, "the service").reason
    assert_same_bits(np.frombuffer(data, LARGE.dtype).reshape(LARGE.shape), LARGE)
    return "OK"


def test_reads_past_the_budget_wait_their_turn_and_small_calls_pass_them(replica, monkeypatch, name):
    monkeypatch.setattr(memory_budget, "STALL_SECONDS", 3600)
    monkeypatch.setattr(memory_budget, "WAIT_SECONDS", 3600)
    with unread(replica, 6) as calls, ThreadPoolExecutor(6) as threads:
        eventually(lambda: replica.budget.waiting == 4)
        replica.write(batch(name, SMALL), records=[record(name, 1)])
        assert_same_bits(replica.read(name, HOOK, 0), SMALL)
        assert replica.budget.waiting == 4
        assert list(threads.map(outcome, calls)) == ["OK"] * 6


def test_a_call_that_gets_no_room_is_refused(replica, monkeypatch):
    monkeypatch.setattr(memory_budget, "STALL_SECONDS", 3600)
    monkeypatch.setattr(memory_budget, "WAIT_SECONDS", 0.05)
    with unread(replica, 2):
        eventually(lambda: replica.budget.used > 8 * MIB)
        for call in (lambda: replica.read("large", HOOK, 0), lambda: replica.write(batch("large", LARGE))):
            with pytest.raises(UnavailableError, match="--memory-budget-mb") as refusal:
                call()
            assert refusal.value.reason == "OVERLOADED"


def test_callers_that_never_read_give_up_their_memory_and_learn_why(replica, monkeypatch):
    async def plans():
        gc.collect()
        return sum(type(each) is Plan for each in gc.get_objects())

    monkeypatch.setattr(memory_budget, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(memory_budget, "WAIT_SECONDS", 3600)
    earlier_plans = run(plans())
    with unread(replica, 4) as calls:
        eventually(lambda: replica.budget.refusals == 2)
        eventually(lambda: run(plans()) <= earlier_plans + 2)
        assert sorted(map(outcome, calls)) == ["OK"] * 2 + ["SLOW_READER"] * 2


def test_a_plan_of_many_rows_is_made_only_once_it_has_its_memory(replica, monkeypatch):
    plan, held = series.SeriesRead._plan, []

    async def noted(self, room):
        held.append((room, replica.budget.used // MIB))
        return await plan(self, room)

    monkeypatch.setattr(series, "_UNRESERVED_ROWS", 2)
    monkeypatch.setattr(series.SeriesRead, "_plan", noted)
    assert_same_bits(replica.read("large", HOOK, 0), LARGE)
    assert held == [(2, 0), (series.MAX_ROWS_PER_READ, BUDGET_MB // 2)]


def test_an_unread_result_holds_memory_but_no_place_among_the_queries(replica, config):
    query = QueryRequest(query="SELECT repeat('a', 600000) FROM (SELECT arrayJoin(range(2)))")
    with unread(replica, config.queries.at_once, "Query", query):
        eventually(
            lambda: replica.budget.used > config.queries.at_once * 3 * 1_200_000
        )  # the result, and gRPC's copies
        assert replica.sql("SELECT 1").rows == [(1,)]
