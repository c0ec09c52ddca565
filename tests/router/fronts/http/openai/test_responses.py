import base64
import json
from typing import Annotated

import numpy as np
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.router.fronts.http.wire import prompt_of
from tests.support.canned import canned_arrays
from tests.support.models import spell, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
# Trying every type on a large event would hold the GIL until the router's health checks time out.
EVENT = pydantic.TypeAdapter(Annotated[ResponseStreamEvent, pydantic.Field(discriminator="type")])
TOOL = {"type": "function", "name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
THOUGHT = "<think>\nAdd é."
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
EVERYTHING = f"{THOUGHT}\n</think>\n\nOn it.\n{CALL}\n{CALL}<|im_end|>"
ONLY_A_CALL = f"{CALL}<|im_end|>"


def respond(client, stream, **fields):
    """The response, checked against the official types, as each event is."""
    reply = client.http.post("/v1/responses", json={"input": "Hi", "stream": stream, **fields})
    assert reply.status_code == 200, reply.text
    if not stream:
        return Response.model_validate(reply.json())
    blocks = [block.split("\ndata: ") for block in reply.text.strip().split("\n\n")]
    events = [EVENT.validate_json(data) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert "".join(event.delta for event in deltas) == response.output_text
    assert [entry.logprob for event in deltas for entry in event.logprobs] == [e.logprob for e in entries(response)]
    done = {event.output_index: event.item for event in events if event.type == "response.output_item.done"}
    assert done == dict(enumerate(response.output))
    return response


def entries(response):
    return [entry for item in response.output if item.type == "message" for entry in item.content[0].logprobs]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls(client, worker, stream):
    worker.says = EVERYTHING
    response = respond(client, stream, tools=[TOOL])
    reasoning, _, *calls = response.output
    assert (response.status, reasoning.content[0].text, response.output_text) == ("completed", "Add é.", "On it.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("add", {"a": 1})] * 2
    assert response.usage.input_tokens == len(prompt_of(worker.submissions[0]))
    assert response.usage.output_tokens == len(spell(TOKENIZER, EVERYTHING))
    assert response.usage.output_tokens_details.reasoning_tokens == len(spell(TOKENIZER, THOUGHT))

    cut = respond(client, stream, max_output_tokens=len(spell(TOKENIZER, THOUGHT)))
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in cut.output] == [("reasoning", "incomplete")]

    worker.says = "<|im_end|>"
    assert [item.content[0].text for item in respond(client, stream).output] == [""]


@pytest.mark.parametrize("stream", [False, True])
def test_each_token_has_one_entry(client, worker, stream):
    for worker.says, k in [(EVERYTHING, 20), (ONLY_A_CALL, 21), ("Fine.<|im_end|>", 128), (THOUGHT, 0)]:
        asked = {"top_logprobs": k} if k else {"include": ["message.output_text.logprobs"]}
        got = entries(respond(client, stream, tools=[TOOL], **asked))
        sent = canned_arrays(prompt_of(worker.submissions[-1]), 0, len(spell(TOKENIZER, worker.says)), k)
        assert b"".join(bytes(entry.bytes) for entry in got) == worker.says.encode()
        assert [entry.logprob for entry in got] == sent["logprobs"].tolist()
        rows = np.maximum(sent["top_logprobs"], -9999).tolist() if k else [[]] * len(got)
        assert [[top.logprob for top in entry.top_logprobs] for entry in got] == rows


@pytest.mark.parametrize("stream", [False, True])
def test_flat_candidates_are_only_in_meta_info(client, worker, stream):
    flags = {"return_flat_raw_output_top_logprobs": True, "return_routed_experts": True}
    response = respond(client, stream, top_logprobs=3, **flags)
    sent = canned_arrays(prompt_of(worker.submissions[0]), 0, response.usage.output_tokens, 3)
    assert base64.b64encode(sent["top_logprobs"].tobytes()).decode() in response.meta_info.values()
    assert "routed_experts" in response.meta_info
    assert [entry.top_logprobs for entry in entries(response)] == [[]] * response.usage.output_tokens


def test_items_make_the_prompt_of_the_same_chat(client, worker):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "One"}, {"type": "input_text", "text": " more"}]},
        {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": "2"},
    ]
    inert = {"user": "u", "metadata": {"a": "b"}, "store": True, "prompt_cache_key": "k", "truncation": "disabled"}
    defaults = {"background": False, "parallel_tool_calls": True, "text": {"format": {"type": "text"}}}
    extra = {"seed": 7, "top_k": 5}
    client.openai.responses.create(
        model="m", instructions="Be brief.", input=items, tools=[TOOL], **inert, **defaults, extra_body=extra
    )
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One more"},
        {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]
    client.chat(messages, tools=[{"type": "function", "function": {"name": "add", "parameters": TOOL["parameters"]}}])
    own, chat = worker.submissions
    assert prompt_of(own) == prompt_of(chat)
    assert (own.sampling.seed, own.sampling.top_k) == (7, 5)


