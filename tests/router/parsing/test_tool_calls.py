import re

import pytest

from rolltap.router.parsing import ReplyParser
from tests.router.parsing.replies import coder, hermes, parse, parse_every_way, tool

CALL = ("f", "{}")
each_format = pytest.mark.parametrize(("form", "write"), [("hermes", hermes), ("qwen3_coder", coder)])


def nested(depth):
    return "[" * depth + "]" * depth


@each_format
def test_a_call_is_sent_with_its_last_character_under_a_fresh_id(form, write):
    parser = ReplyParser("none", form, tools=[tool()])
    ids = set()
    for _ in range(2):
        assert not parser.feed(write(name="not_on_offer")[:-1])
        (call,) = parser.feed(">").tool_calls
        assert call.name == "not_on_offer" and re.fullmatch("call_[0-9a-f]{24}", call.id)
        ids.add(call.id)
    assert len(ids) == 2


@each_format
def test_whitespace_that_frames_calls_is_dropped(form, write):
    assert parse_every_way(f"\n{write()}\n{write()}\nb", "none", form) == ("", "b", [CALL, CALL])
    assert parse_every_way(f"a\n\n{write()}\n{write()}\n", "none", form) == ("", "a", [CALL, CALL])
    assert parse_every_way(f"a\n{write()}\nb", "none", form) == ("", "a\nb", [CALL])


@each_format
def test_a_call_cut_off_anywhere_is_content(form, write):
    text = "a\n" + (hermes('{"x": "\\"1"}') if write is hermes else coder(x=1))
    for end in range(len(text)):
        assert parse(text[:end], "none", form) == ("", text[:end], [])


@each_format
def test_without_tools_a_call_is_text(form, write):
    assert parse([write()], "none", form, tools=[]) == ("", write(), [])


@pytest.mark.parametrize(
    "text",
    [
        *map(hermes, ['{"x": NaN}', '{"x": -Infinity}', '{"x": "\\ud800"}', '{"\\ud800": 1}', '{"x": "\\q"}']),
        *map(hermes, ["[]", '"{}"', "null", "{", '{"x": "a}', "{}} {", f'{{"x": {nested(64)}}}']),
        hermes(name=""),
        hermes(name="\\udc00"),
        '<tool_call>{"name": 1, "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "parameters": {"x": 1}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {}}',
        "<tool_call></tool_call>",
        "<tool_call>",
    ],
    ids=lambda text: ascii(text[11:60]),
)
def test_a_malformed_hermes_call_is_content_and_spares_the_next(text):
    assert parse_every_way(f"a\n{text}\n{hermes()}", "none", "hermes") == ("", f"a\n{text}", [CALL])


@pytest.mark.parametrize(
    "text",
    [
        coder(name=""),
        coder(x="\ud800"),
        coder(x=1).replace("</parameter>\n", ""),
        coder(x=1, y=2).replace("</parameter>\n", "", 1),
        coder(x=1).replace("</function>", ""),
        coder(x=1).replace("</tool_call>", "a"),
        coder(x=1).replace("=f>", "=f"),
        hermes(),
    ],
    ids=ascii,
)
def test_a_malformed_coder_call_is_content_and_spares_the_next(text):
    assert parse_every_way(f"{text}\n{coder(z=3)}", "none", "qwen3_coder") == ("", text, [("f", '{"z": "3"}')])


def test_nesting_beyond_the_interpreters_stack_is_text():
    deep = nested(5000)
    assert parse([hermes(deep)], "none", "hermes") == ("", hermes(deep), [])
    assert parse([coder(x=deep)], "none", "qwen3_coder", tools=[tool(x={"type": "array"})])[2] == [
        ("f", f'{{"x": "{deep}"}}')
    ]


@pytest.mark.parametrize(
    "value",
    ["0.10000000000000000000001", "1e999", "-0.0", "9" * 5000, nested(63), r'"\\\"</tool_call>\\"', '"釜😀"', "false"],
    ids=lambda value: value[:24],
)
def test_hermes_values_are_exact(value):
    arguments = f'{{"x": {value}}}'
    assert parse(hermes(arguments), "none", "hermes") == ("", "", [("f", arguments)])


def test_a_name_alone_is_a_hermes_call():
    assert parse(['<tool_call>{"name": "f"}</tool_call>'], "none", "hermes") == ("", "", [CALL])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "9007199254740993", "9007199254740993"),
        ({"type": "integer"}, "3.0", "3.0"),
        ({"type": "integer"}, "3.5", '"3.5"'),
        ({"type": "integer"}, "true", '"true"'),
        ({"type": "integer"}, "null", '"null"'),
        ({"type": "integer"}, "1e" + "9" * 30, f'"1e{"9" * 30}"'),
        ({"type": "number"}, "0.10000000000000000000001", "0.10000000000000000000001"),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "boolean"}, "yes", '"yes"'),
        ({"type": "object"}, "[1]", '"[1]"'),
        ({"type": "string"}, "null", '"null"'),
        ({"type": "string"}, '"a"', r'"\"a\""'),
        ({"type": "string"}, "a</tool_call>", '"a</tool_call>"'),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": ["string", "integer"]}, "007", '"007"'),
        ({"anyOf": [{"type": "null"}, {"oneOf": [{"type": "integer"}]}]}, "7", "7"),
        ({"$ref": "#/properties/other"}, "[1.50]", "[1.50]"),
        ({"$ref": "#/properties/x"}, "7", '"7"'),
        ({"type": [{}, [], 1], "anyOf": 3, "oneOf": [None], "$ref": []}, "7", '"7"'),
        (True, "7", '"7"'),
        ({"type": "integer", "nullable": True}, "null", "null"),
        ({"anyOf": [{"const": 1}, {"const": 2}]}, "2", "2"),
        ({"enum": [1.5, None, "a"]}, "1.5", "1.5"),
        ({"anyOf": [{"type": "string", "enum": ["none", "all"]}, {"type": "null"}]}, "none", '"none"'),
        ({"type": "array"}, "['a', None]", '["a", null]'),
        ({"type": "object"}, "{'a': True, 'b': 1.50}", '{"a": true, "b": 1.50}'),
        ({"type": "array"}, "['a'] and more", "\"['a'] and more\""),
    ],
)
def test_coder_values_are_typed_by_the_schema(schema, text, value):
    tools = [tool(x=schema, other={"type": "array"})]
    assert parse([coder(x=text)], "none", "qwen3_coder", tools=tools) == ("", "", [("f", f'{{"x": {value}}}')])


NUMBERED = {"type": "object", "properties": {"x": {"type": "integer"}}}


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/A", "$defs": {"A": NUMBERED}},
        {"anyOf": [{"properties": {}}, NUMBERED]},
        {"additionalProperties": {"type": "integer"}},
    ],
)
def test_a_parameters_schema_may_be_outside_the_top_properties(parameters):
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    assert parse([coder(x=7)], "none", "qwen3_coder", tools=tools)[2] == [("f", '{"x": 7}')]


@pytest.mark.parametrize(
    "function", [None, {"name": []}, {"name": "f", "parameters": 1}, {"name": "f", "parameters": {"properties": ["x"]}}]
)
def test_a_tool_of_an_odd_shape_leaves_values_as_strings(function):
    assert parse([coder(x=7)], "none", "qwen3_coder", tools=[{"function": function}])[2] == [("f", '{"x": "7"}')]
