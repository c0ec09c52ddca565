"""Decodes a query's result with clickhouse-connect, and maps its values to the `Value` messages of query.proto."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from typing import Any, BinaryIO, cast

from clickhouse_connect.datatypes import registry
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.ctypes import RespBuffCls
from clickhouse_connect.driver.query import QueryContext, QueryResult
from clickhouse_connect.driver.transform import NativeTransform

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.errors import RolltapError, invalid
from rolltap._wire.values import set_integer
from rolltap.v1.query_pb2 import QueryColumn, QueryRow, Value

# These formats lose nothing: bytes that are not UTF-8, nanoseconds, and a map's repeated keys. "Date" is a prefix, so
# it also covers Date32, DateTime and DateTime64.
_FORMATS = {"String": "bytes", "Date": "int", "Tuple": "tuple", "Map": "pairs"}
_READ_BYTES = 64 * 1024
# The driver keeps every type that it has parsed, and users can write any number of different types.
_MAX_CACHED_TYPES = 1000

_Fill = Callable[[Value, Any], None]  # stores a decoded value, which is not NULL, in a Value
_BINARY_COLUMNS = ("payload", "header")
# The field of Value that holds an array of each of these types as packed numbers.
_PACKED = {
    **dict.fromkeys(("Float32", "Float64"), "numbers"),
    **dict.fromkeys(("Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16"), "integers"),
}
_INTEGERS = {f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
# For each other simple type, its field of Value and how to convert a decoded value.
_SCALARS: Mapping[str, tuple[str, Callable[[Any], object]]] = {
    **dict.fromkeys(("Float32", "Float64", "BFloat16"), ("number", float)),
    **dict.fromkeys(("Int128", "UInt128", "Int256", "UInt256", "UUID"), ("text", str)),
    **dict.fromkeys(("Date", "Date32"), ("text", lambda days: str(date(1970, 1, 1) + timedelta(days)))),
    "Decimal": ("text", "{:f}".format),
    "Bool": ("boolean", bool),
}


class TooLargeError(Exception):
    """The result has more bytes than its limit."""


def describe(client: Client, query: str, parameters: dict[str, Any]) -> list[QueryColumn]:
    """Asks for the result's columns. The result itself has none if it is empty, and omits a DateTime's time zone."""
    rows = client.query(f"DESCRIBE (\n{query}\n)", parameters, query_formats={"String": "bytes"}).result_rows
    return [QueryColumn(name=row[0].decode(errors="replace"), type=row[1].decode(errors="replace")) for row in rows]


class ResultReader:
    """Reads one result. Raises INVALID_FIELD at once if a column has a type that Value cannot hold."""

    def __init__(self, columns: Sequence[QueryColumn], binary: bool, max_bytes: int) -> None:
        self._fills = [self._filler(_parse_type(each.type), binary or each.name in _BINARY_COLUMNS) for each in columns]
        # Each block repeats the columns' names and types, each after its length. They do not count toward the limit.
        self._header_bytes = 2 + sum(2 + len(each.name.encode()) + len(each.type.encode()) for each in columns)
        self._raw_room = self._string_room = max_bytes

    def rows(self, stream: BinaryIO) -> Iterator[QueryRow]:
        """Yields the rows of `stream`, which is in ClickHouse's Native format. Raises TooLargeError past the limit.

        This is the decoder behind `query_row_block_stream`. That method cannot limit the bytes that it receives, and
        ClickHouse's own limit counts a constant column only once in a block.
        """
        source = _Buffer(_Chunks(self._limited(stream)))  # type: ignore[no-untyped-call]
        result = cast("QueryResult", NativeTransform.parse_response(source, QueryContext(query_formats=_FORMATS)))
        with result.row_block_stream as blocks:
            for block in blocks:
                self._raw_room += self._header_bytes
                yield from map(self._row, block)

    def _limited(self, stream: BinaryIO) -> Iterator[bytes]:
        while self._raw_room >= 0 and (chunk := stream.read(_READ_BYTES)):
            self._raw_room -= len(chunk)
            yield chunk
        if self._raw_room < 0:
            raise TooLargeError

    def _row(self, decoded: Sequence[Any]) -> QueryRow:
        row = QueryRow()
        try:
            _append(row.values, self._fills, decoded)
        except (OverflowError, ValueError):
            raise invalid("query", "its result has a date outside the years 1 to 9999: use toString") from None
        if row.ByteSize() > MAX_REPLY_BYTES:
            raise _too_wide()
        return row

    def _filler(self, column_type: Any, binary: bool) -> _Fill:
        """`column_type` is the driver's. Its `base_type` leaves out Nullable and LowCardinality."""
        kind = column_type.base_type
        if kind == "SimpleAggregateFunction":
            return self._filler(column_type.element_type, binary)
        if kind == "Array":
            if field := _PACKED.get(column_type.element_type.name):
                return _packed_filler(field)
            return _list_filler(self._filler(column_type.element_type, binary))
        if kind == "Map":
            pair = [self._filler(each, binary) for each in (column_type.key_type, column_type.value_type)]
            return _list_filler(_tuple_filler(pair))
        if kind == "Tuple":
            return _tuple_filler([self._filler(each, binary) for each in column_type.element_types])
        if kind in ("String", "FixedString"):
            return lambda value, data: self._fill_string(value, data, binary or kind == "FixedString")
        if kind in _INTEGERS:
            return set_integer
        if kind in ("DateTime", "DateTime64"):
            tick = 10 ** (9 - (column_type.scale if kind == "DateTime64" else 0))
            return lambda value, ticks: value.time.FromNanoseconds(ticks * tick)
        if kind == "Nothing":
            return lambda value, _: None
        if kind not in _SCALARS:
            raise _unsupported(kind)
        field, convert = _SCALARS[kind]
        return lambda value, decoded: setattr(value, field, convert(decoded))

    def _fill_string(self, value: Value, data: bytes, binary: bool) -> None:
        # A LowCardinality string arrives once however often it occurs, so the raw bytes do not bound its copies.
        self._string_room -= len(data)
        if self._string_room < 0:
            raise TooLargeError
        try:
            if not binary:
                value.text = data.decode()
                return
        except UnicodeDecodeError:
            pass
        value.data = data


