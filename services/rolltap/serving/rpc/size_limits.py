"""Counts the parts of a request before it is parsed.

An empty message or array takes two bytes to send and dozens to hold, so a limit on bytes alone allows gigabytes.
"""

from typing import Any

import numpy as np

from rolltap._wire.codec.fields import read_varint
from rolltap._wire.errors import invalid

MAX_FIELDS = 2_000_000
MAX_JSON_PARTS = 1_000_000

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def check_fields(data: bytes, descriptor: Any) -> None:
    """Counts a message's fields at every depth. A packed list is one. Raises ValueError if `data` breaks off."""
    count, pending = 0, [(descriptor, 0, len(data))]
    room = len(data)  # less the values seen so far. A field takes at least two bytes of it.
    while pending and room > 2 * MAX_FIELDS:
        message, at, end = pending.pop()
        while at < end:
            if (count := count + 1) > MAX_FIELDS:
                raise invalid("request", f"has over {MAX_FIELDS} fields, counting each item of a list; send less")
            tag, at = read_varint(data, at)
            if tag & 7 == _VARINT:
                _, at = read_varint(data, at)
            elif tag & 7 == _LENGTH_DELIMITED:
                size, at = read_varint(data, at)
                if at + size > end:
                    raise ValueError("a field is cut off")
                if size and (field := message.fields_by_number.get(tag >> 3)) and field.message_type:
                    pending.append((field.message_type, at, at + size))
                else:
                    room -= size
                at += size
            else:
                at += _FIXED_SIZES.get(tag & 7, 0)


def check_json_parts(text: bytes, field: str) -> None:
    """Counts arrays, objects and strings. Brackets inside a string are text."""
    if len(text) <= MAX_JSON_PARTS or sum(map(text.count, b'[{"')) <= MAX_JSON_PARTS:
        return
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = codes == ord('"')
    outside = codes[~np.logical_xor.accumulate(quotes)].tobytes()  # it has each string's closing quote
    if sum(map(outside.count, b'[{"')) > MAX_JSON_PARTS:
        raise invalid(field, f"has over {MAX_JSON_PARTS} arrays, objects and strings")
