"""Blocks of `<invoke name="f"><parameter name="x">1</parameter></invoke>`, as MiniMax and DeepSeek V4 write them."""

import re
from functools import partial

from rolltap.router.grammar.arguments import Markup, Tool
from rolltap.router.grammar.nodes import Node, Text, chain
from rolltap.router.parsing import exact_json
from rolltap.router.parsing.formats.kinds import Call, ToolFormat, having, make_call, read_block
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_NAME = re.compile(r'[^"<>\n]*')
_DSML = "\uff5cDSML\uff5c"


def read_invokes(prefix: str, closer: str, reader: Reader, schemas: ToolSchemas) -> Reading[list[Call]]:
    """Reads calls through `closer`. `prefix` comes before the name of each tag."""

    def read_tag(tag: str) -> Reading[str]:
        yield from reader.expect(f'<{prefix}{tag} name="')
        name = yield from reader.run(_NAME)
        yield from reader.expect('"')
        return name

    def read_value(tool: str, key: str) -> Reading[object]:
        kind = yield from reader.expect(">", ' string="true">', ' string="false">')
        pieces: list[str] = []
        # A value is not escaped. If the next parameter comes first, the model left out the value's end.
        yield from reader.until(_value_ends(prefix), pieces.append)
        yield from reader.expect(f"</{prefix}parameter>")
        text = "".join(pieces)
        if kind == ">":
            return schemas.convert(tool, key, text)
        return text if "true" in kind else exact_json.loads(text)

    def read_call() -> Reading[Call]:
        name, arguments = (yield from read_tag("invoke")), {}
        yield from reader.expect(">")
        yield from reader.space()
        while not (yield from reader.accept(f"</{prefix}invoke>")):
            key = yield from read_tag("parameter")
            arguments[key] = yield from read_value(name, key)
            yield from reader.space()
        return make_call(name, arguments)

    return (yield from read_block(reader, closer, read_call))


def write_invoke(prefix: str, tool: Tool) -> Node:
    def before(key: Node, is_text: bool) -> Node:
        kind = f' string="{str(is_text).lower()}"' if _DSML in prefix else ""
        return chain(f'<{prefix}parameter name="', key, f'"{kind}>')

    closer = f"</{prefix}parameter>\n"
    arguments = Markup(before, closer, closer, _value_ends(prefix)).arguments(tool)
    return chain(f'<{prefix}invoke name="', Text(tool.name), '">\n', arguments, f"</{prefix}invoke>")


def _value_ends(prefix: str) -> tuple[str, str]:
    return f"</{prefix}parameter>", f'\n<{prefix}parameter name="'


def _format(block: str, prefix: str, *signs: str) -> ToolFormat:
    closer = f"</{block}>"
    return ToolFormat(
        opener=f"<{block}>",
        closer=closer,
        recognises=having(*signs),
        read_calls=partial(read_invokes, prefix, closer),
        write_call=partial(write_invoke, prefix),
        block=("\n", "\n", "\n"),
    )


MINIMAX = _format("minimax:tool_call", "", "<minimax:tool_call>", "<invoke name=")
DEEPSEEK_V32 = _format(f"{_DSML}function_calls", _DSML, _DSML, "function_calls>")
DEEPSEEK_V4 = _format(f"{_DSML}tool_calls", _DSML, _DSML, "tool_calls>")
DEEPSEEK_V41 = _format(f"{_DSML} calls", f"{_DSML} ", f"{_DSML} calls>")
