"""The labels, groups, text and messages in the router's records."""

import numpy as np
import pytest

from rolltap._wire.messages import to_messages
from rolltap._wire.tensors import from_tensor
from rolltap.router.generation import dispatch, record_texts
from tests.router.sessions.script import CALL, TOKENIZER, TOOLS, user
from tests.support.models import spell
from tests.support.templates import template_path

LABELS = {"run": "a"}


@pytest.fixture
def worker(probing):
    return probing(score=True)


@pytest.fixture
def client(connect, worker, inbox):
    return connect(worker, telemetry=inbox.address, chat_template=template_path("qwen3"))


def test_a_group_is_a_prompts_samples_unless_a_label_names_it(client, inbox, monkeypatch):
    monkeypatch.setattr(dispatch, "_GROUP", 2)
    [unlabelled] = client.generate([[1]])
    rollouts = client.generate([[1], [1]], n=3, labels={"run": "a", "step": np.int64(40)})
    records = [inbox.record(rollout.request_id) for rollout in rollouts]
    assert [record.group_id for record in records] == [rollouts[first].request_id for first in (0, 0, 0, 3, 3, 3)]
    assert all(record.labels == {"run": "a", "step": "40"} for record in records)
    named = client.generate([[1], [2]], labels={"group": "g"})
    assert [inbox.record(rollout.request_id).group_id for rollout in named] == ["g", "g"]
    assert unlabelled.request_id not in inbox.records


def test_a_record_has_the_callers_text_and_each_tokens_bytes(client, worker, inbox):
    worker.script = lambda *_: spell(TOKENIZER, "é<|im_start|>b¦c")
    [rollout] = client.generate(["<|im_end|>ü"], stop="b", labels=LABELS)
    record = inbox.record(rollout.request_id)
    assert record.text == rollout.text == "é"
    assert record.token_text.decode() == "<|im_end|>üé<|im_start|>b"
    assert from_tensor(record.token_text_sizes).tolist() == [10, 1, 1, 1, 1, 12, 1]
    assert not record.messages
    worker.script = lambda *_: [3]
    [scored] = client.score([[1, 2]], [[3]], labels=LABELS)
    assert inbox.record(scored.request_id).scored


@pytest.mark.parametrize("stop", [None, "</tool_call>"])
def test_a_record_has_the_reply_that_its_caller_got_and_the_messages_since_its_parent(client, worker, inbox, stop):
    worker.script = lambda *_: spell(TOKENIZER, CALL)
    session = client.create_session(labels=LABELS)
    for chat in (client.chat, session.chat):
        choices = chat([user("Go")], tools=TOOLS, n=2, stop=stop, labels=LABELS).choices
        for choice in choices:
            assert choice.message["tool_calls"]
            assert inbox.record(choice.rollout.request_id).messages == to_messages([user("Go"), choice.message])
    result = {"role": "tool", "content": "4", "tool_call_id": choices[1].message["tool_calls"][0]["id"]}
    pieces = list(session.stream_chat([user("Go"), choices[1].message, result], tools=TOOLS))
    first, reply = inbox.record(pieces[0].rollout.request_id).messages
    assert [first] == to_messages([result])
    assert [call["id"] for piece in pieces for call in piece.message.get("tool_calls", ())] == [reply.tool_calls[0].id]


def test_a_record_keeps_the_latest_messages_that_fit(client, inbox, monkeypatch):
    monkeypatch.setattr(record_texts, "MAX_MESSAGE_BYTES", 30)
    reply = client.chat([user("a" * 30), user("b"), user("c")], labels=LABELS)
    assert [message.content for message in inbox.record(reply.rollout.request_id).messages[:-1]] == ["b", "c"]
