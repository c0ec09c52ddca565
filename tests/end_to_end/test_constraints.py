"""Structured output through every front, on a real worker whose random model knows nothing of the forms asked for."""

import json
import re
from contextlib import ExitStack
from typing import Literal

import anthropic
import httpx2
import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import safetensors.numpy
from transformers import AutoModelForCausalLM

from rolltap.audit import audit
from rolltap.client import Capture, Client, InvalidRequestError, pad_samples
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support.canned import router
from tests.support.models import EOS, tiny_model
from tests.support.reasoning import BIAS, PICK, SCHEMA, assert_free_then_constrained, save_reasoning_tokenizer
from tests.support.services import in_process

HI = [{"role": "user", "content": "Hi"}]
SAMPLING = {"logit_bias": BIAS, "seed": 1, "max_tokens": 300}


class Amount(pydantic.BaseModel):
    unit: Literal["kg", "m"]
    exact: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_reasoning_tokenizer(tiny_model(tmp_path_factory.mktemp("reasoning")))


@pytest.fixture(scope="module")
def client(model, telemetry):
    with ExitStack() as stack:
        worker = stack.enter_context(in_process(serve(WorkerConfig(model, port=0, device="cpu", telemetry=telemetry))))
        address = stack.enter_context(router(f"grpc://{worker.address}", telemetry=telemetry, http_port=0))
        client = stack.enter_context(Client(address, retry_seconds=0))
        client.url = f"http://{address.http}"
        yield client


@pytest.fixture
def session(client):
    return client.create_session(**SAMPLING)


@pytest.fixture
def sdk(client, session):
    with openai.OpenAI(base_url=f"{client.url}/sessions/{session.id}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


@pytest.fixture
def claude(client, session):
    with anthropic.Anthropic(base_url=f"{client.url}/sessions/{session.id}", api_key="none", max_retries=0) as sdk:
        yield sdk


def test_generate_keeps_to_a_schema_a_regex_or_choices(client):
    for rollout in client.generate(["a", "b"], n=2, json_schema=SCHEMA):
        jsonschema.validate(json.loads(rollout.text), SCHEMA)
        assert (rollout.finish_reason, rollout.constrained.tolist()) == ("stop", [1] * len(rollout.token_ids))
    assert all(re.fullmatch(r"[0-9]{3}/é", each.text) for each in client.generate("a", n=3, regex=r"\d{3}/é"))
    choices = ["a", 'a"', "<|im_end|>", ""]
    assert {each.text for each in client.generate("a", n=200, choices=choices, temperature=50, seed=1)} == {*choices}
    assert client.generate("a", max_tokens=1)[0].constrained is None


def test_a_chats_constraint_starts_after_reasoning_and_streams(client, model):
    replies = client.chat(HI, n=3, json_schema=SCHEMA, **SAMPLING).choices
    assert max(assert_free_then_constrained(model, reply.rollout) for reply in replies) > 2
    for reply in replies:
        jsonschema.validate(json.loads(reply.message["content"]), SCHEMA)
    pieces = list(client.stream_chat(HI, json_schema=SCHEMA, **SAMPLING))
    assert (
        np.concatenate([each.rollout.constrained for each in pieces]).tolist()
        == replies[0].rollout.constrained.tolist()
    )


def test_a_sample_marks_only_its_constrained_tokens(client, session):
    first = session.chat(HI, logit_bias={EOS: 30})
    second = session.chat([*HI, first.message, *HI], choices=["yes", "no"])
    [sample] = session.samples()
    before = [0] * len(second.rollout.prompt_token_ids)
    assert sample.constrained.tolist() == before + second.rollout.constrained.tolist()
    other = client.create_session(max_tokens=2)
    other.chat(HI)
    assert pad_samples([sample, *other.samples()]).constrained.sum(1).tolist() == [second.rollout.constrained.sum(), 0]


def test_miles_gets_the_constrained_spans(client, session):
    reply = session.chat(HI, choices=["yes", "no"])
    data = httpx2.post(f"{client.url}/sessions/{session.id}/samples", json={}, trust_env=False).content
    [described] = json.loads(safetensors.numpy.load(data)["_samples_meta"].tobytes())["samples"]
    end = len(reply.rollout.prompt_token_ids) + len(reply.rollout.token_ids)
    assert described["metadata"]["constrained_spans"] == [[end - reply.rollout.constrained.sum(), end]]


@pytest.mark.parametrize("options", [{"json_schema": SCHEMA}, {"min_tokens": 2, "logit_bias": {0: 30}}], ids=str)
def test_an_audit_leaves_out_the_logprobs_that_bans_changed(client, store, model, options):
    reply = client.chat(HI, capture=Capture(["resid_post"], [0]), **SAMPLING | options)
    report = audit(store, reply.rollout.request_id, AutoModelForCausalLM.from_pretrained(model))
    banned = options.get("min_tokens") or reply.rollout.constrained.sum()
    assert (report.clean, len(report.logprob_gaps)) == (True, len(reply.rollout.token_ids) - banned)
    assert any(f"{banned} tokens" in note for note in report.notes)


def test_openais_sdk_gets_typed_answers(sdk):
    assert isinstance(
        sdk.chat.completions.parse(model="m", messages=HI, response_format=Amount).choices[0].message.parsed, Amount
    )
    assert isinstance(sdk.responses.parse(model="m", input="Hello", text_format=Amount).output_parsed, Amount)


def test_json_object_and_completions(client):
    body = {"prompt": "a", "max_tokens": 1, "response_format": {"type": "json_object"}}
    assert httpx2.post(f"{client.url}/v1/completions", json=body, trust_env=False).json()["choices"][0]["text"] == "{"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "pick"}}], ids=str)
