"""Chat over gRPC, on real templates, with the model's words scripted."""

import json

import numpy as np
import pytest

from rolltap.client import InvalidRequestError
from tests.support.canned import canned_arrays
from tests.support.models import spell, tiny_tokenizer
from tests.support.templates import template_path

TOKENIZER = tiny_tokenizer()
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'


@pytest.fixture
def chat(canned, connect):
    """Returns a client whose model says `outputs[sample index]`."""

    def start(template, *outputs, **settings):
        worker = canned()
        worker.script = lambda _, sample: spell(TOKENIZER, outputs[sample])
        client = connect(worker, chat_template=template and template_path(template), **settings)
        client.worker = worker
        return client

    return start


def parts(*messages):
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    texts = ("".join(message.get(key, "") for message in messages) for key in ("reasoning_content", "content"))
    return *texts, [(call["name"], json.loads(call["arguments"])) for call in calls]


@pytest.mark.parametrize(
    ("template", "output", "options", "expected", "finish"),
    [
        ("qwen3", "\n<¦think>a</th¦ink>b<|im_end|>", {}, ("a", "b", []), "stop"),
        ("qwen3", f"{CALL}<|im_end|>", {"tools": TOOLS}, ("", "", [("f", {"n": 1})]), "stop"),
        ("qwen3", f"{CALL}<|im_end|>", {"tools": TOOLS, "tool_choice": "none"}, ("", CALL, []), "stop"),
        ("qwen3", '<tool_call>{"name":"f",', {"tools": TOOLS}, ("", '<tool_call>{"name":"f",', []), "length"),
        ("qwen3", "x@¦#y", {"stop": "@#"}, ("", "x", []), "stop"),
        ("qwen3", "x!<|im_start|>u¦y", {"stop": "!<|im_start|>u"}, ("", "x", []), "stop"),
        ("qwen3", "<think>釜</think>山", {}, ("釜", "山", []), "length"),
        ("deepseek_r1_distill", "a¦</think>¦b", {}, ("a", "b", []), "length"),
        ("deepseek_r1_distill", "a</think>", {"stop": "ZZZZ"}, ("a", "", []), "length"),
        (
            "nemotron_3_nano",
            "Blue.<|im_end|>",
            {"chat_template_kwargs": {"enable_thinking": False}},
            ("", "Blue.", []),
            "stop",
        ),
        (
            "nemotron_3_nano",
            "Go.\n<tool_call>\n<function=f>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>\n<|im_end|>",
            {"tools": TOOLS},
            ("Go.", "", [("f", {"n": 3})]),
            "stop",
        ),
        ("qwen3", f"{CALL}\nOn", {"tools": TOOLS, "stop": "</tool_call>"}, ("", "", [("f", {"n": 1})]), "stop"),
        ("qwen3", f"{CALL}\nOn", {"tools": TOOLS, "stop": "}\n</tool_call>\nO"}, ("", "", [("f", {"n": 1})]), "stop"),
        ("qwen3", f"a{CALL}", {"tools": TOOLS, "stop": f"a{CALL}"}, ("", "", []), "stop"),
    ],
)
def test_the_stream_adds_up_to_the_reply_with_each_token_once(chat, template, output, options, expected, finish):
    client = chat(template, output)
    reply = client.chat(HELLO, top_logprobs=3, **options)
    assert (parts(reply.message), reply.rollout.finish_reason) == (expected, finish)

    pieces = list(client.stream_chat(HELLO, top_logprobs=3, **options))
    assert parts(*(piece.message for piece in pieces)) == expected
    assert [piece.rollout.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [finish]
    sent = canned_arrays(reply.rollout.prompt_token_ids, 0, len(spell(TOKENIZER, output)), 3)
    for name in ("logprobs", "top_logprobs"):
        joined = np.concatenate([getattr(piece.rollout, name) for piece in pieces])
        np.testing.assert_array_equal(joined, sent[name][: len(reply.rollout.token_ids)])
        np.testing.assert_array_equal(joined, getattr(reply.rollout, name))


@pytest.mark.parametrize("template", ["qwen3", "lfm2"])  # the router has no parser for this LFM2's calls
def test_tool_choice_none_still_shows_the_tools(chat, template):
    reply = chat(template, "x").chat(HELLO, tools=TOOLS, tool_choice="none")
    assert '"name": "f"' in TOKENIZER.decode(reply.rollout.prompt_token_ids)


def test_held_tokens_come_with_the_next_delta_for_each_choice(chat):
    client = chat("deepseek_r1_distill", "a¦</think>¦b", "c¦<¦d¦</thi")
    client.worker.weight_version = lambda token: "old" if token < 3 else "new"
    pieces = list(client.stream_chat(HELLO, n=2))
    seen = [
        [(parts(p.message)[:2], TOKENIZER.decode(p.rollout.token_ids)) for p in pieces if p.rollout.index == index]
        for index in range(2)
    ]
    assert seen[0] == [(("a", ""), "a"), (("", "b"), "</think>b")]
    assert seen[1] == [(("c", ""), "c"), (("<d", ""), "<d"), (("</thi", ""), "</thi")]
    last = [piece.rollout for piece in pieces if piece.rollout.index == 0][-1]
    assert last.weight_versions == [("old", 1, 3), ("new", 3, 1 + len(last.token_ids))]


def test_the_prompt_is_what_transformers_makes(chat):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
    messages = [
        {"role": "system", "content": "Think in <think> tags."},
        *HELLO,
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "7", "tool_call_id": "c1"},
    ]
    for name in ("qwen3", "nemotron_3_nano"):
        reply = chat(name, "ok").chat(messages, tools=TOOLS, chat_template_kwargs={"enable_thinking": False})
        settings = {"chat_template": template_path(name).read_text(), "add_generation_prompt": True}
        expected = TOKENIZER.apply_chat_template(messages, TOOLS, enable_thinking=False, **settings)
        assert reply.rollout.prompt_token_ids.tolist() == expected["input_ids"]


