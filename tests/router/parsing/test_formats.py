"""The formats of each family, on replies that their templates never write."""

import json
import random

import pytest

from rolltap._wire.chunks import Delta
from rolltap.router.parsing import CHANNEL_FORMATS, TOOL_FORMATS, ChannelParser, ReplyParser, detect_formats
from tests.router.family_replies import ADD, ARGUMENTS, REPLIES, wide
from tests.router.parsing.replies import chunkings, parse, parse_every_way, plain

CALL = ("add", ARGUMENTS)


def parse_as(source, chunks, tools=(ADD,)):
    channels = next((form for form in CHANNEL_FORMATS if form.recognises(source)), None)
    if channels:
        parser = ChannelParser(channels, tools)
    else:
        reasoning, calls = detect_formats(source)
        parser = ReplyParser(reasoning, calls, tools=tools, prompt="<think>")
    return plain(Delta.join([*map(parser.feed, chunks), parser.finish()]))


@pytest.mark.parametrize("family", REPLIES)
def test_a_call_cut_off_is_no_call(family):
    source, output = REPLIES[family][:2]
    assert parse_as(source, [output])[2] == [CALL]
    for end in range(output.rindex("kg"), len(output.rstrip())):
        _, content, calls = parse_as(source, [output[:end]])
        assert not calls and "add" in content and output[:end].endswith(content)


@pytest.mark.parametrize("family", REPLIES)
def test_a_damaged_reply_parses_the_same_however_it_is_cut(family):
    source, output = REPLIES[family][:2]
    draw = random.Random(0)
    for _ in range(30):
        text = output[: draw.randrange(len(output))] + draw.choice(["", " ", '"', "\\", "<", "\ud800"])
        text += output[draw.randrange(len(output)) :] + draw.choice(["", output])
        whole = parse_as(source, [text])
        assert parse_as(source, text) == whole, text
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


@pytest.mark.parametrize("form", [name for name, form in TOOL_FORMATS.items() if form and form.opener])
def test_an_opener_that_no_call_follows_is_text(form):
    text = f"No {TOOL_FORMATS[form].opener} is needed."
    assert parse([f"{text}</think>{text}"], "deepseek_r1", form) == (text, text, [])


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        (
            "olmo3",
            r"""<function_calls>f(x='a\'\n\d)</function_calls>')</function_calls>""",
            r"""{"x": "a'\n\\d)</function_calls>"}""",
        ),
        ("olmo3", '<function_calls>f(x="""a"\nb""", y="",)</function_calls>', r'{"x": "a\"\nb", "y": ""}'),
        ("olmo3", r'<function_calls>f(x="\ud83d\ude00\xe9")</function_calls>', '{"x": "😀é"}'),
        ("lfm2", "<|tool_call_start|>[f(x=[None, {'y': 1.50}])]<|tool_call_end|>", '{"x": [null, {"y": 1.50}]}'),
        (
            "gemma4",
            '<|tool_call>call:f{a b:[{c:<|"|>}"\\n<|"|>},None]}<tool_call|>',
            r'{"a b": [{"c": "}\"\\n"}, null]}',
        ),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"x": "}[TOOL_CALLS]"}', '{"x": "}[TOOL_CALLS]"}'),
        ("llama3", '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', "{}"),
        ("deepseek_v4", wide('<|DSML|tool_calls><|DSML|invoke name="f"></|DSML|invoke></|DSML|tool_calls>'), "{}"),
        (
            "deepseek_v32",
            wide(
                '<|DSML|function_calls><|DSML|invoke name="f"><|DSML|parameter name="x" string="true">1'
                "</|DSML|parameter></|DSML|invoke></|DSML|function_calls>"
            ),
            '{"x": "1"}',
        ),
    ],
)
def test_values_are_exact(form, text, arguments):
    assert parse_every_way(text, "none", form) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("llama3", ' {"name": "Ann", "age": 3} is her record'),
        ("llama3", 'Call {"name": "f", "parameters": {}}'),
        ("llama3", "[1, 2]\n"),
        ("olmo3", "<function_calls>f(1)</function_calls>"),
        ("olmo3", "<function_calls>f(x=open('a'))</function_calls>"),
        ("olmo3", f"<function_calls>f(x={'[' * 2000}{']' * 2000})</function_calls>"),
        ("gemma4", "<|tool_call>call:f[1]<tool_call|>"),
        ("glm", "<tool_call>f<arg_key>x</arg_key><arg_value>1<arg_key>y</arg_key><arg_value>2</arg_value></tool_call>"),
        ("minimax_m2", "<minimax:tool_call></minimax:tool_call>"),
    ],
    ids=lambda text: text[:32],
)
def test_what_is_no_call_is_content(form, text):
    assert parse([text], "none", form) == parse(text, "none", form) == ("", text, [])


_NEXT, _CALLING = "<|end|><|start|>assistant", "<|channel|>commentary to=functions.add<|message|>"


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Just text <b>", ("", "Just text <b>", [])),
        ("Hello", ("", "Hello", [])),
        (f"<|channel|>analysis<|message|>a{_NEXT}<|channel|>fin", ("a", "", [])),
        (f"<|channel|>analysis<|message|>a{_NEXT}<|channel|>analysis<|message|>b", ("a\nb", "", [])),
        (f"<|channel|>commentary<|message|>On it.{_NEXT}{_CALLING}{ARGUMENTS}", ("", "On it.", [CALL])),
        (f"{_CALLING}a=2", ("", f"{_CALLING}a=2", [])),
    ],
)
def test_gpt_oss_messages(text, wanted):
    for chunks in chunkings(text):
        assert parse_as(REPLIES["gpt-oss"].source, chunks) == wanted
