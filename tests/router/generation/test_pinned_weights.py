"""`weight_version` on canned workers, whose tokens carry the weights that they have, as a stock server's do."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import numpy as np
import pytest

from rolltap._wire import errors
from rolltap.client import AsyncClient, ConflictError, InvalidRequestError, UnavailableError
from rolltap.router.fleet import shared
from tests.support.services import eventually
from tests.support.templates import template_path

WEIGHTS, PROMPT, HI = {"w": np.ones(4, np.float32)}, [[5, 6]], [{"role": "user", "content": "Hi"}]


@pytest.fixture
def worker(canned):
    def start(version="0", **settings):
        worker = canned(**settings)
        worker.description.weight_version = version
        worker.weight_version = lambda _: worker.description.weight_version
        return worker

    return start


@pytest.fixture
def replica(connect, tmp_path):
    def start(*workers, **settings):
        return connect(*workers, data_dir=tmp_path, chat_template=template_path("qwen3"), **settings)

    return start


@contextmanager
def other_weights(match):
    with pytest.raises(ConflictError, match=match) as caught:
        yield
    assert (caught.value.reason, caught.value.field) == ("OTHER_WEIGHTS", "weight_version")


def test_every_call_takes_a_name_or_an_id_and_refuses_other_weights(worker, replica):
    client = replica(only := worker(score=True), http_port=0)
    update = client.update_weights(WEIGHTS, version="step-10")

    async def from_asyncio(version):
        async with AsyncClient(client.address) as twin:
            return await twin.generate(PROMPT, weight_version=version)

    for call in (
        lambda version: client.generate(PROMPT, weight_version=version),
        lambda version: list(client.stream(PROMPT, weight_version=version)),
        lambda version: client.score(PROMPT, [[7, 8, 9, 10]], weight_version=version),
        lambda version: client.chat(HI, weight_version=version),
        lambda version: client.create_session().chat(HI, weight_version=version),
        lambda version: client.create_session(weight_version=version).chat(HI),
        lambda version: asyncio.run(from_asyncio(version)),
    ):
        only.script = lambda submission, _: np.frombuffer(submission.scored_token_ids.data, np.int32).tolist()
        only.submissions.clear()
        with other_weights("needs 'step-9', but the fleet has 'step-10'"):
            call("step-9")
        with pytest.raises(InvalidRequestError, match="weight_version"):
            call("")
        call("step-10")
        call(update.update_id)
        assert [each.weight_version for each in only.submissions] == [only.description.weight_version] * 2

    with httpx2.Client(base_url=f"http://{client.address.http}", timeout=None, trust_env=False) as http:
        for version, status in (("step-9", 409), ("step-10", 200)):
            pin = {"weight_version": version}
            session = http.post("/sessions", json=pin).json()["session_id"]
            for path, body in (
                ("/generate", {"input_ids": PROMPT[0], **pin}),
                ("/v1/completions", {"prompt": "Hi", **pin}),
                ("/v1/chat/completions", {"messages": HI, "stream": True, **pin}),
                ("/v1/responses", {"input": "Hi", **pin}),
                ("/v1/messages", {"messages": HI, **pin}),
                (f"/sessions/{session}/v1/chat/completions", {"messages": HI}),
            ):
                reply = http.post(path, json=body)
                assert (reply.status_code, "needs 'step-9'" in reply.text) == (status, status == 409), path


def test_an_update_in_mid_rollout_fails_the_call_even_under_the_same_name(worker, replica):
    client = replica(only := worker())
    client.update_weights(WEIGHTS, version="latest")
    only.held = True
    pinned, free = client.stream(PROMPT, weight_version="latest"), client.stream(PROMPT)
    assert [next(each).weight_versions[0].update_order for each in (pinned, free)] == [1, 1]
    client.update_weights(WEIGHTS, version="latest")
    only.held = False
    with other_weights(r"needs 'latest' \(update 1\).* changed to 'latest' \(update 2\)"):
        next(pinned)
    assert {piece.weight_versions[0].update_order for piece in free} == {2}


def test_a_workers_own_refusal_names_the_field(worker, replica):
    client = replica(only := worker())
    only.failure = errors.error("OTHER_WEIGHTS", "the worker has other weights")
    with other_weights(f"the weights of {only.url} changed"):
        client.generate(PROMPT, weight_version="0")


def test_a_rollout_moves_only_to_the_same_weights(worker, replica):
    first, other, twin = worker("a"), worker("b"), worker("a")
    client = replica(first, other)
    first.held = True
    stream = client.stream(PROMPT, weight_version="a", max_tokens=4)
    pieces = [next(stream)]
    client.drain_worker(first.url)
    with pytest.raises(UnavailableError, match=r"weight_version.*drained"):
        client.generate(PROMPT, weight_version="a")
    client.add_worker(twin.url)
    pieces += stream
    assert [span.version for piece in pieces for span in piece.weight_versions] == ["a"] * 4
    assert [(each.attempt, each.weight_version) for each in twin.submissions] == [(1, "a")]

    twin.held = True
    stream = client.stream(PROMPT, weight_version="a")
    next(stream)
    client.remove_worker(first.url)
    client.remove_worker(twin.url)
    with other_weights("needs 'a', but the fleet has 'b'"):
        next(stream)
    assert not other.submissions


def test_calls_that_wait_out_a_pause_are_compared_with_the_weights_after_it(worker, replica):
    client = replica(worker())
    client.pause()
    with ThreadPoolExecutor(2) as pool:
        old, new = (pool.submit(client.generate, PROMPT, weight_version=version) for version in "01")
        client.update_weights(WEIGHTS, version="1")
        client.resume()
    assert new.result()[0].weight_versions == [("1", 0, 4)]
    assert old.exception().reason == "OTHER_WEIGHTS"


def test_a_replica_that_has_not_polled_yet_knows_of_the_update(worker, replica, monkeypatch):
    monkeypatch.setattr(shared, "_POLL_SECONDS", 3600)
    only = worker()
    first, second = replica(only), replica(only, health_interval=3600)
    first.update_weights(WEIGHTS, version="1")
    assert second.generate(PROMPT, weight_version="1")[0].weight_versions == [("1", 0, 4)]


def test_a_session_keeps_to_the_update_of_its_first_turn(worker, replica):
    only = worker()
    client, other = replica(only), replica(only)
    client.update_weights(WEIGHTS, version="latest")
    session = client.create_session(weight_version="latest", extend_after_length=True)
    history = [*HI, session.chat(HI).message, *HI]
    with pytest.raises(InvalidRequestError, match="the session keeps 'latest'"):
        session.chat(history, weight_version="0")
    history += [session.chat(history).message, *HI]
    client.update_weights(WEIGHTS, version="latest")
    with other_weights(r"needs 'latest' \(update 1\), but the fleet has 'latest' \(update 2\)"):
        other.session(session.id).chat(history)
    eventually(lambda: session.samples()[0].aborted)
    assert [span.update_order for span in session.samples()[0].weight_versions] == [1, 1]