def test_spellings_of_one_history_give_one_prompt(chat):
    def prompt(role, content, arguments, result):
        call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        assistant = {"role": "assistant", "content": content, "tool_calls": [call], "refusal": None}
        messages = [{"role": role, "content": "Be brief."}, *HELLO, assistant, {"role": "tool", "content": result}]
        return client.chat(messages).rollout.prompt_token_ids.tolist()

    client = chat("qwen3", "ok")
    assert prompt("developer", None, "", [{"type": "text", "text": "7"}]) == prompt("system", "", {}, "7")


def test_flags_override_the_detected_formats(chat):
    reply = chat("smollm2", f"a</think>{CALL}", reasoning_parser="deepseek_r1", tool_parser="hermes").chat(
        HELLO, tools=TOOLS
    )
    assert parts(reply.message) == ("a", "", [("f", {"n": 1})])


@pytest.mark.parametrize(
    ("template", "messages", "options", "field"),
    [
        (None, HELLO, {}, "messages"),
        ("qwen3", [], {}, "messages"),
        ("qwen3", "Hello", {}, "messages"),
        ("qwen3", [*HELLO, {"role": "wizard", "content": "x"}], {}, "messages[1].role"),
        ("qwen3", [{"role": "user", "contents": "x"}], {}, "messages[0].contents"),
        ("qwen3", [{"role": "user", "content": [{"type": "image_url"}]}], {}, "messages[0].content[0]"),
        (
            "qwen3",
            [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}],
            {},
            "messages[0].tool_calls[0].arguments",
        ),
        ("qwen3", HELLO, {"tools": [{"name": "f"}]}, "tools[0]"),
        ("qwen3", HELLO, {"tool_choice": "required"}, "tool_choice"),
        ("qwen3", HELLO, {"tool_choice": TOOLS[0]}, "tool_choice"),
        ("qwen3", HELLO, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs[chat_template]"),
        ("smollm2", HELLO, {"tools": TOOLS}, "tools"),
        ("gemma", [{"role": "system", "content": "x"}, *HELLO], {}, "messages"),
        ("deepseek_r1_distill", [{"role": "system", "content": "a"}] * 2 + HELLO, {}, "messages[0].role"),
    ],
)
def test_a_bad_chat_is_refused_by_name(chat, template, messages, options, field):
    client = chat(template, "ok")
    with pytest.raises(InvalidRequestError) as caught:
        client.chat(messages, **options)
    assert caught.value.field == field
    assert not client.worker.submissions
