"""gpt-oss's Harmony messages. A header names a channel, and a call's also names its recipient, before or after."""

import re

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
)
