"""The record spool. A copy of its folder is what kill -9 would leave; tests/end_to_end/test_kills.py really kills."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from rolltap._wire.codec.writes import Encoded
from rolltap.client import Capture, Client, DeadlineError, NotFoundError, TelemetryClient
from rolltap.router import app
from rolltap.router.config import OtherModel
from rolltap.router.generation import captures, record_spool, spool_files
from rolltap.router.generation.recorder import Recorder
from rolltap.router.generation.spool_files import SpoolFiles
from rolltap.v1.spool_store_pb2 import SpoolEntry
from tests.support.canned import router
from tests.support.gate import gate
from tests.support.services import eventually, in_process
from tests.support.templates import template_path
from tests.support.valkey import free_port

LATER = {"capture": Capture(["resid_post"], allow_recompute=True), "engine_options": {"only": "the sampler takes it"}}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(app, "_FLUSH_TIMEOUT", 0)
    monkeypatch.setattr(record_spool, "_TIDY_SECONDS", 0.02)
    monkeypatch.setattr("rolltap.router.generation.adoption._ADOPT_SECONDS", 0.05)
    for name in ("_CLOSING_SECONDS", "_CONFIRMING_SECONDS"):
        monkeypatch.setattr(captures, name, 0.02)


@pytest.fixture
def store(stack, telemetry):
    return stack.enter_context(TelemetryClient(telemetry))


@pytest.fixture
def cut_off(connect, tmp_path):
    """Starts a router whose telemetry service is down."""
    settings = {"telemetry": f"127.0.0.1:{free_port()}", "record_all": True, "data_dir": tmp_path / "dead"}
    return lambda *workers, **more: connect(*workers, **settings, **more)


@pytest.fixture
def restart(connect, telemetry, tmp_path):
    """Starts a router on what the first one has written so far, and returns its spool's folder."""

    def start(*workers, source="dead", name="next", **settings):
        shutil.copytree(tmp_path / source / "spool", tmp_path / name / "spool")
        connect(*workers, **{"telemetry": telemetry, "data_dir": tmp_path / name, **settings})
        return tmp_path / name / "spool"

    return start


@pytest.fixture
def scorer(canned):
    def start(held=False, **settings):
        worker = canned(hooks=["resid_post"], score=True, **settings)
        worker.description.weight_version, worker.held = "canned", held
        return worker

    return start


@pytest.fixture
def sampler(canned):
    worker = canned(engine_options=True)
    worker.description.weight_version = "canned"
    return worker


def is_empty(folder):
    return not any(folder.iterdir())


def test_the_next_router_stores_every_rollout_that_was_delivered(canned, cut_off, restart, store):
    rollouts = cut_off(canned()).generate([[1, 2, 3], [4]], n=4, top_logprobs=3, routed_experts=True)
    folder = restart(canned())
    for rollout in rollouts:
        record = store.request(rollout.request_id, wait=60)
        np.testing.assert_array_equal(record.logprobs, rollout.logprobs)
        for hook in ("top_token_ids", "top_logprobs", "routed_experts"):
            np.testing.assert_array_equal(store.read(rollout.request_id, hook, wait=60), getattr(rollout, hook))
    eventually(lambda: is_empty(folder))


@pytest.mark.parametrize("dies_before_its_note", [False, True])
def test_the_next_router_knows_which_try_of_a_turn_was_stored(
    canned, cut_off, restart, store, monkeypatch, dies_before_its_note
):
    async def lose(*_):
        pass

    worker = canned()
    session = cut_off(worker, chat_template=template_path("qwen3")).create_session()
    worker.held, question = True, [{"role": "user", "content": "Why?"}]
    pieces = session.stream_chat(question, idempotency_key="once")
    next(pieces)
    pieces.close()
    eventually(lambda: worker.cancelled)
    worker.held = False
    if dies_before_its_note:
        with monkeypatch.context() as patch:
            patch.setattr(Recorder, "note_stored_turn", lose)
            session.chat(question, idempotency_key="once")
    reply = session.chat(question, idempotency_key="once")
    folder = restart(canned())
    eventually(lambda: is_empty(folder))
    assert [each.request_id for each in store.requests(session_id=session.id)] == [reply.rollout.request_id]


def test_the_next_router_has_a_capture_recomputed_by_its_own_model(sampler, scorer, cut_off, restart, store):
    def teacher(*workers):
        return {"other_models": {"teacher": OtherModel(tuple(worker.url for worker in workers))}}

    client = cut_off(scorer(), **teacher(sampler, scorer(held=True)))
    [rollout] = client.generate([[1, 2, 3]], model="teacher", **LATER)
    policy, own = scorer(), scorer()
    restart(policy, **teacher(own))
    assert store.request(rollout.request_id, wait=60).model == "teacher"
    assert (len(policy.submissions), len(own.submissions)) == (0, 1)


def test_only_the_last_chunk_waits_for_the_sync(canned, cut_off, monkeypatch):
    client, synced, fsync = cut_off(worker := canned()), threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.wait() and fsync(descriptor))
    worker.held = True
    try:
        pieces = client.stream([[1]], max_tokens=2)
        assert next(pieces).finish_reason is None
        worker.held = False
        with ThreadPoolExecutor() as pool:
            last = pool.submit(next, pieces)
            with pytest.raises(TimeoutError):
                last.result(0.3)
            synced.set()
        assert last.result().finish_reason == "length"
    finally:
        synced.set()


