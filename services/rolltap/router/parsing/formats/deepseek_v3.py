"""DeepSeek's blocks of calls with JSON arguments.

V3.1 writes the name, a separator and the arguments. V3 and R1 write `function`, the separator, the name, and the
arguments in a Markdown fence.
"""

import re
from functools import partial

from rolltap.router.grammar.arguments import Tool
from rolltap.router.grammar.nodes import SPACE, Node, Text, chain, one_of
from rolltap.router.parsing.formats.kinds import Call, ToolFormat, having, make_call, read_block, read_name
from rolltap.router.parsing.literals import read_json
from rolltap.router.parsing.reader import Reader, Reading

_OPENER, _CLOSER, _BEGIN, _SEPARATOR, _END = (
    f"<\uff5ctool_{name}\uff5c>".replace("_", "\u2581")
    for name in ("calls_begin", "calls_end", "call_begin", "sep", "call_end")
)
_FENCED_NAME = re.compile(r"[^\s<>{}`]*")


def _read_call(reader: Reader) -> Reading[Call]:
    yield from reader.expect(_BEGIN)
    name = yield from read_name(reader)
    yield from reader.expect(_SEPARATOR)
    if fenced := name == "function" and (yield from reader.run(_FENCED_NAME)):
        yield from reader.space()
        yield from reader.expect("```json")
    arguments = yield from read_json(reader)
    yield from reader.space()
    if fenced:
        yield from reader.expect("```")
        yield from reader.space()
    yield from reader.expect(_END)
    return make_call(fenced or name, arguments)


def _write_call(tool: Tool) -> Node:
    name, arguments = Text(tool.name), tool.as_json()
    fenced = chain("function", _SEPARATOR, name, "\n```json\n", arguments, "\n```")
    return chain(_BEGIN, one_of([chain(name, _SEPARATOR, arguments), fenced]), _END)


FORMAT = ToolFormat(
    opener=_OPENER,
    closer=_CLOSER,
    inner=(_BEGIN, _SEPARATOR, _END),
    recognises=having(_OPENER, _SEPARATOR),
    read_calls=lambda reader, _: read_block(reader, _CLOSER, partial(_read_call, reader)),
    write_call=_write_call,
    block=("", SPACE, ""),
)
