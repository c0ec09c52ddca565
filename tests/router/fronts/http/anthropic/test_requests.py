"""What a request becomes: its prompt and sampling options, or a refusal that names the field."""

import anthropic
import pytest

from tests.router.fronts.http.anthropic.harness import ADD, ADD_FUNCTION, HI, ask, last_prompt, rendered
from tests.router.fronts.http.wire import prompt_of

CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
USE = {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 2}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def said(role, *blocks, **more):
    return {"role": role, "content": list(blocks), **more}


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "c", "content": content, **more}


def test_blocks_make_the_prompt_that_transformers_makes(agent, worker):
    fields = {
        "system": [text("x-anthropic-billing-header: cch=1;\nBe brief."), text("Be kind.", **CACHED)],
        "tools": [ADD | CACHED | {"strict": True}],
        "messages": [
            said("user", text("One"), text("Two", **CACHED)),
            {"role": "user", "content": "Three"},
            said("assistant", {"type": "thinking", "thinking": "Hm.", "signature": "any"}, text("On "), text("it.")),
            said("assistant", USE, USE | {"caller": None}),
            said("user", result([text("4"), text("kg")], **CACHED), result("No.", is_error=True)),
        ],
    }
    ask(agent, **fields, **CACHED, metadata={"user_id": "u"}, service_tier="auto", tool_choice={"type": "auto"})
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    messages = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "One\n\nTwo\n\nThree"},
        {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "tool_calls": [call, call]},
        {"role": "tool", "content": "4\n\nkg"},
        {"role": "tool", "content": "Error: No."},
    ]
    strict = ADD_FUNCTION | {"function": ADD_FUNCTION["function"] | {"strict": True}}
    assert last_prompt(worker) == rendered(messages, tools=[strict])
    assert agent.messages.count_tokens(model="m", **fields).input_tokens == len(prompt_of(worker.submissions[0]))
    assert len(worker.submissions) == 1


def test_a_later_system_message_works_with_a_template_that_refuses_one(client_for, worker):
    messages = [
        said("system", text("First.")),
        *HI,
        said("system", text("Be brief.")),
        said("assistant"),
        said("system", text("Go on.")),
    ]
    ask(client_for("qwen3_5_think").agent(), messages=messages)
    plain = [("system", "First."), ("user", "Hi\n\nBe brief."), ("assistant", ""), ("user", "Go on.")]
    assert last_prompt(worker) == rendered([{"role": r, "content": c} for r, c in plain], "qwen3_5_think")


def test_a_tools_examples_reach_the_model(agent, worker):
    ask(agent, tools=[ADD | {"input_examples": [{"a": 7}]}])
    assert r"Adds.\n\nExample inputs: [{\"a\": 7}]" in last_prompt(worker)


def test_sampling_options(agent, worker):
    ask(agent)
    options = {"temperature": 0.5, "top_p": 0.25, "top_k": 5, "seed": 7}
    ask(agent, max_tokens=9, extra_body=options)
    plain, tuned = worker.submissions
    assert not any(map(plain.sampling.HasField, ("temperature", "top_p", "top_k")))
    assert {name: getattr(tuned.sampling, name) for name in options} == options
    assert tuned.sampling.max_tokens == 9


@pytest.mark.parametrize(
    ("template", "kind", "effort", "variables"),
    [
        ("qwen3", "disabled", "low", {"enable_thinking": False}),
        ("qwen3", "adaptive", "medium", {}),
        ("deepseekv3_v5", "enabled", "high", {"thinking": True}),
        ("deepseekv3_v5", "adaptive", None, {}),
        ("gptoss", "disabled", "low", {"reasoning_effort": "low"}),
    ],
)
def test_thinking_and_effort_set_the_templates_variables(client_for, worker, template, kind, effort, variables):
    client = client_for(template)
    thinking = {"type": kind, **({"budget_tokens": 1024} if kind == "enabled" else {})}
    ask(client.agent(), thinking=thinking, output_config={"effort": effort})
    for given in (variables, {}):
        client.chat(HI, chat_template_kwargs=given)
    own, same, default = map(prompt_of, worker.submissions)
    assert (own == same, own == default) == (True, not variables)


