"""Finds the parts of a JSON Schema. Any part with an unexpected shape is ignored."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def alternatives(schemas: Iterable[object], root: object) -> Iterator[Mapping[str, Any]]:
    """Yields these schemas, and all that they combine or refer to, once each."""
    pending, seen = list(schemas), set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += as_list(schema.get(keyword))
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            pending.append(find(root, *reference.split("/")[1:]))


def as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def find(value: object, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
