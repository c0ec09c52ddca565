"""A background task that dies fails its call or stops the router."""

import asyncio

import pytest

from rolltap._wire.errors import RolltapError
from rolltap.client import AsyncClient
from rolltap.router import app
from rolltap.router.config import RouterConfig
from rolltap.router.engines.http.engine import HttpEngine
from rolltap.router.fleet.shared import SharedState
from rolltap.router.generation import dispatch
from rolltap.router.store.durable import DurableStore
from tests.support.services import in_process, run
from tests.support.sglang import FakeSglang


async def die(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("owner", "task", "what"),
    [(SharedState, "follow", "follows the fleet"), (DurableStore, "expire", "tidies the session store")],
)
def test_a_dead_task_of_the_service_stops_it(canned, monkeypatch, tmp_path, owner, task, what):
    config = RouterConfig((canned().url,), port=0, data_dir=tmp_path)
    ready = asyncio.Event()

    async def die_once_ready(_):
        await ready.wait()
        await die()

    async def serve():
        async with app.serve(config) as server:
            ready.set()
            addresses.append(server.address)
            await asyncio.Event().wait()

    async def call():
        async with AsyncClient(addresses[0], retry_seconds=0) as client:
            await client.workers()

    addresses = []
    monkeypatch.setattr(owner, task, die_once_ready)
    with pytest.raises(RolltapError, match=f"{what} failed with ZeroDivisionError"):
        run(serve())
    with pytest.raises(RolltapError) as raised:
        run(call())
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
