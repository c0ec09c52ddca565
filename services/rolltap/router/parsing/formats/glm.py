"""GLM's calls: `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`."""

import re

from rolltap.router.grammar.arguments import Markup, Tool
from rolltap.router.grammar.nodes import SPACE, Node, Text, chain
from rolltap.router.parsing.formats.kinds import Call, ToolFormat, having, make_call, read_name
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_TAGS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_KEY = re.compile(r"[^<>\n]*")
_VALUE_ENDS = ("</arg_value>", "<arg_key>")
_MARKUP = Markup(
    lambda key, _: chain("<arg_key>", key, "</arg_key>", SPACE, "<arg_value>"),
    closer="</arg_value>",
    text_closer="</arg_value>",
    excluded=_VALUE_ENDS,
    separator=SPACE,
)


def _read_calls(reader: Reader, schemas: ToolSchemas) -> Reading[list[Call]]:
    name, arguments = (yield from read_name(reader)), {}
    while (yield from reader.expect("<arg_key>", _CLOSER)) != _CLOSER:
        key = (yield from reader.run(_KEY)).strip()
        yield from reader.expect("</arg_key>")
        yield from reader.space()
        yield from reader.expect("<arg_value>")
        pieces: list[str] = []
        # A value is not escaped. If the next key comes first, the model left out the value's end.
        yield from reader.until(_VALUE_ENDS, pieces.append)
        yield from reader.expect("</arg_value>")
        arguments[key] = schemas.convert(name, key, "".join(pieces))
        yield from reader.space()
    return [make_call(name, arguments)]


def _write_call(tool: Tool) -> Node:
    return chain(Text(tool.name), SPACE, _MARKUP.arguments(tool), SPACE, _CLOSER)


FORMAT = ToolFormat(
    opener=_OPENER,
    closer=_CLOSER,
    inner=_TAGS,
    ends=("<|observation|>",),
    recognises=having(_OPENER, *_TAGS),
    read_calls=_read_calls,
    write_call=_write_call,
)
