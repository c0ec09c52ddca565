"""The interface that the SQLite and Valkey databases implement. `DurableStore` adds part files to make a `Store`."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from rolltap.router.store.base import Log
from rolltap.serving.process.startup import StartupError

FORMAT = 2
DELETE_MEMORY_SECONDS = 3600
REMEMBERED_EXPIRIES = 100_000


class Lifetime(NamedTuple):
    """The seconds without use until a session expires.

    A use extends a session's deadline only if less than the time to live remains. It then extends the deadline a little
    beyond the time to live, so that most reads need no write.
    """

    ttl: float
    held_ttl: float = math.inf

    def least(self, held: bool) -> float:
        return self.held_ttl if held else self.ttl

    def extension(self, held: bool) -> float:
        return self.least(held) + min(self.least(held) / 100, 60.0)


class Database(Protocol):
    """A method without a docstring behaves as in `Store`. Each part is kept as a record; see part_files.py."""

    async def identify(self, proposal: str) -> str:
        """Returns the store's id, which becomes `proposal` if the store is new. Called once, before other methods.

        It also migrates an older format. Format 1 did not note fetches, so all of its sessions become held.
        """

    async def create(self, session_id: str, header: bytes, *, hold: bool) -> bytes: ...

    async def read(self, session_id: str, start: int) -> Log | None: ...

    async def append(
        self,
        session_id: str,
        header: bytes,
        index: int,
        entry: bytes,
        records: Mapping[str, bytes],
        *,
        hold: bool,
        urgent: bool,
    ) -> bool: ...

    async def release(self, session_id: str, length: int) -> None: ...

    async def expiry(self, session_id: str) -> float | None: ...

    async def headers(self, after: str, limit: int) -> list[tuple[str, bytes]]: ...

    async def delete(self, session_id: str, key: str) -> bool: ...

    async def record(self, session_id: str, name: str, *, use: bool) -> bytes | None:
        """Returns a part's record: empty if the part is missing, or None if the session is.

        With `use`, the read counts as use of the session.
        """

    async def expired(self, limit: int) -> list[str]:
        """The ids of some sessions that are past their deadline and still take up space."""

    async def purge(self, session_ids: Sequence[str]) -> dict[str, bool]:
        """Removes the given sessions that are still expired, and remembers when they expired.

        Returns, by the id of each removed session, whether it was held.
        """


def check_format(version: int, where: str) -> None:
    if version > FORMAT:
        raise StartupError(
            f"{where} holds sessions in format {version}, and this rolltap reads format {FORMAT}: upgrade rolltap"
        )
