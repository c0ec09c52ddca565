"""No body is the router's fault: each gets an answer, or a refusal that says why."""

import json

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolltap.router.fronts.http.anthropic.body import MessageBody
from rolltap.router.fronts.http.miles.sessions import CreateBody
from rolltap.router.fronts.http.openai.chat import ChatFields
from rolltap.router.fronts.http.openai.completions import TextFields
from rolltap.router.fronts.http.openai.responses_input import ResponseFields
from rolltap.router.fronts.http.sglang.body import GenerateBody
from rolltap.router.fronts.http.vllm import body as vllm
from rolltap.router.fronts.http.vllm.tokens import TokenizeBody
from tests.support.fuzzing import altered, damaged

FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}
SAMPLING = {"temperature": 1.0, "top_k": 2, "stop": ["x"], "stop_token_ids": [4], "logit_bias": {"5": 1.0}}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "chat_template_kwargs": {"enable_thinking": False},
}
RESPONSE = {
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "2"},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "reasoning": {"effort": "medium"},
}
MESSAGE = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "rolltap:SG0u"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]},
    ],
    "tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}],
    "thinking": {"type": "disabled"},
    "stop_sequences": ["x"],
}
GENERATE = {"input_ids": [[3, 4]], "sampling_params": {**SAMPLING, "n": 1, "max_new_tokens": 3}, "return_logprob": True}
TOKENS = {"token_ids": [3, 4], "sampling_params": {**SAMPLING, "max_tokens": 3, "logprobs": 1}}
# A good body for each route, and the other fields that it takes.
BODIES = {
    "/generate": (GENERATE, GenerateBody.model_fields),
    "/inference/v1/generate": (TOKENS, [*vllm.GenerateBody.model_fields, *vllm.SamplingParams.model_fields]),
    "/tokenize": (CHAT, TokenizeBody.model_fields),
    "/detokenize": ({"tokens": [40, 41]}, ["model"]),
    "/abort_request": ({"rid": "a"}, ["abort_all"]),
    "/v1/completions": ({"prompt": ["Hi", [3]], "logprobs": 1, **SAMPLING}, TextFields.model_fields),
    "/v1/chat/completions": (CHAT, ChatFields.model_fields),
    "/v1/responses": (RESPONSE, ResponseFields.model_fields),
    "/v1/messages": (MESSAGE, MessageBody.model_fields),
    "/sessions": ({"top_k": 2}, CreateBody.model_fields),
    "/sessions/{}/v1/chat/completions": (CHAT, ChatFields.model_fields),
    "/sessions/{}/samples": ({"max_seq_len": 9}, []),
}
# What the reply to a good body holds, on the routes that do not return the worker's words.
ANSWERS = {
    "/generate": b'"text":"Fin"',
    "/inference/v1/generate": b'"finish_reason":"length"',
    "/tokenize": b'"count"',
    "/detokenize": b'"prompt":"FG"',
    "/abort_request": b"",
    "/sessions": b'"session_id"',
    "/sessions/{}/samples": b'"empty_reason": "no_records"',
}
# A well-formed body may name something that the fleet lacks. Every other refusal is a 400.
ABSENT = {"there is no model": 404, "but the fleet has": 409}


@pytest.fixture(scope="module")
def post(address):
    with httpx2.Client(base_url=f"http://{address.http}", trust_env=False, timeout=60) as http:

        def post(route, body):
            session = http.post("/sessions").json()["session_id"] if "{}" in route else ""
            return http.post(route.format(session), content=body)

        yield post


@pytest.mark.parametrize("route", BODIES)
def test_the_bodies_start_out_good(post, route):
    response = post(route, json.dumps(BODIES[route][0]))
    assert response.status_code == 200, response.text
    assert ANSWERS.get(route, b"Fine.") in response.content


@pytest.mark.parametrize("route", BODIES)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_any_body_is_answered_or_refused(post, route, data):
    good, names = BODIES[route]
    body = data.draw(altered(good, list(names)).map(json.dumps) | damaged(st.just(json.dumps(good).encode())))
    response = post(route, body)
    refusal = next((status for words, status in ABSENT.items() if words in response.text), 400)
    assert response.status_code in ((200,) if body == json.dumps(good).encode() else (200, refusal)), response.text
    assert response.json()["error"] if response.status_code != 200 else '"INTERNAL"' not in response.text
