"""Inkling's messages. The marker that opens a body says what it is, and a call is `{"name": "f", "args": {}}`."""

from rolltap.router.grammar.arguments import Tool
from rolltap.router.grammar.nodes import Node, Text, chain
from rolltap.router.parsing.formats.kinds import Call, ChannelFormat, Part, having, make_call
from rolltap.router.parsing.literals import read_json
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_START, _THINKING = "<|message_model|>", "<|content_thinking|>"
_TEXT, _CALL = "<|content_text|>", "<|content_invoke_tool_json|>"


def _route(header: str) -> Part | str:
    if header.endswith(_CALL):
        return header.removesuffix(_CALL).rpartition(_START)[2].strip()
    return Part.REASONING if header.endswith(_THINKING) else Part.CONTENT


def _read_calls(name: str, reader: Reader, schemas: ToolSchemas) -> Reading[list[Call]]:
    call = yield from read_json(reader)
    return [make_call(call.get("name", name), call.get("args"))] if isinstance(call, dict) else []


def _write_call(tool: Tool) -> Node:
    name = Text(tool.name)
    return chain(name, _CALL, '{"name":"', name, '","args":', tool.as_json(), "}")


FORMAT = ChannelFormat(
    name="inkling",
    recognises=having(_START, _CALL),
    start=_START,
    bodies=(_THINKING, _TEXT, _CALL),
    closer="<|end_message|>",
    ends=("<|content_model_end_sampling|>",),
    route=_route,
    read_calls=_read_calls,
    reasoning_header=_THINKING,
    content_headers=(_TEXT,),
    write_call=_write_call,
)
