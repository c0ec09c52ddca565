"""Runs SQLite transactions on threads, for callers on the event loop. The session tables are in sqlite_sessions.py."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from rolltap._wire.errors import error
from rolltap.router.store.database import check_format
from rolltap.router.store.reserve import Reserve
from rolltap.serving.process.private_files import restrict
from rolltap.serving.process.startup import StartupError

T = TypeVar("T")

_BUSY_SECONDS = 10.0
_WAL_BYTES = 64 * 1024 * 1024
_MAX_PAGES = (1 << 31) - 1
_NO_SPACE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)  # a full quota is an I/O error
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@dataclass(frozen=True)
class Lane:
    """A connection, and the one thread that uses it."""

    thread: ThreadPoolExecutor
    connection: sqlite3.Connection

    async def __call__(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Runs `work` in one transaction."""
        return await self._run(partial(self._transact, "BEGIN", work))

    async def _run(self, transaction: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self.thread.submit(transaction))
        except (sqlite3.Error, OSError) as failure:
            if _code(failure) in _DAMAGED:
                raise error("CORRUPT_ROWS", f"the sessions' SQLite file is damaged: {failure}") from None
            advice = ": delete sessions, or free space in --data-dir" if _code(failure) == sqlite3.SQLITE_FULL else ""
            raise error("STORE_UNAVAILABLE", f"SQLite failed: {failure}{advice}", retry_after=1.0) from None

    def _transact(self, begin: str, work: Callable[[sqlite3.Connection], T]) -> T:
        with self.connection:
            self.connection.execute(begin)
            return work(self.connection)


@dataclass(frozen=True)
class WriteLane(Lane):
    path: Path
    reserve: Reserve

    async def __call__(self, work: Callable[[sqlite3.Connection], T], *, urgent: bool = False) -> T:
        """Runs `work` in one transaction, perhaps twice. An `urgent` one is small, and may use the reserve."""
        return await self._run(partial(self._write, work, urgent))

    def _write(self, work: Callable[[sqlite3.Connection], T], urgent: bool) -> T:
        # A new page takes its space twice: in the log, and then in the file. Until the file has it, the log cannot be
        # reused, and every later write would need more space.
        size = (self.path.stat().st_size + self.reserve.spare() // 2) // self._pragma("page_size")
        self._pragma(f"max_page_count = {_MAX_PAGES if urgent else min(max(size, 1), _MAX_PAGES)}")
        try:
            return self._transact("BEGIN IMMEDIATE", work)
        except sqlite3.Error as failure:
            if _code(failure) not in _NO_SPACE:
                raise
        with self.reserve.lent() if urgent else nullcontext():
            with suppress(sqlite3.OperationalError):
                self._pragma("wal_checkpoint(RESTART)")  # the next transaction then reuses the log's space
            # Some builds overwrite what is deleted, which would take as much log as the deleted session is large.
            overwrites = self._pragma("secure_delete")
            self._pragma("secure_delete = OFF")
            try:
                return self._transact("BEGIN IMMEDIATE", work)
            finally:
                self._pragma(f"secure_delete = {('OFF', 'ON', 'FAST')[overwrites]}")

    def _pragma(self, pragma: str) -> int:
        return int(self.connection.execute(f"PRAGMA {pragma}").fetchall()[0][0])


class Sqlite(NamedTuple):
    """Reads and writes have separate connections and threads, so that a read never waits for an fsync."""

    read: Lane
    write: WriteLane


@asynccontextmanager
async def open_sqlite(path: Path, schema: str, reserve: Reserve) -> AsyncIterator[Sqlite]:
    """Opens the file and runs `schema`, which must create only what is missing, because it runs at every start."""
    async with AsyncExitStack() as stack:

        async def connect(script: str) -> tuple[ThreadPoolExecutor, sqlite3.Connection]:
            thread = ThreadPoolExecutor(1, "sqlite")
            stack.callback(thread.shutdown, wait=False)
            connection = await asyncio.wrap_future(thread.submit(_connect, path, script))
            stack.push_async_callback(lambda: asyncio.wrap_future(thread.submit(connection.close)))
            return thread, connection

        try:
            write = WriteLane(*await connect(f"BEGIN IMMEDIATE; {schema}; COMMIT"), path, reserve)
            read = Lane(*await connect("PRAGMA query_only = ON"))
        except sqlite3.Error as failure:
            if _code(failure) in _DAMAGED:
                advice = "restore it from a backup, or move it away to start with no sessions"
            else:
                advice = "give --data-dir a writable folder on a local disk"
            raise StartupError(f"cannot open {path} ({failure}): {advice}") from None
        yield Sqlite(read, write)


def _connect(path: Path, script: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
    try:
        restrict(path)  # SQLite gives its other files the same mode
        check_format(connection.execute("PRAGMA user_version").fetchone()[0], str(path))
        _use_wal(connection)
        # fullfsync is for macOS, where a plain fsync stops at the drive's cache.
        for pragma in (
            "synchronous = FULL",
            "fullfsync = ON",
            "foreign_keys = ON",
            f"journal_size_limit = {_WAL_BYTES}",
        ):
            connection.execute(f"PRAGMA {pragma}")
        connection.executescript(script)
    except BaseException:
        connection.close()
        raise
    return connection


def _use_wal(connection: sqlite3.Connection) -> None:
    # Retry here: if two routers switch a new file to WAL at once, SQLite fails one of them without its busy timeout.
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as failure:
            if _code(failure) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _code(failure: Exception) -> int:
    return getattr(failure, "sqlite_errorcode", 0) & 0xFF
