"""Mistral's reasoning, `[THINK]...[/THINK]`, and its calls, `[TOOL_CALLS]f[ARGS]{"x": 1}`."""

import secrets

from rolltap.router.grammar.arguments import Tool
from rolltap.router.grammar.nodes import Maybe, Node, Regex, Text, chain
from rolltap.router.parsing.formats.kinds import Call, ReasoningFormat, ToolFormat, having, make_call, read_name
from rolltap.router.parsing.literals import read_json
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_OPENER, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _read_calls(reader: Reader, schemas: ToolSchemas) -> Reading[list[Call]]:
    name, call_id = (yield from read_name(reader)), ""
    if (yield from reader.accept(_ID)):
        call_id = yield from read_name(reader)
    yield from reader.expect(_ARGUMENTS)
    # The templates that write an id refuse one that does not have nine characters.
    return [make_call(name, (yield from read_json(reader)), call_id if len(call_id) == 9 else secrets.token_hex(5)[:9])]


def _write_call(tool: Tool) -> Node:
    return chain(Text(tool.name), Maybe(chain(_ID, Regex("[A-Za-z0-9]{9}"))), _ARGUMENTS, tool.as_json())


REASONING = ReasoningFormat(opener="[THINK]", closer="[/THINK]", recognises=having("[THINK]"), starts_inside=False)
TOOLS = ToolFormat(
    opener=_OPENER,
    closer="",
    inner=(_ID, _ARGUMENTS),
    recognises=having(_OPENER, _ARGUMENTS),
    read_calls=_read_calls,
    write_call=_write_call,
)
