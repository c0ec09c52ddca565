"""A stock server applies a constraint with its own grammar library, and only after reasoning."""

import json
import shutil

import jsonschema
import pytest

from rolltap.client import Client
from tests.engines.stock import servers
from tests.engines.stock.checks import PROMPT, assert_experts, refused
from tests.engines.stock.servers import PROCESSED, RAW, SGLANG, on
from tests.support.canned import router
from tests.support.reasoning import BIAS, SCHEMA, assert_free_then_constrained, save_reasoning_tokenizer

HI = [{"role": "user", "content": "Hi"}]
PICK = {"type": "function", "function": {"name": "pick", "parameters": SCHEMA}}


@pytest.fixture
def chat_client(server, weights, tmp_path):
    """Its template has Qwen3.5's formats, in a prompt that fits the servers' context."""
    formats = "{# <tool_call> <function= <parameter= #}{{ tools[0].function.name if tools }}"
    (tmp_path / "short.jinja").write_text(formats + "{% for m in messages %}{{ m.content }}{% endfor %}<think>")
    settings = {"engine_token": servers.KEY, "health_timeout": 120, "chat_template": tmp_path / "short.jinja"}
    model = save_reasoning_tokenizer(shutil.copytree(weights[0], tmp_path / "model"))
    with router(server, model=model, **settings) as address, Client(address) as client:
        yield client


@on(SGLANG, PROCESSED, stand_ins=False)
def test_a_schema_starts_after_reasoning(chat_client, weights):
    options = {"json_schema": SCHEMA, "logit_bias": BIAS, "routed_experts": True}
    replies = chat_client.chat(HI, n=4, seed=1, max_tokens=400, **options).choices
    assert max(assert_free_then_constrained(weights[0], reply.rollout) for reply in replies) > 2
    for reply in replies:
        jsonschema.validate(json.loads(reply.message["content"]), SCHEMA)
        assert_experts(weights[0], reply.rollout)


@on(SGLANG, PROCESSED, stand_ins=False)
def test_a_named_tool_is_called(chat_client, weights):
    choice = {"type": "function", "function": {"name": "pick"}}
    reply = chat_client.chat(HI, tools=[PICK], tool_choice=choice, seed=1, max_tokens=400, logit_bias=BIAS)
    assert_free_then_constrained(weights[0], reply.rollout)
    [call] = reply.message["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


@on(SGLANG, RAW, stand_ins=False)
def test_choices(client):
    [rollout] = client.generate([PROMPT], choices=["a.b", "c+"])
    assert (rollout.text in ("a.b", "c+"), rollout.finish_reason, rollout.constrained.all()) == (True, "stop", True)


@on(SGLANG, RAW)
def test_a_keyword_that_xgrammar_ignores_is_refused(client, server):
    with refused(server, "constraint.json_schema"):
        client.generate([PROMPT], json_schema={"type": "array", "items": {"type": "integer", "multipleOf": 3}})
