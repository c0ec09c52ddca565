"""A background task that dies fails its call or stops the router."""

import asyncio
import threading

import pytest

from rolltap._wire.errors import RolltapError
from rolltap._wire.sender import Sender
from rolltap.client import Client
from rolltap.router import app
from rolltap.router.config import RouterConfig
from rolltap.router.engines.http.engine import HttpEngine
from rolltap.router.fleet.shared import SharedState
from rolltap.router.generation import dispatch
from rolltap.router.store.durable import DurableStore
from tests.support.services import in_process, until_it_fails
from tests.support.sglang import FakeSglang


async def die(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("owner", "task", "what"),
    [(SharedState, "follow", "follows the fleet"), (DurableStore, "expire", "tidies the session store")],
)
def test_a_dead_task_of_the_service_stops_it(canned, monkeypatch, tmp_path, owner, task, what):
    config = RouterConfig((canned().url,), port=0, data_dir=tmp_path)
    ready = threading.Event()

    async def die_once_ready(_):
        await asyncio.to_thread(ready.wait, 60)
        await die()

    monkeypatch.setattr(owner, task, die_once_ready)
    with until_it_fails(app.serve(config)) as (server, ended):
        ready.set()
        with pytest.raises(RolltapError, match=f"{what} failed with ZeroDivisionError"):
            ended.result()
    with Client(server.address, retry_seconds=0) as client, pytest.raises(RolltapError) as raised:
        client.workers()
    assert raised.value.code.name == "UNAVAILABLE"


def test_a_dead_task_of_a_call_fails_that_call_alone(canned, connect, monkeypatch):
    client = connect(canned())
    with monkeypatch.context() as patch, pytest.raises(RolltapError, match="ZeroDivisionError") as raised:
        patch.setattr(dispatch.Dispatch, "_dispatch", die)
        client.generate([[4, 5]], max_tokens=2)
    assert raised.value.reason == "INTERNAL"
    assert len(client.generate([[4, 5]], max_tokens=2)[0].token_ids) == 2


def test_a_dead_task_of_an_http_engine_fails_its_rollouts(stack, connect, monkeypatch, tiny_llama):
    client = connect(stack.enter_context(in_process(FakeSglang(str(tiny_llama)).listening())), max_attempts=1)
    monkeypatch.setattr(HttpEngine, "_follow", die)
    with pytest.raises(RolltapError, match="failed to handle a rollout"):
        client.generate([[4, 5]], max_tokens=2)


def test_a_dead_telemetry_sender_stops_the_router(canned, telemetry, monkeypatch, tmp_path):
    monkeypatch.setattr(Sender, "_settle", lambda *_: 1 / 0)
    config = RouterConfig((canned().url,), port=0, data_dir=tmp_path, telemetry=telemetry, record_all=True)
    with until_it_fails(app.serve(config)) as (server, ended), Client(server.address) as client:
        client.generate([[4, 5]], max_tokens=2)
        with pytest.raises(RolltapError, match="telemetry sender failed with ZeroDivisionError"):
            ended.result()
