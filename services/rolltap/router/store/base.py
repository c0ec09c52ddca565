"""The interface of a session store. A store holds bytes, and does not interpret them."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol


class Log(NamedTuple):
    header: bytes
    entries: list[bytes]


class Value(Protocol):
    async def get(self) -> bytes:
        """Returns the value, which is empty until it is first set."""

    async def swap(self, old: bytes, new: bytes) -> bool:
        """Durably sets the value to `new` if it is still `old`. Returns whether it did."""


class Store(Protocol):
    """A session is a header that never changes, a log that only grows, and named parts that entries refer to.

    Any number of routers may share one store. A write is durable when it returns. A store that cannot answer raises
    STORE_UNAVAILABLE. Ids and part names are the router's own: letters, digits and "-".

    Reading or appending counts as use. A session that has had no use for its time to live is gone. A session that is
    held, because it has data that nobody has fetched, has a time to live of its own, which is endless by default.

    A store that is full refuses new sessions and entries, and still reads and deletes.
    """

    expired_sessions: int  # how many expired sessions this router has removed

    def value(self, name: str) -> Value:
        """A small value that the store's routers share."""

    async def create(self, session_id: str, header: bytes, *, hold: bool = False) -> bytes:
        """Creates the session unless it exists, and returns its stored header. `hold` marks a new session as held."""

    async def read(self, session_id: str, start: int) -> Log | None:
        """The entries from `start` on, or None if there is no such session."""

    async def append(
        self,
        session_id: str,
        header: bytes,
        index: int,
        entry: bytes,
        parts: Mapping[str, bytes],
        *,
        hold: bool = False,
        urgent: bool = False,
    ) -> bool:
        """Stores an entry and its parts, all or nothing, if the session has this header and `index` entries.

        The header tells the session from a deleted one that had its id.

        After False, the caller may try again with the same parts. A small entry that must not be lost is `urgent`,
        and is taken even by a store that is full.
        """

    async def release(self, session_id: str, length: int) -> None:
        """Ends the session's hold, unless its log has grown past `length` entries."""

    async def expiry(self, session_id: str) -> float | None:
        """The Unix time at which the session expired, if it is among the last `REMEMBERED_EXPIRIES` that did."""

    async def part(self, session_id: str, name: str) -> bytes:
        """Raises NOT_FOUND if the session is gone, and CORRUPT_ROWS, naming it, if the part is lost or damaged."""

    async def headers(self, after: str, limit: int) -> list[tuple[str, bytes]]:
        """The ids and headers of the first sessions with ids above `after`. Fewer than `limit` means no more."""

    async def delete(self, session_id: str, key: str) -> bool:
        """Deletes a session.

        Returns True if it existed, or if a call with the same non-empty `key` deleted it within the last hour.
        """
