"""Llama 3's calls, which have no marker: the reply starts with `{"name": "f", "parameters": {"x": 1}}`."""

from rolltap.router.grammar.arguments import Tool
from rolltap.router.grammar.nodes import Maybe, Node, Text, chain
from rolltap.router.parsing.formats.kinds import Call, ToolFormat, having, make_call
from rolltap.router.parsing.literals import read_json
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas


def _read_calls(reader: Reader, schemas: ToolSchemas) -> Reading[list[Call]]:
    yield from reader.space()
    yield from reader.accept("<|python_tag|>", ";")  # the tag may precede the calls, and ";" may separate them
    call = yield from read_json(reader)
    # Any other JSON is an answer.
    if not isinstance(call, dict) or call.keys() - {"type", "name", "parameters", "arguments"}:
        raise ValueError("it is not a call")
    return [make_call(call.get("name"), call.get("parameters", call.get("arguments")))]


def _write_call(tool: Tool) -> Node:
    return chain(Maybe("<|python_tag|>"), '{"name": "', Text(tool.name), '", "parameters": ', tool.as_json(), "}")


FORMAT = ToolFormat(
    opener="",
    closer="",
    ends=("<|eom_id|>",),
    recognises=having("<|start_header_id|>ipython", '"parameters": '),
    read_calls=_read_calls,
    write_call=_write_call,
)
