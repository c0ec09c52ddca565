"""ClickHouse's RowBinary format. With it, arrays and payloads are copied whole and never element by element."""

import struct
from collections.abc import Sequence
from typing import TypeAlias

from rolltap._wire.tensors import Array

# Rows, in buffers that are yet to be joined.
Pieces: TypeAlias = Sequence[bytes | memoryview]


def length(value: int) -> bytes:
    """What precedes a String or an Array: its length, in LEB128."""
    groups = bytearray()
    while value > 0x7F:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value])


def string(value: str | bytes) -> bytes:
    data = value.encode() if isinstance(value, str) else value
    return length(len(data)) + data


def array(encoded: Sequence[bytes]) -> bytes:
    return length(len(encoded)) + b"".join(encoded)


def numbers(code: str, values: Sequence[int]) -> bytes:
    """An Array of the type that `struct` calls `code`."""
    return length(len(values)) + struct.pack(f"<{len(values)}{code}", *values)


def vector(values: Array) -> bytes:
    return length(len(values)) + values.tobytes()


def split(data: bytes, item_sizes: Sequence[int]) -> list[bytes]:
    """The contents of one row of Strings (item size 1) and Arrays of numbers."""
    columns, at = [], 0
    for item_size in item_sizes:
        count = shift = 0
        while True:
            if at >= len(data):
                raise OSError("the row breaks off")
            count |= (data[at] & 0x7F) << shift
            at, shift = at + 1, shift + 7
            if data[at - 1] < 0x80:
                break
        columns.append(data[at : at + count * item_size])
        at += count * item_size
    if at > len(data):
        raise OSError("the row breaks off")
    return columns
