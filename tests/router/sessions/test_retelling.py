"""Replies that come back as text, in the form that smolagents gives them. `make test-agents` runs the real one."""

import json

import pytest

from rolltap.client import ConflictError
from tests.router.sessions.script import CALL, TOKENIZER, TOOLS, continues, user

CODE_CALL = {"id": "call_1", "type": "function", "function": {"name": "python_interpreter", "arguments": "f()"}}


def listed(reply):
    calls = sorted(reply.message["tool_calls"], key=lambda call: call["id"])
    functions = [{**call["function"], "arguments": json.loads(call["function"]["arguments"])} for call in calls]
    return [{"id": c["id"], "type": "function", "function": f} for c, f in zip(calls, functions, strict=True)]


def retold(content, calls):
    text = f"{content}\nCalling tools:\n{calls}" if calls else content
    return [{"role": "assistant", "content": text}, user("Observation:\n7")]


@pytest.mark.parametrize("calls", [1, 20])
def test_calls_that_come_back_as_text_give_one_sample_without_that_text(client, worker, calls):
    written = [f'<tool_call>\n{{"name": "f", "arguments": {{"a": {n}}}}}\n</tool_call>' for n in range(calls)]
    worker.says = "<think>Hm.</think>On it." + "\n".join(written) + "<|im_end|>"
    session, messages = client.create_session(), [user("Hi")]
    for _ in range(3):
        reply = session.chat(messages, tools=TOOLS)
        assert [call["function"]["arguments"]["a"] for call in listed(reply)] == list(range(calls))
        messages += retold("On it.", listed(reply))
    [sample] = session.samples()
    join = "\n<|im_start|>user\nObservation:\n7<|im_end|>\n<|im_start|>assistant\n"
    assert TOKENIZER.decode(sample.token_ids[sample.turns[0].start :]) == join.join([worker.says] * 3)


@pytest.mark.parametrize(
    ("says", "content", "calls"),
    [
        ("<code>f()\n</code> and more", "<code>f()\n</code>", [CODE_CALL]),
        ("<code>f(\n</code> and more", "<code>f(\n</code>", []),
        ('{"code": "f()"}<|im_end|>', '{"code": "f()"}', [CODE_CALL]),
    ],
)
def test_code_that_comes_back_closed_or_with_a_call_of_the_agents_own_matches(client, worker, says, content, calls):
    worker.says = says
    session = client.create_session()
    first = session.chat([user("Hi")], stop=["</code>"])
    assert continues(session.chat([user("Hi"), *retold(content, calls)], stop=["</code>"]), first)


def test_a_retelling_finds_its_own_choice_and_no_other_reply(client, worker):
    worker.says = CALL.replace("é", "{}")
    session = client.create_session()
    choices = session.chat([user("Hi")], n=2, tools=TOOLS).choices

    def continued(content, calls):
        reply = session.chat([user("Hi"), *retold(content, calls)], tools=TOOLS)
        return [continues(reply, choice) for choice in choices]

    [call] = listed(choices[0])
    assert continued("", [call]) == [True, False]
    assert continued("", listed(choices[1])) == [False, True]
    assert continued("Edited.", [call]) == continued("", [call | {"id": "mine"}]) == [False, False]


def test_a_call_that_the_model_never_made_is_not_hidden_from_it(client):
    session = client.create_session()
    session.chat([user("Hi")])
    call = CODE_CALL | {"function": {"name": "f", "arguments": {}}}
    reply = session.chat([user("Hi"), *retold("Fine.", [call])])
    assert "Calling tools:" in TOKENIZER.decode(reply.rollout.prompt_token_ids)


def test_strict_matching_refuses_a_retelling(client, worker):
    worker.says = CALL
    session = client.create_session(strict_matching=True)
    first = session.chat([user("Hi")], tools=TOOLS)
    with pytest.raises(ConflictError, match="matches strictly"):
        session.chat([user("Hi"), *retold("", listed(first))], tools=TOOLS)
