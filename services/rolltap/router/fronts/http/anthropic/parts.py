"""Checks the objects inside a request, so that an error names the whole path of the field at fault."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

from rolltap._wire.errors import invalid, unsupported
from rolltap.router.fronts.http.bodies import Json, Strict, parse

Part = TypeVar("Part", bound=Strict)


class CacheControl(Strict):
    """A hint with no effect: a worker caches every prefix that it has room for."""

    type: Literal["ephemeral"]
    ttl: str | None = None
    scope: str | None = None


class Block(Strict):
    type: str
    cache_control: CacheControl | None = None


def read_part(model: type[Part], value: Any, path: str) -> Part:
    """A null counts as a key that is left out. The SDK writes one for each field of a reply that has no value."""
    return parse(model, {key: item for key, item in _object(value, path).items() if item is not None}, path)


def read_block(value: Any, path: str, models: Mapping[str, type[Part]]) -> Part:
    """Reads an object with the model for its `type`."""
    kind = _object(value, path).get("type")
    if not isinstance(kind, str) or kind not in models:
        raise unsupported(f"{path}.type", f"{kind!r} is not served here; give {' or '.join(models)}")
    return read_part(models[kind], value, path)


def read_blocks(content: str | list[Any], path: str, models: Mapping[str, type[Part]]) -> Iterator[tuple[Part, str]]:
    """Yields each block with its path. A string stands for one text block."""
    for index, value in enumerate([{"type": "text", "text": content}] if isinstance(content, str) else content):
        yield read_block(value, f"{path}[{index}]", models), f"{path}[{index}]"


def _object(value: Any, path: str) -> Json:
    if not isinstance(value, dict):
        raise invalid(path, "must be an object")
    return value
