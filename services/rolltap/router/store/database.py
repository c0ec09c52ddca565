"""What SQLite and Valkey each provide. `durable.py` adds files and sweeping, and so makes a Store of either."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from rolltap.router.store.base import Log
from rolltap.serving.startup import StartupError

FORMAT = 1
DELETE_MEMORY_SECONDS = 3600


class Lifetime(NamedTuple):
    """Use moves a deadline only if it is under `ttl` away, and then to `ttl + slack`, so most reads write nothing."""

    ttl: float

    @property
    def slack(self) -> float:
        return min(self.ttl / 100, 60.0)


class Database(Protocol):
    """The methods without a docstring are Store's. A part is held as a record; see `parts.py`."""

    async def identify(self, proposal: str) -> str:
        """The store's id, which becomes `proposal` if the store is new. Called once, first."""

    async def create(self, session_id: str, header: bytes) -> bytes: ...

    async def read(self, session_id: str, start: int) -> Log | None: ...

    async def append(self, session_id: str, index: int, entry: bytes, records: Mapping[str, bytes]) -> bool: ...

    async def headers(self, after: str, limit: int) -> list[tuple[str, bytes]]: ...

    async def delete(self, session_id: str, key: str) -> bool: ...

    async def record(self, session_id: str, name: str, *, use: bool) -> bytes | None:
        """None if there is no such session, and empty if it has no such part."""

    async def expired(self, limit: int) -> list[str]:
        """The ids of some sessions that are past their deadline and still take up space."""

    async def purge(self, session_ids: Sequence[str]) -> list[str]:
        """Removes those that are still expired, and returns their ids."""


def check_format(version: int, where: str) -> None:
    if version > FORMAT:
        raise StartupError(
            f"{where} holds sessions in format {version}, and this rolltap reads format {FORMAT}: upgrade rolltap"
        )
