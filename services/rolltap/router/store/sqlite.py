"""Runs SQLite transactions on threads, for callers on the event loop. The session tables are in sqlite_sessions.py."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from rolltap._wire.errors import error
from rolltap.router.store.database import check_format
from rolltap.serving.process.private_files import restrict
from rolltap.serving.process.startup import StartupError

T = TypeVar("T")

_BUSY_SECONDS = 10.0
_WAL_BYTES = 64 * 1024 * 1024
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Lane(NamedTuple):
    """A connection, and the one thread that uses it."""

    thread: ThreadPoolExecutor
    connection: sqlite3.Connection
    begin: str

    async def __call__(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Runs `work` in one transaction."""
        try:
            return await asyncio.wrap_future(self.thread.submit(self._transact, work))
        except sqlite3.Error as failure:
            if _code(failure) in _DAMAGED:
                raise error("CORRUPT_ROWS", f"the sessions' SQLite file is damaged: {failure}") from None
            raise error("STORE_UNAVAILABLE", f"SQLite failed: {failure}", retry_after=1.0) from None

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self.connection:
            self.connection.execute(self.begin)
            return work(self.connection)


class Sqlite(NamedTuple):
    """Reads and writes have separate connections and threads, so that a read never waits for an fsync."""

    read: Lane
    write: Lane


@asynccontextmanager
async def open_sqlite(path: Path, schema: str) -> AsyncIterator[Sqlite]:
    """Opens the file and runs `schema`, which must create only what is missing, because it runs at every start."""
    async with AsyncExitStack() as stack:

        async def lane(begin: str, script: str) -> Lane:
            thread = ThreadPoolExecutor(1, "sqlite")
            stack.callback(thread.shutdown, wait=False)
            connection = await asyncio.wrap_future(thread.submit(_connect, path, script))
            stack.push_async_callback(lambda: asyncio.wrap_future(thread.submit(connection.close)))
            return Lane(thread, connection, begin)

        try:
            write = await lane("BEGIN IMMEDIATE", f"BEGIN IMMEDIATE; {schema}; COMMIT")
            read = await lane("BEGIN", "PRAGMA query_only = ON")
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


def _code(failure: sqlite3.Error) -> int:
    return getattr(failure, "sqlite_errorcode", 0) & 0xFF
