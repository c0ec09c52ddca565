"""Calls as Python writes them, `f(x=1)`. OLMo 3 puts each on a line, and LFM2 puts them in a list."""

import re
from functools import partial

from rolltap.router.grammar.arguments import Markup, Tool
from rolltap.router.grammar.nodes import Node, Text, chain
from rolltap.router.parsing.formats.kinds import Call, ToolFormat, having, make_call, read_block, read_name
from rolltap.router.parsing.literals import PYTHON, read_items
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_KEY = re.compile(r"[^\s=,()<>\[\]{}\"']*")
_OLMO_CLOSER, _LFM_CLOSER = "</function_calls>", "<|tool_call_end|>"
_MARKUP = Markup(lambda key, _: chain(key, "="), separator=", ", key=re.compile(r"[\w.\-$@]+"))


def _read_call(reader: Reader) -> Reading[Call]:
    name = yield from read_name(reader)
    yield from reader.expect("(")
    return make_call(name, dict((yield from read_items(reader, ")", partial(_read_argument, reader)))))


def _read_argument(reader: Reader) -> Reading[tuple[str, object]]:
    key = yield from reader.run(_KEY)
    yield from reader.space()
    yield from reader.expect("=")
    return key, (yield from PYTHON.read(reader))


def _read_list(reader: Reader, schemas: ToolSchemas) -> Reading[list[Call]]:
    yield from reader.space()
    yield from reader.expect("[")
    calls = yield from read_items(reader, "]", partial(_read_call, reader))
    yield from reader.space()
    yield from reader.expect(_LFM_CLOSER)
    return calls


def _write_call(tool: Tool) -> Node:
    return chain(Text(tool.name), "(", _MARKUP.arguments(tool), ")")


OLMO3 = ToolFormat(
    opener="<function_calls>",
    closer=_OLMO_CLOSER,
    recognises=having("<function_calls>", "<|im_start|>environment"),
    read_calls=lambda reader, _: read_block(reader, _OLMO_CLOSER, partial(_read_call, reader)),
    write_call=_write_call,
    block=("", "\n", ""),
)
LFM2 = ToolFormat(
    opener="<|tool_call_start|>",
    closer=_LFM_CLOSER,
    recognises=having("<|tool_call_start|>"),
    read_calls=_read_list,
    write_call=_write_call,
    block=("[", ", ", "]"),
)
