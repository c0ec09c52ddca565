"""Puts ids into SQL text, in lists that fit in a statement."""

import re
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T", bound=Sized)

# The most bytes in one list. A server accepts a statement of up to 256 KiB and 50,000 syntax nodes.
LIST_BYTES = 64 * 1024
# The spelling of each byte in a literal.
_ESCAPED = [chr(byte) if re.match(rb"[\w-]", bytes([byte])) else f"\\x{byte:02x}" for byte in range(256)]


def literal(text: str | bytes) -> str:
    """Quotes a string for SQL.

    Parameters cannot replace this, because ClickHouse keeps a mutation as text and forwards it to a cluster's nodes.
    """
    data = text.encode() if isinstance(text, str) else text
    return "'" + "".join(map(_ESCAPED.__getitem__, data)) + "'"


def nanoseconds(column: str) -> str:
    return f"toUnixTimestamp64Nano({column})"


def pages(items: Iterable[T], measure: Callable[[T], int] = len) -> Iterator[list[T]]:
    """Cuts pieces of SQL into lists that fit in a statement."""
    page: list[T] = []
    size = 0
    for item in items:
        if page and size + measure(item) > LIST_BYTES:
            yield page
            page, size = [], 0
        page.append(item)
        size += measure(item) + len(" OR ")
    if page:
        yield page


def id_lists(ids: Iterable[str]) -> Iterator[str]:
    return (", ".join(page) for page in pages(map(literal, ids)))
