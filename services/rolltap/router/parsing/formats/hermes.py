"""Calls as JSON: `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`."""

import re

from rolltap.router.parsing import exact_json
from rolltap.router.parsing.formats.kinds import Call, ToolFormat, make_call
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
# The characters that JSON allows outside strings (the letters spell true, false and null), and unescaped in strings.
_OUTSIDE = re.compile(r"[\s0-9{}\[\]:,.+\-Eaeflnrstu]*")
_INSIDE = re.compile(r'[^"\\\x00-\x1f]*')


def _recognises(source: str) -> bool:
    return _OPENER in source and "<arg_key>" not in source and bool(re.search(r'"arguments\\?"', source))


def _read_call(reader: Reader, schemas: ToolSchemas) -> Reading[Call | None]:
    yield from reader.space()
    if not (yield from reader.accept("{")):
        return None
    yield from reader.run(_OUTSIDE)
    while (yield from reader.accept('"')):
        if not (yield from _read_string(reader)):
            return None
        yield from reader.run(_OUTSIDE)
    body = reader.record()
    return _parse(body.strip()) if (yield from reader.accept(_CLOSER)) else None


def _read_string(reader: Reader) -> Reading[bool]:
    """Reads through the closing quote. A marker inside a string is text."""
    yield from reader.run(_INSIDE)
    while (yield from reader.accept("\\")):
        if not (yield from reader.accept('"')):
            yield from reader.accept("\\")
        yield from reader.run(_INSIDE)
    return (yield from reader.accept('"'))


def _parse(body: str) -> Call | None:
    try:
        call = exact_json.loads(body)
    except ValueError:
        return None
    assert isinstance(call, dict)  # the body starts with a brace
    # An object with only a name is a call with no arguments. If it has other keys, "arguments" is required, because the
    # model may have put the arguments under another key.
    return make_call(call.get("name"), call.get("arguments") if len(call) > 1 else {})


FORMAT = ToolFormat(opener=_OPENER, closer=_CLOSER, recognises=_recognises, read_call=_read_call)