def test_the_last_system_message_sets_the_effort(client_for, worker):
    messages = [*HI, said("system", output_config={"effort": "high"})]
    ask(client_for("gptoss").agent(), messages=messages, output_config={"effort": "low"})
    assert "Reasoning: high" in last_prompt(worker)


def test_refusals_name_the_field(agent, worker):
    def after(*blocks):
        return {"messages": [*HI, said("assistant", *blocks), *HI]}

    thought = {"type": "thinking", "thinking": ""}
    for field, body in [
        ("messages[0].content[1].type", {"messages": [said("user", text("See"), IMAGE)]}),
        ("messages[0].content[0].content[0].type", {"messages": [said("user", result([IMAGE]))]}),
        ("messages[0].content[0].type", {"messages": [said("user", USE)]}),
        ("messages[0].content[0].text", {"messages": [said("user", text(3))]}),
        ("messages[0].content[0].colour", {"messages": [said("user", text("Hi", colour="red"))]}),
        ("messages[0].content[0].status", {"messages": [said("user", result("4", status="running"))]}),
        ("messages[0].role", {"messages": [said("tool", text("4"))]}),
        ("messages[0]", {"messages": ["Hi"]}),
        ("messages", {"messages": []}),
        ("messages[1].content", {"messages": [*HI, said("assistant", USE)]}),
        ("messages[1].clear_at", {"messages": [*HI, said("system", text("Now"), clear_at="next_user_message")]}),
        ("messages[1].content[0].type", {"messages": [*HI, said("system", {"type": "tool_removal"})]}),
        ("messages[1].content[0].type", after({"type": "redacted_thinking", "data": "x"})),
        ("messages[1].content[0].signature", after(thought | {"signature": "EqQB"})),
        ("messages[1].content[0].signature", after(thought | {"signature": "rolltap:é"})),
        (
            "messages[0].content[0].content[0].tool_name",
            {"messages": [said("user", result([{"type": "tool_reference", "tool_name": "gone"}]))]},
        ),
        ("system[0].type", {"system": [IMAGE]}),
        ("tool_choice", {"tool_choice": {"type": "any"}}),
        ("tool_choice", {"tools": [ADD], "tool_choice": {"type": "tool", "name": "subtract"}}),
        ("tools[0].type", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        ("tools[0].input_schema", {"tools": [{"name": "add"}]}),
        ("tools[0].allowed_callers", {"tools": [ADD | {"allowed_callers": ["code_execution_20250825"]}]}),
        ("tools[1].name", {"tools": [ADD, ADD]}),
        ("tools", {"tools": [ADD | {"defer_loading": True}]}),
        ("output_config.format", {"output_config": {"format": {"type": "json_schema", "schema": {}}}}),
        ("output_config.effort", {"output_config": {"effort": "low"}}),
        ("thinking.type", {"thinking": {"type": "between_tools"}}),
        ("thinking", {"thinking": {"type": "enabled"}, "chat_template_kwargs": {"enable_thinking": False}}),
        ("context_management", {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}),
        ("mcp_servers", {"mcp_servers": [{"type": "url", "name": "x"}]}),
        ("max_tokens", {"max_tokens": 0}),
        ("cache_salt", {"cache_salt": "s"}),  # by the canned worker, so it does reach a worker's check
        ("n", {"n": 2}),
    ]:
        with pytest.raises(anthropic.BadRequestError) as refusal:
            ask(agent, extra_body=body)
        error = refusal.value.body["error"]
        assert (error["type"], error["param"]) == ("invalid_request_error", field)
        assert field in error["message"]
    assert not worker.submissions
