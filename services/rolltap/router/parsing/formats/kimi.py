"""Kimi's blocks of calls. Each call has an id that holds its name, such as `functions.f:0`, and JSON arguments."""

from functools import partial

from rolltap.router.grammar.arguments import Tool
from rolltap.router.grammar.nodes import Node, Regex, Text, chain
from rolltap.router.parsing.formats.kinds import Call, ToolFormat, having, make_call, read_block, read_name
from rolltap.router.parsing.literals import read_json
from rolltap.router.parsing.reader import Reader, Reading

_OPENER, _CLOSER = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_BEGIN, _ARGUMENTS, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


def _read_call(reader: Reader) -> Reading[Call]:
    yield from reader.expect(_BEGIN)
    call_id = yield from read_name(reader)
    yield from reader.expect(_ARGUMENTS)
    arguments = yield from read_json(reader)
    yield from reader.space()
    yield from reader.expect(_END)
    # The call keeps the model's id, because the template writes it before the result.
    return make_call(call_id.removeprefix("functions.").rpartition(":")[0], arguments, call_id)


def _write_call(tool: Tool) -> Node:
    return chain(_BEGIN, "functions.", Text(tool.name), ":", Regex("[0-9]{1,6}"), _ARGUMENTS, tool.as_json(), _END)


FORMAT = ToolFormat(
    opener=_OPENER,
    closer=_CLOSER,
    inner=(_BEGIN, _ARGUMENTS, _END),
    recognises=having(_OPENER, _ARGUMENTS),
    read_calls=lambda reader, _: read_block(reader, _CLOSER, partial(_read_call, reader)),
    write_call=_write_call,
    block=("", "", ""),
)
