"""What the router asks of a store. It holds bytes, and knows nothing of what they mean."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol


class Log(NamedTuple):
    header: bytes
    entries: list[bytes]


class Value(Protocol):
    async def get(self) -> bytes:
        """Empty at first."""

    async def swap(self, old: bytes, new: bytes) -> bool:
        """Sets it, durably, if it is still `old`."""


class Store(Protocol):
    """A session is a header that never changes, a log that only grows, and named parts that entries refer to.

    Any number of routers may share one store. A write is durable when it returns. A store that cannot answer raises
    STORE_UNAVAILABLE. Ids and part names are the router's own: letters, digits and "-".

    Reading or appending counts as use. A session that has had no use for its time to live is gone.
    """

    fleet: Value

    async def create(self, session_id: str, header: bytes) -> bytes:
        """Makes the session unless it exists. Returns the header that it now has."""

    async def read(self, session_id: str, start: int) -> Log | None:
        """The entries from `start` on, or None if there is no such session."""

    async def append(self, session_id: str, index: int, entry: bytes, parts: Mapping[str, bytes]) -> bool:
        """Stores an entry and its parts, all or nothing, if the session exists and has exactly `index` entries.

        After False, the caller may try again with the same parts.
        """

    async def part(self, session_id: str, name: str) -> bytes:
        """Raises NOT_FOUND if the session is gone, and CORRUPT_ROWS, naming it, if the part is lost or damaged."""

    async def headers(self, after: str, limit: int) -> list[tuple[str, bytes]]:
        """The ids and headers of the first sessions with ids above `after`. Fewer than `limit` means no more."""

    async def delete(self, session_id: str, key: str) -> bool:
        """Whether it existed, or else was deleted within the last hour by a call with this non-empty `key`."""
