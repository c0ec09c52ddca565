"""Converts between Python values and the `Value` messages of SQL parameters and results."""

from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from rolltap.v1.query_pb2 import Value


def set_integer(value: Value, integer: int) -> None:
    if integer < 2**63:
        value.integer = integer
    else:
        value.large_integer = integer


def set_value(value: Value, given: Any) -> None:
    """Stores `given` in `value`. Raises TypeError or ValueError if SQL has no such value."""
    if isinstance(given, np.ndarray | np.generic):
        given = given.tolist()
    if isinstance(given, bool):
        value.boolean = given
    elif isinstance(given, int):
        set_integer(value, given)
    elif isinstance(given, float):
        value.number = given
    elif isinstance(given, str):
        value.text = given
    elif isinstance(given, bytes):
        value.data = given
    elif isinstance(given, datetime):
        if given.utcoffset() is None:
            raise ValueError("a datetime needs a time zone")
        value.time.FromDatetime(given)
    elif isinstance(given, date):
        value.text = given.isoformat()
    elif isinstance(given, list | tuple | range):
        value.list.SetInParent()
        for each in given:
            set_value(value.list.values.add(), each)
    elif given is not None:
        raise TypeError(f"SQL takes no {type(given).__name__}")


def from_value(value: Value) -> Any:
    match value.WhichOneof("kind"):
        case None:
            return None
        case "list":
            return [from_value(each) for each in value.list.values]
        case "time":
            return value.time.ToDatetime(UTC)
        case "numbers" | "integers" as kind:
            return list(getattr(value, kind).values)
        case kind:
            return getattr(value, kind)
