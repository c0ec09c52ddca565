"""Muse's messages. A header names the recipient: `self` for reasoning, `user` for content, or a tool."""

from rolltap.router.grammar.arguments import Tool
from rolltap.router.grammar.nodes import Node, Text, chain
from rolltap.router.parsing.formats.invoke import read_invokes, write_invoke
from rolltap.router.parsing.formats.kinds import Call, ChannelFormat, Part, having
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_PARTS = {"self": Part.REASONING, "user": Part.CONTENT, "commentary": Part.CONTENT, "": Part.CONTENT}


def _route(header: str) -> Part | str:
    recipient = header.removesuffix("<|message|>").partition("to=")[2].strip()
    return _PARTS.get(recipient, recipient)


def _read_calls(name: str, reader: Reader, schemas: ToolSchemas) -> Reading[list[Call]]:
    yield from reader.space()
    yield from reader.expect("<atem:function_calls>")
    return (yield from read_invokes("atem:", "</atem:function_calls>", reader, schemas))


def _write_call(tool: Tool) -> Node:
    header = chain(" to=", Text(tool.name), "<|message|>")
    return chain(header, "<atem:function_calls>\n", write_invoke("atem:", tool), "\n</atem:function_calls>")


FORMAT = ChannelFormat(
    name="muse",
    recognises=having("<|start|>assistant", "to=self", "<atem:function_calls>"),
    start="<|start|>assistant",
    bodies=("<|message|>",),
    closer="<|eom|>",
    ends=("<|eot|>",),
    route=_route,
    read_calls=_read_calls,
    reasoning_header=" to=self<|message|>",
    content_headers=(" to=user<|message|>", "<|message|>"),
    write_call=_write_call,
)
