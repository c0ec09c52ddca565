"""Counts the parts of a request before it is parsed.

An empty message or array takes two bytes to send and dozens to hold, so a limit on bytes alone allows gigabytes.
"""

from typing import Any

import numpy as np

from rolltap._wire.codec.fields import has_more_fields_than
from rolltap._wire.errors import invalid

MAX_FIELDS = 2_000_000
MAX_JSON_PARTS = 1_000_000
_SLICE_BYTES = 1 << 18


def check_fields(data: bytes, descriptor: Any) -> None:
    """Refuses a message with too many fields, at any depth. A packed list counts as one field.

    Raises ValueError if `data` is truncated.
    """
    if has_more_fields_than(MAX_FIELDS, data, descriptor):
        raise invalid("request", f"has over {MAX_FIELDS} fields, counting each item of a list; send less")


def count_bytes(text: bytes, wanted: bytes) -> int:
    """Counts in slices, so that the event loop does not wait long for the GIL."""
    starts = range(0, len(text), _SLICE_BYTES)
    return sum(text.count(byte, start, start + _SLICE_BYTES) for start in starts for byte in wanted)


def check_json_parts(text: bytes, field: str) -> None:
    """Refuses JSON with too many arrays, objects and strings, or too many values. Text in a string does not count."""
    if len(text) <= MAX_JSON_PARTS or count_bytes(text, b'[{",') <= MAX_JSON_PARTS:
        return
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = codes == ord('"')
    outside = codes[~np.logical_xor.accumulate(quotes)].tobytes()  # keeps one quote of each string, the closing one
    if sum(map(outside.count, b'[{"')) > MAX_JSON_PARTS:
        raise invalid(field, f"has over {MAX_JSON_PARTS} arrays, objects and strings")
    if outside.count(b",") > MAX_FIELDS:
        raise invalid(field, f"has over {MAX_FIELDS} values, apart from well-formed lists of a prompt's token ids")