def test_a_required_call_and_its_result_make_one_sample(sdk, session, choice):
    options = {"model": "m", "tools": [PICK], "tool_choice": choice, "parallel_tool_calls": False}
    [said] = sdk.chat.completions.create(messages=HI, **options).choices
    [call] = said.message.tool_calls
    assert said.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    result = {"role": "tool", "tool_call_id": call.id, "content": "4"}
    sdk.chat.completions.create(messages=[*HI, said.message, result], **options)
    [sample] = session.samples()
    assert len(sample.turns) == 2
    assert 0 < sample.constrained.sum() == (sample.constrained * sample.loss_mask).sum() < sample.loss_mask.sum()


def test_responses_names_a_tool_and_reports_that_it_was_strict(sdk):
    tools = [{"type": "function", **PICK["function"], "strict": True}]
    response = sdk.responses.create(
        model="m", input="Hi", tools=tools, tool_choice={"type": "function", "name": "pick"}
    )
    assert (response.output[-1].name, response.tools[0].strict) == ("pick", True)


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "pick"}]
)
def test_anthropics_sdk_forces_a_call(claude, choice):
    tools = [{"name": "pick", "input_schema": SCHEMA}]
    message = claude.messages.create(model="m", max_tokens=300, messages=HI, tools=tools, tool_choice=choice)
    [call] = [block for block in message.content if block.type == "tool_use"]
    jsonschema.validate(call.input, SCHEMA)


def test_anthropics_sdk_gets_a_typed_answer(claude):
    message = claude.messages.parse(model="m", max_tokens=300, messages=HI, output_format=Amount)
    assert isinstance(message.parsed_output, Amount)


def test_the_engines_own_names_work_on_rolltaps_worker(client):
    def post(path, **body):
        return httpx2.post(client.url + path, json=body, trust_env=False).raise_for_status().json()

    params = [{"regex": "ab"}, {"json_schema": '{"const": 7}'}, {"max_new_tokens": 1}]
    first, second, third = post("/generate", text=["a", "b", "c"], sampling_params=params)
    assert (first["text"], second["text"], second["meta_info"]["output_token_constrained"]) == ("ab", "7", [1, 1])
    assert "output_token_constrained" not in third["meta_info"]
    for fields in ({"guided_choice": ["ab"]}, {"structured_outputs": {"regex": "ab"}}, {"regex": "ab"}):
        assert post("/v1/completions", prompt="a", **fields)["choices"][0]["text"] == "ab"


@pytest.mark.parametrize(
    ("options", "field", "words"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "constraint.json_schema", "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "constraint.json_schema", "other.json"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "constraint.json_schema", "minimum"),
        ({"json_schema": "{"}, "constraint.json_schema", "Expecting"),
        ({"json_schema": "[]"}, "constraint.json_schema", "an object"),
        ({"json_schema": '{"items":' * 101 + "{}" + "}" * 101}, "constraint.json_schema", "100 deep"),
        ({"regex": "(?=a)"}, "constraint.regex", "look-around"),
        ({"regex": "a" * (1 << 20)}, "constraint.regex", "the most is"),
        ({"choices": []}, "constraint.choices", "one or more"),
        ({"choices": "ab"}, "constraint.choices", "one or more"),
        ({"regex": "a", "choices": ["a"]}, "constraint.choices", "only one"),
        ({"regex": "a", "engine_options": {"ebnf": "root ::= 'a'"}}, "engine_options[ebnf]", "only one"),
        ({"regex": "a", "min_tokens": 2}, "sampling.min_tokens", "only one"),
        ({"regex": "a", "ignore_eos": True}, "sampling.ignore_eos", "only one"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        (
            {"tools": [PICK], "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
            "not in tools",
        ),
        ({"tools": [PICK], "tool_choice": {"type": "allowed_tools"}}, "tool_choice", "required"),
        (
            {"tools": [PICK], "parallel_tool_calls": False, "min_tokens": 2},
            "sampling.min_tokens",
            "parallel_tool_calls",
        ),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}], "tool_choice": "required"}, "tools[0]", "name"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals(client, options, field, words):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        client.chat(HI, max_tokens=1, **options)
    assert caught.value.field == field
