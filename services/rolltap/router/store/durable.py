"""A Store made of a database and a folder of large parts."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from rolltap._wire.errors import error
from rolltap.router.store.base import Log, Value
from rolltap.router.store.database import Database
from rolltap.router.store.part_files import COMMIT_SECONDS, INLINE_BYTES, DamagedError, PartFiles, file_name, part_name

log = logging.getLogger(__name__)

_EXPIRY_BATCH = 200


class DurableStore:
    def __init__(self, database: Database, parts: PartFiles, values: Callable[[str], Value]) -> None:
        self.expired_sessions = 0
        self._database = database
        self._parts = parts
        self._values = values

    def value(self, name: str) -> Value:
        return self._values(name)

    async def create(self, session_id: str, header: bytes, *, hold: bool = False) -> bytes:
        return await self._database.create(session_id, header, hold=hold)

    async def read(self, session_id: str, start: int) -> Log | None:
        return await self._database.read(session_id, start)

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
        began = time.time()
        if sum(map(len, parts.values())) <= INLINE_BYTES:  # they need no file, and take less time than a thread would
            records = self._parts.pack(session_id, parts)
        else:
            with _disk():
                records = await asyncio.to_thread(self._parts.pack, session_id, parts)
        if time.time() - began > COMMIT_SECONDS:
            raise error("STORE_UNAVAILABLE", f"writing to --data-dir took over {COMMIT_SECONDS} s", retry_after=1.0)
        return await self._database.append(session_id, header, index, entry, records, hold=hold, urgent=urgent)

    async def release(self, session_id: str, length: int) -> None:
        await self._database.release(session_id, length)

    async def expiry(self, session_id: str) -> float | None:
        return await self._database.expiry(session_id)

    async def part(self, session_id: str, name: str) -> bytes:
        record = await self._database.record(session_id, name, use=True)
        if record is not None:
            try:
                with _disk():
                    return await asyncio.to_thread(self._parts.unpack, session_id, record)
            except DamagedError as damage:
                # The part is lost only if its record still exists: a concurrent delete also removes the file.
                if await self._database.record(session_id, name, use=False) is not None:
                    raise error("CORRUPT_ROWS", f"part {name} of session {session_id} is lost: {damage}") from None
        raise error("NOT_FOUND", f"there is no session {session_id}: it was deleted, expired or never existed")

    async def headers(self, after: str, limit: int) -> list[tuple[str, bytes]]:
        return await self._database.headers(after, limit)

    async def delete(self, session_id: str, key: str) -> bool:
        # The files are listed before the delete, here and in `expire`, so that a new session with the same id keeps its
        # own files.
        with _disk():
            files = await asyncio.to_thread(self._parts.files, session_id)
        existed = await self._database.delete(session_id, key)
        if existed:
            with suppress(OSError):  # the session is deleted anyway, and `sweep` removes leftover files
                await asyncio.to_thread(self._parts.remove, session_id, files)
        return existed

    async def expire(self) -> None:
        """Frees the space of expired sessions."""
        while session_ids := await self._database.expired(_EXPIRY_BATCH):
            files = await asyncio.to_thread(lambda: {each: self._parts.files(each) for each in session_ids})
            for session_id, held in (await self._database.purge(session_ids)).items():
                self.expired_sessions += 1
                level, how = (logging.WARNING, " with samples that nobody fetched") if held else (logging.INFO, "")
                log.log(level, "session %s expired%s", session_id, how, extra={"session_id": session_id})
                if files[session_id]:
                    await asyncio.to_thread(self._parts.remove, session_id, files[session_id])

    async def sweep(self) -> None:
        """Removes the files that a crash or a failed append left behind."""
        session_ids = self._parts.session_ids()
        while session_id := await asyncio.to_thread(next, session_ids, ""):
            orphans = []
            for file in await asyncio.to_thread(self._parts.settled_files, session_id):
                record = await self._database.record(session_id, part_name(file), use=False)
                if file_name(record or b"") != file:
                    orphans.append(file)
            await asyncio.to_thread(self._parts.remove, session_id, orphans)


@contextmanager
def _disk() -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise error(
            "STORE_UNAVAILABLE", f"the router's --data-dir failed: {failure.strerror}", retry_after=1.0
        ) from None
