"""Calls as tags: `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, each on its own line."""

import re

from rolltap.router.grammar.arguments import Markup, Tool
from rolltap.router.grammar.nodes import Node, Text, chain
from rolltap.router.parsing.formats.kinds import Call, ToolFormat, having, make_call
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_NAME = re.compile(r"[^<>\n]*")
# A value is not escaped, and ends at the first of these. The last two mean that the model left out `</parameter>`;
# without them, the value would swallow the rest of the reply.
_VALUE_ENDS = ("</parameter>", "\n<parameter=", f"</function>\n{_CLOSER}")
_MARKUP = Markup(lambda key, _: chain("<parameter=", key, ">\n"), "\n</parameter>\n", "\n</parameter>\n", _VALUE_ENDS)


def _read_calls(reader: Reader, schemas: ToolSchemas) -> Reading[list[Call]]:
    yield from reader.space()
    name = yield from _read_tag(reader, "<function=")
    arguments = {}
    yield from reader.space()
    while not (yield from reader.accept("</function>")):
        key = yield from _read_tag(reader, "<parameter=")
        pieces: list[str] = []
        yield from reader.until(_VALUE_ENDS, pieces.append)
        yield from reader.expect("</parameter>")
        arguments[key] = schemas.convert(name, key, "".join(pieces).removeprefix("\n").removesuffix("\n"))
        yield from reader.space()
    yield from reader.space()
    yield from reader.expect(_CLOSER)
    return [make_call(name, arguments)]


def _read_tag(reader: Reader, start: str) -> Reading[str]:
    """Returns the name in the tag that comes next."""
    yield from reader.expect(start)
    name = (yield from reader.run(_NAME)).strip()
    yield from reader.expect(">")
    if not name:
        raise ValueError("the tag has no name")
    return name


def _write_call(tool: Tool) -> Node:
    return chain("\n<function=", Text(tool.name), ">\n", _MARKUP.arguments(tool), f"</function>\n{_CLOSER}")


FORMAT = ToolFormat(
    opener=_OPENER,
    closer=_CLOSER,
    recognises=having(_OPENER, "<function=", "<parameter="),
    read_calls=_read_calls,
    write_call=_write_call,
)
