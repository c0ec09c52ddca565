"""gpt-oss's Harmony messages. A header names a channel, and a call's also names its recipient, before or after."""

import re

from rolltap.router.grammar.arguments import Tool
from rolltap.router.grammar.nodes import Maybe, Node, Text, chain, one_of
from rolltap.router.parsing.formats.kinds import Call, ChannelFormat, Part, having, make_call
from rolltap.router.parsing.literals import read_json
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


def _route(header: str) -> Part | str:
    if (recipient := _RECIPIENT.search(header)) and recipient[1] not in ("user", "assistant"):
        return recipient[1].removeprefix("functions.")
    return Part.REASONING if "<|channel|>analysis" in header else Part.CONTENT


def _read_calls(name: str, reader: Reader, schemas: ToolSchemas) -> Reading[list[Call]]:
    return [make_call(name, (yield from read_json(reader)))]


def _write_call(tool: Tool) -> Node:
    channel, recipient = "<|channel|>commentary", chain(" to=functions.", Text(tool.name))
    header = one_of([chain(channel, recipient), chain(recipient, channel)])
    return chain(header, Maybe(one_of([" json", " <|constrain|>json"])), "<|message|>", tool.as_json())


FORMAT = ChannelFormat(
    name="gpt_oss",
    recognises=having("<|start|>assistant", "<|channel|>", "<|message|>"),
    start="<|start|>assistant",
    inner=("<|channel|>", "<|constrain|>"),
    bodies=("<|message|>",),
    closer="<|end|>",
    ends=("<|return|>", "<|call|>"),
    route=_route,
    read_calls=_read_calls,
    reasoning_header="<|channel|>analysis<|message|>",
    content_headers=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    write_call=_write_call,
)
