"""When a background task or thread dies, the calls that wait for it fail and the service stops."""

import asyncio
import threading

import grpc
import pytest

from rolltap._wire import errors
from rolltap._wire.errors import RolltapError
from rolltap.telemetry import app
from rolltap.telemetry.clickhouse.disk_check import DiskCheck
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.write.commits import Committer
from rolltap.v1.telemetry_pb2 import WriteRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.support.services import until_it_fails
from tests.telemetry.messages import batch, values


def die(*_):
    raise ZeroDivisionError


def refusal_of_a_write(address, name):
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as raised:
        TelemetryServiceStub(channel).Write(WriteRequest(batches=[batch(name, values(2, 2))]))
    return errors.from_rpc(raised.value, address)


def test_a_dead_commit_task_fails_the_queued_write_and_the_service(config, name, monkeypatch, caplog):
    monkeypatch.setattr(Committer, "_commit_group", die)
    with until_it_fails(app.serve(config)) as (server, ended):
        assert refusal_of_a_write(server.address, name).reason == "STOPPING"
        with pytest.raises(RolltapError, match="commit task or the sweep task failed with ZeroDivisionError"):
            ended.result()
    assert "_keep_committing" in caplog.text


def test_a_dead_sweep_task_fails_the_write_in_a_commit_and_the_service(config, name, monkeypatch):
    inserting = asyncio.Event()

    async def insert_for_ever(*_):
        inserting.set()
        await asyncio.Event().wait()

    async def die_during_a_commit(*_):
        await inserting.wait()
        die()

    monkeypatch.setattr(Store, "insert", insert_for_ever)
    monkeypatch.setattr(app, "keep_sweeping", die_during_a_commit)
    with until_it_fails(app.serve(config)) as (server, ended):
        assert refusal_of_a_write(server.address, name).reason == "STOPPING"
        with pytest.raises(RolltapError, match="sweep task failed with ZeroDivisionError"):
            ended.result()


@pytest.mark.embedded
def test_a_dead_chores_thread_stops_the_service(config, monkeypatch, caplog):
    ready = threading.Event()
    monkeypatch.setattr(DiskCheck, "look", lambda _: ready.is_set() and die())
    with until_it_fails(app.serve(config)) as (_, ended):
        ready.set()
        with pytest.raises(RolltapError, match="chores thread failed with ZeroDivisionError"):
            ended.result()
    assert "in die" in caplog.text
