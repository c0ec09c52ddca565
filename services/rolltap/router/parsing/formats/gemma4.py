"""Gemma 4's thought channel, and its calls: `<|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>`."""

import re

from rolltap.router.grammar.arguments import Markup, Tool
from rolltap.router.grammar.nodes import Node, Text, chain
from rolltap.router.parsing.formats.kinds import Call, ReasoningFormat, ToolFormat, having, make_call, read_name
from rolltap.router.parsing.literals import Literals
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
# Under a grammar, the values inside a list or an object are JSON.
_VALUES = Literals((_QUOTE, '"'), raw_quote=_QUOTE, has_bare_keys=True)
_MARKUP = Markup(
    lambda key, is_text: chain(key, ":", _QUOTE if is_text else ""),
    text_closer=_QUOTE,
    excluded=(_QUOTE,),
    separator=",",
    key=re.compile(r"[\w.\-$@]+(?: [\w.\-$@]+)*"),
)


def _read_calls(reader: Reader, schemas: ToolSchemas) -> Reading[list[Call]]:
    yield from reader.space()
    yield from reader.expect("call:")
    name = yield from read_name(reader)
    arguments = yield from _VALUES.read(reader)
    yield from reader.space()
    yield from reader.expect(_CLOSER)
    return [make_call(name, arguments)]


def _write_call(tool: Tool) -> Node:
    return chain("call:", Text(tool.name), "{", _MARKUP.arguments(tool), "}", _CLOSER)


REASONING = ReasoningFormat(
    opener="<|channel>thought", closer="<channel|>", recognises=having("<|channel>", "<channel|>"), starts_inside=False
)
TOOLS = ToolFormat(
    opener=_OPENER,
    closer=_CLOSER,
    inner=(_QUOTE,),
    ends=("<|tool_response>",),
    recognises=having(_OPENER, _QUOTE),
    read_calls=_read_calls,
    write_call=_write_call,
)