def test_refusals_name_the_field(client, worker):
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    for field, body in [
        ("top_logprobs", {"top_logprobs": 129, "stream": True}),
        ("max_output_tokens", {"max_output_tokens": 0}),
        ("previous_response_id", {"previous_response_id": "r"}),
        ("background", {"background": True}),
        ("text.format", {"text": {"format": {"type": "json_schema", "name": "n", "schema": {}}}}),
        ("tools[0].type", {"tools": [{"type": "web_search"}]}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tool_choice": {"type": "function", "name": "add"}}),
        ("parallel_tool_calls", {"tools": [TOOL], "parallel_tool_calls": False}),
        ("reasoning.effort", {"reasoning": {"effort": "high"}}),
        ("engine_options[speed]", {"speed": "fast"}),
        ("input", {"input": []}),
        ("input[0]", {"input": [3]}),
        ("input[0].content[0].type", {"input": [image]}),
        ("input[0].type", {"input": [{"type": "item_reference", "id": "r"}]}),
        ("input[0].call_id", {"input": [{"type": "function_call_output", "output": "2"}]}),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            client.openai.responses.create(model="m", input="Hi", extra_body=body)
        assert refusal.value.param.removeprefix("outputs.") == field
    assert not worker.submissions


def test_text_arrives_early_and_a_later_failure_raises(client, worker):
    worker.held = True
    with client.openai.responses.stream(model="m", input="Hi") as stream:
        assert next(event for event in stream if event.type == "response.output_text.delta").delta == "F"
        worker.tamper = lambda _, arrays: {"token_ids": arrays["token_ids"]}
        worker.held = False
        with pytest.raises(openai.APIError) as failure:
            stream.until_done()
    assert failure.value.code == "BAD_WORKER_REPLY"


@pytest.mark.parametrize("top_logprobs", [None, 2])
def test_a_streamed_tool_loop_in_a_session_is_one_sample(client, worker, top_logprobs):
    session = client.create_session(strict_matching=True)
    agent = client.openai.with_options(base_url=f"{client.url}/sessions/{session.id}/v1")
    history, said = [{"role": "user", "content": "Add."}], [EVERYTHING, ONLY_A_CALL, "Two.<|im_end|>"]
    fields = {"tools": [TOOL], "top_logprobs": top_logprobs, "extra_body": {"return_routed_experts": True}}
    for worker.says in said:
        with agent.responses.stream(model="m", instructions="Be brief.", input=history, **fields) as stream:
            response = stream.get_final_response()
        assert "routed_experts" not in response.meta_info
        history += response.output
        for call in response.output:
            if call.type == "function_call":
                history.append({"type": "function_call_output", "call_id": call.call_id, "output": "2"})
    assert response.output_text == "Two."
    [sample] = session.samples()
    turns = [spell(TOKENIZER, text) for text in said]
    assert sample.token_ids.tolist() == prompt_of(worker.submissions[-1]) + turns[-1]
    trained = sample.token_ids[-len(sample.loss_mask) :][sample.loss_mask.astype(bool)]
    assert trained.tolist() == [token for turn in turns for token in turn]


@pytest.mark.parametrize(
    ("settings", "own", "reported"),
    [
        ({"lock_sampling": True, "temperature": 0.7, "max_tokens": 50}, {"temperature": 0, "top_p": 0.5}, (0.7, 1, 50)),
        ({"temperature": 0.7}, {"top_p": 0.5}, (0.7, 0.5, 99)),
        (None, {"temperature": 0}, (0, 1, 99)),
    ],
)
def test_a_response_reports_the_sampling_that_applied(client, settings, own, reported):
    prefix = f"/sessions/{client.create_session(**settings).id}" if settings else ""
    reply = client.http.post(f"{prefix}/v1/responses", json={"input": "Hi", "max_output_tokens": 99, **own}).json()
    assert (reply["temperature"], reply["top_p"], reply["max_output_tokens"]) == reported
