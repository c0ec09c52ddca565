"""A background task that dies fails its call or stops the router."""

import asyncio
import threading

import pytest

from rolltap._wire.errors import RolltapError, error
from rolltap._wire.sender import Sender
from rolltap.client import Client
from rolltap.router import app
from rolltap.router.config import RouterConfig
from rolltap.router.control import lease
from rolltap.router.engines.http.engine import HttpEngine
from rolltap.router.fleet import heartbeats
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.ownership import Ownership
from rolltap.router.fleet.shared import SharedState
from rolltap.router.generation import dispatch
from rolltap.router.sessions.tree_cache import TreeCache
from rolltap.router.store import open_store
from rolltap.router.store.durable import DurableStore
from tests.router.sessions.script import converse, user
from tests.support.canned import CannedWorker
from tests.support.services import eventually, in_process, run, until_it_fails
from tests.support.sglang import FakeSglang
from tests.support.templates import template_path


async def die(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("owner", "task", "what"),
    [
        (Members, "_monitor", "follows the fleet"),
        (Members, "_follow_dns", "follows the fleet"),
        (SharedState, "follow", "follows the fleet"),
        (DurableStore, "expire", "tidies the session store"),
        (DurableStore, "sweep", "tidies the session store"),
    ],
)
def test_a_dead_task_of_the_service_stops_it(canned, monkeypatch, tmp_path, owner, task, what):
    config = RouterConfig((canned().url,), port=0, data_dir=tmp_path)
    ready = threading.Event()

    async def die_once_ready(*_):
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


def test_a_router_that_cannot_answer_a_challenge_stops(canned, monkeypatch, tmp_path):
    async def challenge():
        async with open_store(tmp_path, None, 60) as store:
            await SharedState(store.value("fleet")).change(lambda state: setattr(state, "challenged", True))

    monkeypatch.setattr(Ownership, "_answer", die)
    with until_it_fails(app.serve(RouterConfig((canned().url,), port=0, data_dir=tmp_path))) as (_, ended):
        run(challenge())
        with pytest.raises(RolltapError, match="challenge failed with ZeroDivisionError"):
            ended.result()


def leave_unanswered(client, worker, monkeypatch, append):
    """Fails a session's second turn, with `append` in place of the method that stores the note."""
    session = client.create_session()
    worker.script = lambda *_: [2]
    messages, _ = converse(session, 1)
    worker.failure = error("INTERNAL", "broken")
    monkeypatch.setattr(TreeCache, "append", append)
    with pytest.raises(RolltapError):
        session.chat([*messages, user("More")])


def test_a_dead_note_of_an_unanswered_request_stops_the_router(canned, tmp_path, monkeypatch):
    worker = canned()
    config = RouterConfig((worker.url,), port=0, data_dir=tmp_path, chat_template=template_path("qwen3"))
    with until_it_fails(app.serve(config)) as (server, ended), Client(server.address, retry_seconds=0) as client:
        leave_unanswered(client, worker, monkeypatch, die)
        with pytest.raises(RolltapError, match="unanswered request failed with ZeroDivisionError"):
            ended.result()


def test_a_damaged_store_loses_the_note_but_does_not_stop_the_router(canned, connect, monkeypatch, caplog):
    async def damaged(*_):
        raise error("CORRUPT_ROWS", "the file is damaged")

    worker = canned()
    client = connect(worker, chat_template=template_path("qwen3"))
    leave_unanswered(client, worker, monkeypatch, damaged)
    assert "has an unanswered request: the file is damaged" in caplog.text
    assert "the service stopped" not in caplog.text


def test_a_dead_lease_fails_its_update_and_cancels_the_workers_call(canned, connect, monkeypatch, tiny_llama):
    steps = []

    async def load_for_ever(self, requests, context):
        steps.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            steps.append("cancelled")

    def renew(self, state):
        if steps:
            raise ZeroDivisionError

    monkeypatch.setattr(CannedWorker, "stage_update", load_for_ever)
    monkeypatch.setattr(heartbeats, "LEASE_SECONDS", 2)
    monkeypatch.setattr(lease.Lease, "_renew", renew)
    client = connect(canned())
    with pytest.raises(RolltapError) as caught:
        client.update_weights(tiny_llama, version="next")
    assert caught.value.reason == "INTERNAL"
    eventually(lambda: steps == ["began", "cancelled"])
