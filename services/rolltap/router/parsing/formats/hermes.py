"""Calls as JSON: `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`."""

import re

from rolltap.router.grammar.arguments import Tool
from rolltap.router.grammar.nodes import SPACE, Node, Text, chain
from rolltap.router.parsing import exact_json
from rolltap.router.parsing.formats.kinds import Call, ToolFormat, make_call
from rolltap.router.parsing.literals import read_json_string
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
# The characters that JSON allows outside strings (the letters spell true, false and null).
_OUTSIDE = re.compile(r"[\s0-9{}\[\]:,.+\-Eaeflnrstu]*")


def _recognises(source: str) -> bool:
    return _OPENER in source and "<arg_key>" not in source and bool(re.search(r'"arguments\\?"', source))


def _read_calls(reader: Reader, schemas: ToolSchemas) -> Reading[list[Call]]:
    yield from reader.space()
    yield from reader.expect("{")
    yield from reader.run(_OUTSIDE)
    while (yield from reader.accept('"')):
        yield from read_json_string(reader)
        yield from reader.run(_OUTSIDE)
    body = reader.record()
    yield from reader.expect(_CLOSER)
    call = exact_json.loads(body.strip())
    assert isinstance(call, dict)  # the body starts with a brace
    # An object with only a name is a call with no arguments. If it has other keys, "arguments" is required, because the
    # model may have put the arguments under another key.
    return [make_call(call.get("name"), call.get("arguments") if len(call) > 1 else {})]


def _write_call(tool: Tool) -> Node:
    return chain(SPACE, '{"name": "', Text(tool.name), '", "arguments": ', tool.as_json(), "}", SPACE, _CLOSER)


FORMAT = ToolFormat(
    opener=_OPENER, closer=_CLOSER, recognises=_recognises, read_calls=_read_calls, write_call=_write_call
)
