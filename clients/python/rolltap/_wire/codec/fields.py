"""The parts of protobuf's wire format that it takes to write, find and count fields without parsing a message."""

from collections.abc import Container
from functools import lru_cache
from typing import Any, NamedTuple

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


class Pieces(NamedTuple):
    """An encoded message as buffers that are not joined yet, so that a message around it needs no second copy."""

    pieces: list[Any]
    size: int


@lru_cache(maxsize=4096)
def field_opening(number: int, size: int) -> bytes:
    """The tag and length that precede `size` bytes of content in a message, string or bytes field."""
    return varint(number << 3 | _LENGTH_DELIMITED) + varint(size)


def lift_fields(message: memoryview, numbers: Container[int]) -> tuple[list[tuple[int, memoryview]], bytes]:
    """Takes the message or bytes fields with these numbers out of an encoded message.

    Returns each such field's number with a view of its content, and then the rest of the message, for protobuf to
    parse. Raises ValueError if the message is malformed.
    """
    lifted, rest = [], []
    kept, end, length = 0, 0, len(message)
    while end < length:
        start = end
        tag, end = message[start], start + 1
        if tag > 0x7F:
            tag, end = read_varint(message, start)
        wire_type = tag & 7
        if wire_type == _LENGTH_DELIMITED:
            size, value = read_varint(message, end)
            end = value + size
            if tag >> 3 in numbers:
                lifted.append((tag >> 3, message[value:end]))
                if kept < start:
                    rest.append(message[kept:start])
                kept = end
        elif wire_type == _VARINT:
            end = read_varint(message, end)[1]
        elif wire_type in _FIXED_SIZES:
            end += _FIXED_SIZES[wire_type]
        else:
            raise ValueError(f"a field has the wire type {wire_type}")
    if end > length:
        raise ValueError("a field is cut off")
    rest.append(message[kept:])
    return lifted, b"".join(rest)


def has_more_fields_than(limit: int, data: bytes, descriptor: Any) -> bool:
    """Counts an encoded message's fields at every depth. A packed list counts as one field.

    Raises ValueError if `data` is cut off.
    """
    count, pending = 0, [(descriptor, 0, len(data))]
    # The bytes that may still hold fields. A field takes at least two, so counting stops when too few are left.
    room = len(data)
    while pending and room > 2 * limit:
        message, at, end = pending.pop()
        while at < end:
            if (count := count + 1) > limit:
                return True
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
    return False


def read_varint(data: bytes | memoryview, start: int) -> tuple[int, int]:
    """Returns the varint at `start` and the offset after it. Raises ValueError if the varint is cut off."""
    try:
        if (value := data[start]) < 0x80:
            return value, start + 1
        value &= 0x7F
        for place in range(1, 10):
            byte = data[start + place]
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value, start + place + 1
    except IndexError:
        pass
    raise ValueError("a length or number is cut off")


def varint(value: int) -> bytes:
    """Encodes a number that is at least 0. ClickHouse's RowBinary writes lengths in the same form (LEB128)."""
    groups = bytearray()
    while value > 0x7F:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value])
