"""ClickHouse's RowBinary format. With it, arrays and payloads are copied whole and never element by element."""

import struct
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from rolltap._wire.codec.fields import read_varint, varint
from rolltap._wire.tensors import Array

# Encoded rows, as buffers that have not been joined yet.
Pieces: TypeAlias = Sequence[bytes | memoryview]


def string(value: str | bytes) -> bytes:
    data = value.encode() if isinstance(value, str) else value
    return varint(len(data)) + data


def array(encoded: Sequence[bytes]) -> bytes:
    return varint(len(encoded)) + b"".join(encoded)


def text_map(values: Mapping[str, str]) -> bytes:
    return array([string(name) + string(values[name]) for name in sorted(values)])


def float_map(values: Mapping[str, float]) -> bytes:
    return array([string(name) + struct.pack("<d", value) for name, value in values.items()])


def nullable(code: str, value: float | None) -> bytes:
    """A Nullable of the type that `struct` calls `code`."""
    return b"\1" if value is None else struct.pack(f"<x{code}", value)


def numbers(code: str, values: Sequence[int]) -> bytes:
    """An Array of the type that `struct` calls `code`."""
    return varint(len(values)) + struct.pack(f"<{len(values)}{code}", *values)


def vector(values: Array) -> bytes:
    return varint(len(values)) + values.tobytes()


def split(data: bytes, item_sizes: Sequence[int]) -> list[bytes]:
    """Splits one row into the bytes of each column. Each column is a String (item size 1) or an Array of numbers."""
    columns, at = [], 0
    for item_size in item_sizes:
        try:
            count, at = read_varint(data, at)
        except ValueError:
            raise OSError("the row breaks off") from None
        columns.append(data[at : at + count * item_size])
        at += count * item_size
    if at > len(data):
        raise OSError("the row breaks off")
    return columns
