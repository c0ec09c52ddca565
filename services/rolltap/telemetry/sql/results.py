"""Turns a query's result, in ClickHouse's RowBinaryWithNamesAndTypes, into the contract's rows."""

import re
import struct
import uuid
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from decimal import Decimal

import numpy as np

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.errors import RolltapError, invalid
from rolltap._wire.values import set_integer
from rolltap.v1.query_pb2 import QueryColumn, QueryRow, Value

FORMAT = "RowBinaryWithNamesAndTypes"

_Fill = Callable[[Value], None]  # reads the next value into its argument
_BINARY_COLUMNS = ("payload", "header")
_FLOATS = {"Float32": "<f", "Float64": "<d"}
_PACKED = {**_FLOATS, "Int8": "<b", "Int16": "<h", "Int32": "<i", "Int64": "<q", "UInt8": "<B", "UInt16": "<H"}
_QUOTED = r"'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`"
_FIELD_NAME = re.compile(rf"^(?:\w+|{_QUOTED}) ")


class Result:
    def __init__(self, data: bytes, binary: bool) -> None:
        self._data, self._at = data, 0
        names = [self._string().decode(errors="replace") for _ in range(self._length())]
        self.columns = [QueryColumn(name=name, type=self._string().decode(errors="replace")) for name in names]
        self._fills = [self._reader(each.type, binary or each.name in _BINARY_COLUMNS) for each in self.columns]

    def rows(self) -> Iterator[QueryRow]:
        while self._at < len(self._data):
            start, row = self._at, QueryRow()
            try:
                for fill in self._fills:
                    fill(row.values.add())
            except (OverflowError, ValueError):
                raise invalid("query", "its result has a date outside the years 1 to 9999: use toString") from None
            if self._at == start:
                raise invalid("query", "its result has only empty tuples")
            if row.ByteSize() > MAX_REPLY_BYTES:
                raise _too_wide()
            yield row

    def _reader(self, spelled: str, binary: bool) -> _Fill:
        kind, _, rest = spelled.partition("(")
        arguments = _arguments(rest[:-1])
        if kind in ("LowCardinality", "SimpleAggregateFunction"):
            return self._reader(arguments[-1], binary)
        if kind == "Nullable":
            inner = self._reader(arguments[0], binary)
            return lambda value: None if self._take(1)[0] else inner(value)
        if kind == "Array":
            return self._array(arguments[0], binary)
        if kind == "Map":
            return self._array(f"Tuple({rest}", binary)
        if kind == "Tuple":
            fields = [self._reader(_FIELD_NAME.sub("", each), binary) for each in arguments]
            return lambda value: _fill_list(value, fields)
        if kind == "String":
            return lambda value: _fill_string(value, self._string(), binary)
        if integer := re.fullmatch(r"(U?)Int(\d+)", kind):
            size, signed = int(integer[2]) // 8, not integer[1]
            if size <= 8:
                return lambda value: set_integer(value, self._integer(size, signed))
            return lambda value: setattr(value, "text", str(self._integer(size, signed)))
        if kind == "DateTime":
            return lambda value: value.time.FromSeconds(self._integer(4, False))
        if kind == "DateTime64":
            tick = 10 ** (9 - int(arguments[0]))
            return lambda value: value.time.FromNanoseconds(self._integer(8) * tick)
        if kind == "Nothing":
            return lambda value: None
        field, read = self._scalar(kind, arguments)
        return lambda value: setattr(value, field, read())

    def _scalar(self, kind: str, arguments: list[str]) -> tuple[str, Callable[[], object]]:
        """The field of Value that holds it, and its reader."""
        if kind in _FLOATS:
            layout = struct.Struct(_FLOATS[kind])
            return "number", lambda: layout.unpack(self._take(layout.size))[0]
        if kind == "BFloat16":
            return "number", lambda: struct.unpack("<f", b"\0\0" + self._take(2))[0]
        if kind == "Bool":
            return "boolean", lambda: bool(self._take(1)[0])
        if kind == "FixedString":
            return "data", lambda: self._take(int(arguments[0]))
        if kind in ("Date", "Date32"):
            days = (2, False) if kind == "Date" else (4, True)
            return "text", lambda: str(date(1970, 1, 1) + timedelta(self._integer(*days)))
        if kind == "UUID":
            return "text", lambda: str(uuid.UUID(bytes=self._take(8)[::-1] + self._take(8)[::-1]))
        if kind == "Decimal":
            size = next(size for digits, size in ((9, 4), (18, 8), (38, 16), (76, 32)) if int(arguments[0]) <= digits)
            return "text", lambda: f"{Decimal(f'{self._integer(size)}e-{arguments[1]}'):f}"
        raise invalid("query", f"its result has the type {kind}, which cannot be returned: convert it with toString")

    def _array(self, element: str, binary: bool) -> _Fill:
        if element not in _PACKED:
            inner = self._reader(element, binary)
            return lambda value: _fill_list(value, [inner] * self._count())
        dtype = np.dtype(_PACKED[element])

        def fill(value: Value) -> None:
            packed = value.numbers if dtype.kind == "f" else value.integers
            packed.SetInParent()
            packed.values.extend(np.frombuffer(self._take(self._count() * dtype.itemsize), dtype).tolist())

        return fill

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._data):
            raise OSError("the result breaks off")
        return self._data[self._at - size : self._at]

    def _integer(self, size: int, signed: bool = True) -> int:
        return int.from_bytes(self._take(size), "little", signed=signed)

    def _length(self) -> int:
        length = shift = 0
        while (group := self._take(1)[0]) > 0x7F:
            length, shift = length | (group & 0x7F) << shift, shift + 7
        return length | group << shift

    def _count(self) -> int:
        if (count := self._length()) > MAX_REPLY_BYTES:
            raise _too_wide()
        return count

    def _string(self) -> bytes:
        return self._take(self._length())


def _fill_list(value: Value, fills: list[_Fill]) -> None:
    value.list.SetInParent()
    for fill in fills:
        fill(value.list.values.add())


def _fill_string(value: Value, data: bytes, binary: bool) -> None:
    try:
        if not binary:
            value.text = data.decode()
            return
    except UnicodeDecodeError:
        pass
    value.data = data


def _arguments(text: str) -> list[str]:
    """Cuts at the commas that are outside quotes and parentheses."""
    arguments, depth = [""], 0
    for token in re.findall(rf"{_QUOTED}|.", text, re.DOTALL):
        depth += (token == "(") - (token == ")")
        if token == "," and not depth:
            arguments.append("")
        else:
            arguments[-1] += token
    return [each.strip() for each in arguments if each]


def _too_wide() -> RolltapError:
    return invalid("query", f"a row of its result is over {MAX_REPLY_BYTES} bytes: spread it out with arrayJoin")
