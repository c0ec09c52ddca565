"""An episode that was cut short says so in its sample."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import safetensors.numpy

from rolltap._wire.errors import error
from rolltap.client import Client, InvalidRequestError, RolltapError, pad_samples
from rolltap.router.sessions import turns
from tests.router.sessions.script import converse, trained, user
from tests.support.services import eventually, process
from tests.support.templates import template_path


def abort(client, worker, session, messages):
    worker.held, before = True, len(worker.submissions)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(session.chat, messages)
        eventually(lambda: len(worker.submissions) > before)
        client.pause("abort")
        assert reply.result().rollout.finish_reason == "abort"
    worker.held = False
    client.resume()


def cancel(client, worker, session, messages):
    worker.held = True
    stream = session.stream_chat(messages)
    next(stream)
    stream.close()
    eventually(lambda: not worker.running)
    worker.held = False


def fail(client, worker, session, messages):
    worker.tamper, honest = (lambda _, arrays: {"token_ids": arrays["token_ids"]}), worker.tamper
    with pytest.raises(RolltapError, match="logprobs"):
        session.chat(messages)
    worker.tamper = honest


def marks(session):
    return [sample.aborted for sample in session.samples()]


@pytest.mark.parametrize("cut_short", [abort, cancel, fail])
def test_the_sample_is_aborted_until_the_agent_asks_again(replica, worker, cut_short):
    client, other = replica(), replica(http_port=0)
    session = client.create_session()
    messages, _ = converse(session, 1)
    assert marks(session) == [False]

    def miles_status():
        reply = httpx2.post(f"http://{other.address.http}/sessions/{session.id}/samples", trust_env=False)
        [sample] = json.loads(safetensors.numpy.load(reply.content)["_samples_meta"].tobytes())["samples"]
        return sample["status"]

    cut_short(client, worker, session, [*messages, user("On")])
    [sample] = session.samples()
    assert (sample.aborted, trained(sample)) == (True, ["Fine.<|im_end|>"])
    assert pad_samples([sample]).aborted.tolist() == [True]
    eventually(lambda: miles_status() == "aborted")

    session.chat([*messages, user("On")])
    assert (marks(session), miles_status()) == ([False], "completed")


def test_a_fleet_with_no_worker_cuts_an_episode_short_and_a_refusal_does_not(client, worker):
    session = client.create_session()
    messages, _ = converse(session, 1)
    with pytest.raises(InvalidRequestError, match="top_p"):
        session.chat([*messages, user("On")], top_p=7)
    worker.failure = error("INVALID_FIELD", "too long")
    with pytest.raises(InvalidRequestError, match="too long"):
        session.chat([*messages, user("On")])
    assert marks(session) == [False]
    client.remove_worker(worker.url)
    with pytest.raises(RolltapError, match="worker"):
        session.chat([*messages, user("On")])
    assert marks(session) == [True]


@pytest.mark.parametrize("beside_it", [None, cancel])
def test_a_slow_refusal_takes_back_its_own_mark_and_no_other(replica, worker, monkeypatch, beside_it):
    async def refuse_late(*_, **__):
        monkeypatch.undo()
        await asyncio.to_thread(due.wait)
        raise error("INVALID_FIELD", "too long")

    client, other, due = replica(), replica(), threading.Event()
    session = client.create_session()
    messages, _ = converse(session, 1)
    monkeypatch.setattr(turns, "build_prompt", refuse_late)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(session.chat, [*messages, user("Long")])
        try:
            eventually(lambda: marks(other.session(session.id)) == [True])
            if beside_it:
                beside_it(client, worker, session, [*messages, user("On")])
        finally:
            due.set()
        assert "too long" in str(call.exception())
    assert marks(session) == marks(other.session(session.id)) == [bool(beside_it)]


def test_the_removal_of_its_adapter_cuts_an_episode_short(client, worker):
    session = client.create_session()
    messages, _ = converse(session, 1)
    worker.failure = error("NOT_FOUND", "the worker has no adapter 'a'", field="model")
    with pytest.raises(RolltapError, match="no adapter"):
        session.chat([*messages, user("On")])
    assert marks(session) == [True]


def test_only_the_branch_that_was_cut_is_marked_and_the_other_keeps_the_shared_loss(client, worker):
    session = client.create_session()
    messages, _ = converse(session, 1)
    worker.says = "Choice {}<|im_end|>"
    reply = session.chat([*messages, user("Choose")], n=2)
    abort(client, worker, session, [*messages, user("Choose"), reply.choices[0].message, user("On")])
    cut, whole = session.samples()
    assert (cut.aborted, trained(cut)) == (True, ["Choice 0<|im_end|>"])
    assert (whole.aborted, trained(whole)) == (False, ["Fine.<|im_end|>", "Choice 1<|im_end|>"])


def test_an_unanswered_new_root_marks_the_episode_until_it_goes_on(client, worker):
    session = client.create_session()
    messages, _ = converse(session, 1)
    abort(client, worker, session, [user("A summary of all that")])
    assert marks(session) == [True]
    session.chat([*messages, user("On")])
    assert marks(session) == [False]


@pytest.mark.slow
def test_the_mark_outlasts_a_killed_router(client, worker, tmp_path):
    session = client.create_session()
    messages, _ = converse(session, 1)
    flags = ("--worker", worker.url, "--data-dir", tmp_path, "--chat-template", template_path("qwen3"))
    with process("router", *flags) as doomed, Client(doomed.address) as through:
        worker.held = True
        stream = through.session(session.id).stream_chat([*messages, user("On")])
        next(stream)
        eventually(lambda: marks(session) == [True])
        doomed.process.kill()
        with pytest.raises(RolltapError):
            list(stream)
    assert marks(session) == [True]