class _Chunks:
    """A source of bytes, in the form that the driver's buffer takes."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.gen = chunks

    def close(self) -> None:
        """The caller of `ResultReader.rows` closes the stream."""


class _Buffer(RespBuffCls):
    def read_leb128_str(self) -> str:
        """Reads a column's name or type. A name can quote a parameter, so it need not be UTF-8."""
        return bytes(self.read_bytes(self.read_leb128())).decode(errors="replace")


def _parse_type(name: str) -> Any:
    if len(registry.type_cache) > _MAX_CACHED_TYPES:
        registry.type_cache.clear()
    try:
        return registry.get_from_name(name)
    except Exception:  # the driver has no one class for a type, or a time zone, that it does not know
        raise _unsupported(name.partition("(")[0]) from None


def _append(values: Any, fills: Sequence[_Fill], decoded: Sequence[Any]) -> None:
    for fill, item in zip(fills, decoded, strict=True):
        value = values.add()
        if item is not None:
            fill(value, item)


def _tuple_filler(fills: Sequence[_Fill]) -> _Fill:
    def fill(value: Value, items: Sequence[Any]) -> None:
        value.list.SetInParent()
        _append(value.list.values, fills, items)

    return fill


def _list_filler(element: _Fill) -> _Fill:
    def fill(value: Value, items: Sequence[Any]) -> None:
        _check_length(items)
        value.list.SetInParent()
        _append(value.list.values, [element] * len(items), items)

    return fill


def _packed_filler(field: str) -> _Fill:
    def fill(value: Value, items: Sequence[Any]) -> None:
        _check_length(items)
        packed = getattr(value, field)
        packed.SetInParent()
        packed.values.extend(items)

    return fill


def _check_length(items: Sequence[Any]) -> None:
    """Refuses an array that cannot fit in a reply, before its elements are converted."""
    if len(items) > MAX_REPLY_BYTES:
        raise _too_wide()


def _too_wide() -> RolltapError:
    return invalid("query", f"a row of its result is over {MAX_REPLY_BYTES} bytes: spread it out with arrayJoin")


def _unsupported(kind: str) -> RolltapError:
    return invalid("query", f"its result has the type {kind}, which cannot be returned: convert it with toString")
