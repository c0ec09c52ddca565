"""Runs SQLite transactions on threads, for callers on the event loop. The session tables are in sqlite_sessions.py."""

import asyncio
import sqlite3
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rolltap._wire.errors import error
from rolltap.router.store.database import check_format
from rolltap.router.store.reserve import Reserve
from rolltap.serving.process.private_files import restrict
from rolltap.serving.process.startup import StartupError

T = TypeVar("T")

_BUSY_SECONDS = 10.0
_WAL_BYTES = 64 * 1024 * 1024
_MAX_PAGES = (1 << 31) - 1
_PAGE_BYTES = 16384  # in a new file. Each page of a part takes several system calls.
_MOST_IN_A_COMMIT = 32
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


@dataclass
class _Write:
    work: Callable[[sqlite3.Connection], Any]
    taken: bool = False  # from the queue
    done: bool = False
    result: Any = None


@dataclass(frozen=True)
class WriteLane(Lane):
    path: Path
    reserve: Reserve
    _waiting: deque[_Write] = field(default_factory=deque, init=False)

    async def __call__(self, work: Callable[[sqlite3.Connection], T], *, urgent: bool = False) -> T:
        """Runs `work` in one transaction, perhaps again after a rollback.

        It shares its commit with the writes that wait behind it. An `urgent` one is small, and may use the reserve.
        """
        self._waiting.append(write := _Write(work))
        try:
            result: T = await self._run(partial(self._write_with_others, write, urgent))
        finally:
            write.done = True  # so that no later commit takes up a cancelled write
        return result

    def _write_with_others(self, own: _Write, urgent: bool) -> Any:
        """If a shared transaction fails, each of its writes runs alone when its turn comes, and gets its own error."""
        group: list[_Write] = []
        if not own.taken:
            while self._waiting and len(group) < _MOST_IN_A_COMMIT:
                (write := self._waiting.popleft()).taken = True
                if not write.done:
                    group.append(write)
        if len(group) > 1:
            with suppress(Exception):
                results = self._write(lambda db: [write.work(db) for write in group], urgent=False)
                for write, result in zip(group, results, strict=True):
                    write.result, write.done = result, True
        return own.result if own.done else self._write(own.work, urgent)

    @cached_property
    def _page_size(self) -> int:
        return self._pragma("page_size")

    def _write(self, work: Callable[[sqlite3.Connection], T], urgent: bool) -> T:
        # A new page takes its space twice: in the log, and then in the file. Until the file has it, the log cannot be
        # reused, and every later write would need more space.
        size = (self.path.stat().st_size + self.reserve.spare() // 2) // self._page_size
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
    on_loop: sqlite3.Connection

    def glance(self, query: str, values: tuple[object, ...]) -> Any:
        """Returns the row of a look-up by key, or None if there is none or it cannot be had at once.

        It runs on the event loop, since passing it to a thread would take many times as long. It waits for no lock.
        """
        try:
            return self.on_loop.execute(query, values).fetchone()
        except sqlite3.Error:
            return None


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
            on_loop = stack.enter_context(closing(sqlite3.connect(path, timeout=0, isolation_level=None)))
        except sqlite3.Error as failure:
            if _code(failure) in _DAMAGED:
                advice = "restore it from a backup, or move it away to start with no sessions"
            else:
                advice = "give --data-dir a writable folder on a local disk"
            raise StartupError(f"cannot open {path} ({failure}): {advice}") from None
        yield Sqlite(read, write, on_loop)


def _connect(path: Path, script: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
    try:
        restrict(path)  # SQLite gives its other files the same mode
        check_format(connection.execute("PRAGMA user_version").fetchone()[0], str(path))
        connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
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