def test_a_replica_leaves_a_running_routers_files_and_takes_them_when_it_stops(
    canned, connect, telemetry, store, tmp_path
):
    worker, folder = canned(), tmp_path / "spool"
    replica = connect(worker, telemetry=telemetry, record_all=True, data_dir=tmp_path)
    with ExitStack() as first:
        down = f"127.0.0.1:{free_port()}"
        address = first.enter_context(router(worker, telemetry=down, record_all=True, data_dir=tmp_path))
        [rollout] = first.enter_context(Client(address)).generate([[1]])
        store.request(replica.generate([[2]])[0].request_id, wait=60)
        with pytest.raises(NotFoundError):
            store.request(rollout.request_id, wait=0.2)
    store.request(rollout.request_id, wait=60)
    eventually(lambda: is_empty(folder))


@pytest.mark.parametrize("fault", ["folder", "limit"])
def test_without_a_spool_the_reply_waits_for_telemetry(
    stack, canned, connect, telemetry, store, tmp_path, monkeypatch, caplog, fault
):
    if fault == "folder":
        (tmp_path / "spool").touch()
    else:
        monkeypatch.setattr(spool_files, "MAX_BYTES", 0)
    passing = threading.Event()
    address = stack.enter_context(in_process(gate(telemetry, passing.is_set)))
    client = connect(canned(), telemetry=address, record_all=True, data_dir=tmp_path)
    with pytest.raises(DeadlineError):
        client.generate([[1]], timeout=0.3)
    passing.set()
    store.request(client.generate([[1]])[0].request_id)
    assert caplog.text.count("reply waits until telemetry has stored it") == 1


def test_a_rollout_that_waits_to_be_scored_is_scored_by_a_later_router(sampler, scorer, cut_off, restart, store):
    first, second, third = scorer(held=True), scorer(held=True), scorer()
    [rollout] = cut_off(sampler, first).generate([[1, 2]], **LATER)
    eventually(lambda: first.submissions)
    restart(second, name="dead too")
    eventually(lambda: second.submissions)
    folder = restart(third, source="dead too")
    record = store.request(rollout.request_id, wait=60)
    assert ("resid_post", 0) in record.series and record.workers[-1] == third.url
    attempts = [worker.submissions[0].attempt for worker in (first, second, third)]
    assert attempts == [1, 2, 3] and len(record.workers) == 4
    for field in ("prompt_token_ids", "scored_token_ids", "capture", "origin", "request_time", "weight_version"):
        assert getattr(third.submissions[0], field) == getattr(first.submissions[0], field)
    eventually(lambda: is_empty(folder))


def test_rows_that_no_worker_confirmed_are_recomputed_once_a_worker_is_back(canned, scorer, cut_off, restart, store):
    lost, port = scorer(), free_port()
    lost.description.unstored_seconds = 3600
    [rollout] = cut_off(lost).generate([[1, 2]], capture=Capture(["resid_post"]))
    folder = restart(canned(), f"grpc://127.0.0.1:{port}")
    assert store.request(rollout.request_id, wait=60).workers == [lost.url]
    late = scorer(port=port)
    eventually(lambda: is_empty(folder))
    assert [each.rollouts[0].request_id for each in late.submissions] == [rollout.request_id]
    assert store.request(rollout.request_id).workers[-1] == late.url


def test_rows_that_the_worker_confirmed_are_not_recomputed(scorer, connect, telemetry, tmp_path):
    worker = scorer()
    connect(worker, telemetry=telemetry, data_dir=tmp_path).generate([[1, 2]], capture=Capture(["resid_post"]))
    eventually(lambda: is_empty(tmp_path / "spool"))
    assert len(worker.submissions) == 1


def test_a_router_of_another_model_stores_the_record_and_scores_nothing(
    sampler, scorer, cut_off, restart, store, tiny_llama, tmp_path
):
    [rollout] = cut_off(sampler, scorer(held=True)).generate([[1, 2]], **LATER)
    other = scorer(model=str(shutil.copytree(tiny_llama, tmp_path / "other")))
    restart(other)
    assert not store.request(rollout.request_id, wait=60).series
    assert not other.submissions


def test_a_file_that_is_cut_anywhere_gives_its_whole_blocks(tmp_path):
    def entries(*names):
        return [Encoded.of(SpoolEntry(request_id=name, write=b"\0" * 3)) for name in names]

    def adopted(finish=0):
        files = SpoolFiles(tmp_path)
        found = files.adopt()
        if finish:
            files.finish([place for place, _ in found[:finish]])
        files.close()
        return "".join(entry.request_id for _, entry in found)

    files, ends = SpoolFiles(tmp_path), {0: ""}
    places = files.append(entries("a", "b"))
    ends[files.nbytes] = "ab"
    files.finish(places[:1])
    ends[files.nbytes] = "b"
    files.append(entries("c", "d"))
    ends[files.nbytes] = "bcd"
    files.close()
    [path] = tmp_path.iterdir()
    assert path.stat().st_mode & 0o077 == 0
    data = path.read_bytes()
    for size in range(len(data) + 1):
        for tail in (b"", b"\xff" * 64, b"\xff" + bytes(64)):
            path.write_bytes(data[:size] + tail)
            expected = ends[max(end for end in ends if data[:end] == (data[:size] + tail)[:end])]
            assert adopted(finish=1) == expected
            assert adopted() == expected[1:]
