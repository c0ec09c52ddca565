"""--record-all, on workers that cannot capture."""

import socket
from functools import partial

import numpy as np
import pytest

from rolltap._wire.sender import Sender
from rolltap.client import DeadlineError, TelemetryClient
from rolltap.router import app
from rolltap.router.config import RouterConfig
from rolltap.serving.process.startup import StartupError
from tests.router.probing import Inbox
from tests.support import vllm
from tests.support.services import eventually, in_process
from tests.support.sglang import FakeSglang
from tests.support.templates import template_path


@pytest.fixture
def store(stack, telemetry):
    return stack.enter_context(TelemetryClient(telemetry))


def test_it_needs_telemetry():
    with pytest.raises(StartupError, match="set --telemetry"):
        RouterConfig(record_all=True)


def test_a_rollout_is_recorded_with_its_candidates_and_experts_and_a_scoring_is_not(canned, connect, telemetry, store):
    worker = canned(score=True)
    client = connect(worker, telemetry=telemetry, record_all=True)
    worker.script = lambda submission, index: [3]
    [scored] = client.score([[1, 2]], [[3]])
    worker.script = None
    rollouts = client.generate([[1, 2, 3], [4]], n=2, max_tokens=5, top_logprobs=3, routed_experts=True)
    for rollout in rollouts:
        record = store.request(rollout.request_id, wait=60)
        assert not rollout.captured
        for name in ("prompt_token_ids", "token_ids", "logprobs", "finish_reason", "weight_versions"):
            np.testing.assert_array_equal(getattr(record, name), getattr(rollout, name))
        assert {hook for hook, _ in record.series} == {"top_token_ids", "top_logprobs", "routed_experts"}
        for hook, _ in record.series:
            np.testing.assert_array_equal(store.read(rollout.request_id, hook, wait=60), getattr(rollout, hook))
    assert scored.request_id not in {summary.request_id for summary in store.requests(model=record.model)}


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_an_http_engines_rollouts_are_recorded(stack, connect, tiny_llama, telemetry, store, engine):
    serving = FakeSglang(tiny_llama).listening() if engine == "sglang" else vllm.StandIn(tiny_llama).serve()
    client = connect(stack.enter_context(in_process(serving)), telemetry=telemetry, record_all=True)
    [rollout] = client.generate([[4, 5, 6]], max_tokens=5)
    record = store.request(rollout.request_id, wait=60)
    for name in ("token_ids", "logprobs", "weight_versions"):
        np.testing.assert_array_equal(getattr(record, name), getattr(rollout, name))
    assert not record.series


def test_turns_name_their_parents(canned, connect, telemetry, store):
    client = connect(canned(), telemetry=telemetry, record_all=True, chat_template=template_path("qwen3"))
    session, question = client.create_session(extend_after_length=True), {"role": "user", "content": "Why?"}
    first = session.chat([question], n=2).choices[1]
    session.chat([question, first.message, question])
    parents = {turn.request_id: turn.parent_request_id for turn in session.turns()}
    assert [store.request(each, wait=60).parent_request_id for each in parents] == [
        None,
        None,
        first.rollout.request_id,
    ]
    assert {each.request_id: each.parent_request_id for each in store.requests(session_id=session.id)} == parents


def test_a_rollout_that_moves_has_one_whole_record(canned, connect, telemetry, store):
    lost, spare = canned(), canned()
    lost.held = True
    client = connect(lost, telemetry=telemetry, record_all=True)
    pieces = client.stream([[1, 2]], max_tokens=4, top_logprobs=2)
    first = next(pieces)
    client.add_worker(spare.url)
    client.remove_worker(lost.url)
    whole = [first, *pieces]
    record = store.request(first.request_id, wait=60)
    assert record.workers == [lost.url, spare.url]
    np.testing.assert_array_equal(record.token_ids, np.concatenate([piece.token_ids for piece in whole]))
    stored = store.read(first.request_id, "top_token_ids", wait=60)
    np.testing.assert_array_equal(stored, np.concatenate([piece.top_token_ids for piece in whole]))


def test_while_telemetry_is_down_rollouts_wait_only_with_the_flag(stack, canned, connect, monkeypatch, caplog):
    monkeypatch.setattr(app, "Sender", partial(Sender, max_bytes=1))
    worker, inbox = canned(), Inbox()
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        plain, recording = (connect(worker, telemetry=f"127.0.0.1:{port}", record_all=flag) for flag in (False, True))
        [queued] = recording.generate([[1]])
        eventually(lambda: "telemetry is not taking writes" in caplog.text)
        while "wait for room" not in caplog.text:
            with pytest.raises(DeadlineError):
                recording.generate([[1]], timeout=0.3)
        assert len(worker.submissions) == 1
        for _ in range(2):
            plain.generate([[1]])
    with in_process(inbox.listening(port)):
        [later] = recording.generate([[1]])
        inbox.record(later.request_id)
        stack.close()
    assert inbox.records.keys() == {queued.request_id, later.request_id}
