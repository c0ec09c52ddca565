"""A query's request and result."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rolltap._wire.errors import converting, invalid
from rolltap._wire.values import from_value, set_value
from rolltap.v1.query_pb2 import QueryRequest, QueryResponse


@dataclass(frozen=True)
class QueryResult:
    """The whole result of a query. It iterates over its rows."""

    columns: list[str]
    types: list[str]
    """Each column's type, as ClickHouse spells it."""
    rows: list[tuple[Any, ...]]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self.rows)

    def column(self, name: str) -> list[Any]:
        """Returns one column's values."""
        if name not in self.columns:
            raise KeyError(f"no column {name!r}; the result has {', '.join(self.columns)}")
        index = self.columns.index(name)
        return [row[index] for row in self.rows]


def query_request(query: str, parameters: Mapping[str, Any] | None, binary: bool) -> QueryRequest:
    with converting("query"):
        request = QueryRequest(query=query, binary=binary)
    if not isinstance(parameters, Mapping | None):
        raise invalid("parameters", f"must be a dict, not {type(parameters).__name__}")
    for name, given in (parameters or {}).items():
        with converting(f"parameters[{name!r}]"):
            set_value(request.parameters[name], given)
    return request


def query_result(replies: Iterable[QueryResponse]) -> QueryResult:
    result = QueryResult([], [], [])
    for reply in replies:
        result.columns.extend(column.name for column in reply.columns)
        result.types.extend(column.type for column in reply.columns)
        result.rows.extend(tuple(map(from_value, row.values)) for row in reply.rows)
    return result
