"""Replies, streams and errors, as Anthropic's SDK sees them."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.router.fronts.http.anthropic.harness import (
    ADD,
    CALL,
    CONTEXT,
    EVERYTHING,
    HI,
    ONE_CALL,
    ask,
    last_prompt,
    results,
    tokens,
)
from tests.router.fronts.http.wire import prompt_of
from tests.support.services import eventually

both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_thinking_text_and_calls(agent, worker, stream):
    worker.says = EVERYTHING
    reply = ask(agent, stream, tools=[ADD])
    Message.model_validate(reply.to_dict())
    thought, text, *calls = reply.content
    assert (reply.model, reply.stop_reason, thought.thinking, text.text) == ("m", "tool_use", "Add é.", "On it.")
    assert [(call.name, call.input) for call in calls] == [("add", {"a": 2, "unit": "kg"})] * 2
    assert calls[0].id != calls[1].id
    assert reply.usage.input_tokens == len(prompt_of(worker.submissions[0]))
    assert reply.usage.output_tokens == len(tokens(EVERYTHING))

    worker.says = f"{CALL}<|im_end|>"
    reply = ask(agent, stream, tools=[ADD], tool_choice={"type": "none"})
    assert (reply.stop_reason, [block.text for block in reply.content]) == ("end_turn", [CALL])


@both_ways
def test_stop_reasons(agent, worker, stream):
    def ending(**fields):
        reply = ask(agent, stream, **fields)
        return reply.stop_reason, reply.stop_sequence, [block.text for block in reply.content]

    assert ending(stop_sequences=["no"]) == ("end_turn", None, ["Fine."])
    assert ending(max_tokens=2) == ("max_tokens", None, ["Fi"])
    worker.says = "One é two<|im_end|>"
    assert ending(stop_sequences=["two", "e é"]) == ("stop_sequence", "e é", ["On"])
    worker.says = "<|im_end|>"
    assert ending() == ("end_turn", None, [])
    worker.says = "Fine.<|im_end|>"
    room = CONTEXT - len(prompt_of(worker.submissions[0]))
    long = [{"role": "user", "content": "Hi" + "~" * (room - 3)}]
    assert ending(messages=long) == ("model_context_window_exceeded", None, ["Fin"])


def test_the_events_have_the_official_types_and_order(agent, worker):
    worker.says = ONE_CALL
    create = agent.messages.with_streaming_response.create
    with create(model="m", max_tokens=999, messages=HI, tools=[ADD], stream=True) as response:
        pairs = [each.split("\ndata: ") for each in response.text().strip().split("\n\n")]
    events = pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python([json.loads(data) for _, data in pairs])
    assert [name for name, _ in pairs] == [f"event: {event.type}" for event in events]
    steps = [(e.delta.type if e.type == "content_block_delta" else e.type, getattr(e, "index", None)) for e in events]
    assert [step for step, _ in groupby(steps)] == [
        ("message_start", None),
        *((name, 0) for name in ("content_block_start", "thinking_delta", "signature_delta", "content_block_stop")),
        *((name, 1) for name in ("content_block_start", "input_json_delta", "content_block_stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[0].message.usage.input_tokens == len(prompt_of(worker.submissions[0]))


@both_ways
def test_omitted_thinking_comes_back_in_its_signature(agent, worker, stream):
    worker.says = ONE_CALL
    reply = ask(agent, stream, tools=[ADD], thinking={"type": "adaptive", "display": "omitted"})
    assert reply.content[0].thinking == ""
    ask(agent, tools=[ADD], messages=[*HI, reply.to_param(), results(reply)])
    assert "<think>\nUse add.\n</think>" in last_prompt(worker)


@both_ways
def test_input_tokens_leave_out_the_cached_ones(agent, worker, stream):
    worker.cached_tokens = 8
    usage = ask(agent, stream).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(prompt_of(worker.submissions[0])) - 8, 8)


def test_text_arrives_early_and_a_later_failure_raises(agent, worker):
    worker.held = True
    with agent.messages.stream(model="m", max_tokens=9, messages=HI) as stream:
        assert next(stream.text_stream) == "F"
        worker.tamper = lambda _, arrays: {"token_ids": arrays["token_ids"]}
        worker.held = False
        with pytest.raises(anthropic.APIStatusError) as failure:
            stream.until_done()
    error = failure.value.body["error"]
    assert (error["type"], error["code"]) == ("api_error", "BAD_WORKER_REPLY")


def test_the_sdk_asks_again_after_an_abort(client, worker):
    worker.held = True
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(ask, client.agent(max_retries=1))
        eventually(lambda: worker.running)
        client.abort_all()
        eventually(lambda: len(worker.submissions) == 2 or reply.done())
        worker.held = False
        assert reply.result().content[0].text == "Fine."


@both_ways
def test_a_full_context_has_the_words_that_agents_look_for(client, stream):
    long = [{"role": "user", "content": "~" * CONTEXT}]
    for agent in (client.agent(), client.agent(client.create_session())):
        count = agent.messages.count_tokens(model="m", messages=long).input_tokens
        with pytest.raises(anthropic.BadRequestError) as refusal:
            ask(agent, stream, messages=long)
        error = refusal.value.body["error"]
        assert error["message"].startswith(f"prompt is too long: {count} tokens > {CONTEXT - 1} maximum")
        assert f"maximum context length is {CONTEXT}" in error["message"]
        assert error["code"] == "context_length_exceeded"


def test_the_token_is_an_api_key_or_a_bearer_token(client):
    def as_key(key):
        return {"x-api-key": key, "Authorization": anthropic.omit}

    assert ask(client.agent(), extra_headers=as_key("key")).stop_reason == "end_turn"
    assert ask(client.agent(), extra_headers={"x-api-key": "from the environment"}).stop_reason == "end_turn"
    with pytest.raises(anthropic.AuthenticationError, match="not one of") as refusal:
        ask(client.agent(), extra_headers=as_key("wrong"))
    assert refusal.value.body["error"]["type"] == "authentication_error"
