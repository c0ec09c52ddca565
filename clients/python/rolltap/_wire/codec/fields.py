"""Protobuf's wire format, as far as it takes to pass large fields around without copying them."""

from collections.abc import Container
from functools import lru_cache

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


@lru_cache(maxsize=4096)
def field_opening(number: int, size: int) -> bytes:
    """What precedes `size` bytes in a message, string or bytes field."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(size)


def lift_fields(message: memoryview, numbers: Container[int]) -> tuple[list[tuple[int, memoryview]], bytes]:
    """Takes the message or bytes fields with these numbers out of an encoded message. Raises ValueError.

    Returns each with its number, as a view, and the rest of the message, for protobuf to parse.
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


def read_varint(data: bytes | memoryview, start: int) -> tuple[int, int]:
    """Returns the value at `start` and the offset after it."""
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


def _varint(value: int) -> bytes:
    groups = bytearray()
    while value > 0x7F:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value])
