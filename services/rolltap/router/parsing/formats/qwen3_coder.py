"""Calls as tags: `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, each on its own line."""

import re

from rolltap.router.parsing.formats.kinds import Call, ToolFormat, make_call
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_NAME = re.compile(r"[^<>\n]*")
# A value is not escaped, and ends at the first of these. The last two mean that the model left out `</parameter>`;
# without them, the value would swallow the rest of the reply.
_VALUE_ENDS = ("</parameter>", "\n<parameter=", f"</function>\n{_CLOSER}")


def _recognises(source: str) -> bool:
    return all(tag in source for tag in (_OPENER, "<function=", "<parameter="))


def _read_call(reader: Reader, schemas: ToolSchemas) -> Reading[Call | None]:
    yield from reader.space()
    if not (name := (yield from _read_tag(reader, "<function="))):
        return None
    arguments = {}
    yield from reader.space()
    while not (yield from reader.accept("</function>")):
        if not (key := (yield from _read_tag(reader, "<parameter="))):
            return None
        pieces: list[str] = []
        yield from reader.until(_VALUE_ENDS, pieces.append)
        if not (yield from reader.accept("</parameter>")):
            return None
        arguments[key] = schemas.convert(name, key, "".join(pieces).removeprefix("\n").removesuffix("\n"))
        yield from reader.space()
    yield from reader.space()
    return make_call(name, arguments) if (yield from reader.accept(_CLOSER)) else None


def _read_tag(reader: Reader, start: str) -> Reading[str]:
    """The name in the tag that comes next, or "" if there is no such tag."""
    if not (yield from reader.accept(start)):
        return ""
    name = yield from reader.run(_NAME)
    return name.strip() if (yield from reader.accept(">")) else ""


FORMAT = ToolFormat(opener=_OPENER, closer=_CLOSER, recognises=_recognises, read_call=_read_call)
