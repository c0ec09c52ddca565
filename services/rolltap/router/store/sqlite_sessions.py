"""Sessions as SQLite rows."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from sqlite3 import Connection
from typing import TypeVar

from rolltap._wire.errors import UnavailableError
from rolltap.router.store.base import Log
from rolltap.router.store.database import DELETE_MEMORY_SECONDS, FORMAT, REMEMBERED_EXPIRIES, Lifetime
from rolltap.router.store.sqlite import Sqlite

T = TypeVar("T")

SCHEMA = """
CREATE TABLE IF NOT EXISTS store (id TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS sessions (
    id TEXT PRIMARY KEY, deadline REAL NOT NULL, length INTEGER NOT NULL, header BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS sessions_by_deadline ON sessions (deadline);
CREATE TABLE IF NOT EXISTS entries (
    session TEXT REFERENCES sessions ON DELETE CASCADE, position INTEGER, entry BLOB NOT NULL,
    PRIMARY KEY (session, position)
);
CREATE TABLE IF NOT EXISTS parts (
    session TEXT REFERENCES sessions ON DELETE CASCADE, name TEXT, record BLOB NOT NULL,
    PRIMARY KEY (session, name)
);
CREATE TABLE IF NOT EXISTS deletions (session TEXT, key TEXT, deadline REAL NOT NULL, PRIMARY KEY (session, key));
CREATE INDEX IF NOT EXISTS deletions_by_deadline ON deletions (deadline);
CREATE TABLE IF NOT EXISTS expiries (session TEXT NOT NULL UNIQUE, time REAL NOT NULL)
"""


class SqliteSessions:
    def __init__(self, sqlite: Sqlite, lifetime: Lifetime) -> None:
        self._sqlite = sqlite
        self._lifetime = lifetime

    async def identify(self, proposal: str) -> str:
        def work(db: Connection) -> str:
            if db.execute("PRAGMA user_version").fetchone()[0] < FORMAT:  # a new file has format 1's tables too
                db.execute("ALTER TABLE sessions ADD COLUMN held INTEGER NOT NULL DEFAULT 1")
                db.execute("UPDATE sessions SET deadline = ?", (self._deadline(held=True),))
                db.execute(f"PRAGMA user_version = {FORMAT}")
            db.execute("INSERT INTO store SELECT ? WHERE NOT EXISTS (SELECT * FROM store)", (proposal,))
            return str(db.execute("SELECT id FROM store").fetchone()[0])

        return await self._sqlite.write(work, urgent=True)

    async def create(self, session_id: str, header: bytes, *, hold: bool) -> bytes:
        def work(db: Connection) -> bytes:
            if self._renew(db, session_id):
                return _header(db, session_id)
            db.execute("DELETE FROM sessions WHERE id = ?", (session_id,))
            db.execute("DELETE FROM expiries WHERE session = ?", (session_id,))
            db.execute("INSERT INTO sessions VALUES (?, ?, 0, ?, ?)", (session_id, self._deadline(hold), header, hold))
            return header

        return await self._sqlite.write(work)

    async def read(self, session_id: str, start: int) -> Log | None:
        # Most reads only confirm that the caller has the last entry, which the file's cache then has too.
        last = """SELECT header, entry, deadline, held FROM sessions JOIN entries ON session = id
            WHERE id = ?1 AND length = ?2 + 1 AND position = ?2"""
        row = self._sqlite.glance(last, (session_id, start))
        if row and row[2] - time.time() >= self._lifetime.least(row[3]):
            return Log(row[0], [row[1]])

        def work(db: Connection) -> Log:
            query = "SELECT entry FROM entries WHERE session = ? AND position >= ? ORDER BY position"
            return Log(_header(db, session_id), [entry for (entry,) in db.execute(query, (session_id, start))])

        return await self._look(session_id, work, use=True)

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
    ) -> bool:
        def work(db: Connection) -> bool:
            grow = "UPDATE sessions SET length = length + 1 WHERE id = ? AND header = ? AND length = ?"
            needs_no_more = (session_id, header, index, hold, time.time() + self._lifetime.least(hold))
            if not db.execute(f"{grow} AND held = ? AND deadline >= ?", needs_no_more).rowcount:
                if not (self._renew(db, session_id) and db.execute(grow, (session_id, header, index)).rowcount):
                    return False
                if hold:
                    self._set_held(db, session_id, index + 1, held=True)
            db.execute("INSERT INTO entries VALUES (?, ?, ?)", (session_id, index, entry))
            db.executemany("REPLACE INTO parts VALUES (?, ?, ?)", ((session_id, *each) for each in records.items()))
            return True

        return await self._sqlite.write(work, urgent=urgent)

    async def release(self, session_id: str, length: int) -> None:
        await self._sqlite.write(lambda db: self._set_held(db, session_id, length, held=False), urgent=True)

    async def expiry(self, session_id: str) -> float | None:
        query = """SELECT deadline FROM sessions WHERE id = :id AND deadline <= :now
            UNION ALL SELECT time FROM expiries WHERE session = :id"""
        row = await self._sqlite.read(lambda db: db.execute(query, {"id": session_id, "now": time.time()}).fetchone())
        return float(row[0]) if row else None

    async def record(self, session_id: str, name: str, *, use: bool) -> bytes | None:
        def work(db: Connection) -> bytes:
            row = db.execute("SELECT record FROM parts WHERE session = ? AND name = ?", (session_id, name)).fetchone()
            return bytes(row[0]) if row else b""

        return await self._look(session_id, work, use=use)

    async def headers(self, after: str, limit: int) -> list[tuple[str, bytes]]:
        # The "+" keeps SQLite from using the deadline index, so that it reads in order of id and needs no sort.
        query = "SELECT id, header FROM sessions WHERE id > ? AND +deadline > ? ORDER BY id LIMIT ?"
        return await self._sqlite.read(lambda db: db.execute(query, (after, time.time(), limit)).fetchall())

    async def delete(self, session_id: str, key: str) -> bool:
        def work(db: Connection) -> bool:
            now = time.time()
            db.execute("DELETE FROM deletions WHERE deadline <= ?", (now,))
            if not db.execute("DELETE FROM sessions WHERE id = ? AND deadline > ?", (session_id, now)).rowcount:
                query = "SELECT 1 FROM deletions WHERE session = ? AND key = ?"
                return db.execute(query, (session_id, key)).fetchone() is not None
            if key:
                db.execute("REPLACE INTO deletions VALUES (?, ?, ?)", (session_id, key, now + DELETE_MEMORY_SECONDS))
            return True

        return await self._sqlite.write(work, urgent=True)

    async def expired(self, limit: int) -> list[str]:
        query = "SELECT id FROM sessions WHERE deadline <= ? LIMIT ?"
        return await self._sqlite.read(lambda db: [each for (each,) in db.execute(query, (time.time(), limit))])

    async def purge(self, session_ids: Sequence[str]) -> dict[str, bool]:
        def work(db: Connection) -> dict[str, bool]:
            purged = {}
            for session_id in session_ids:
                query = "SELECT deadline, held FROM sessions WHERE id = ? AND deadline <= ?"
                if row := db.execute(query, (session_id, time.time())).fetchone():
                    db.execute("DELETE FROM sessions WHERE id = ?", (session_id,))
                    db.execute("REPLACE INTO expiries VALUES (?, ?)", (session_id, row[0]))
                    purged[session_id] = bool(row[1])
            forget = "DELETE FROM expiries WHERE rowid <= (SELECT max(rowid) FROM expiries) - ?"
            db.execute(forget, (REMEMBERED_EXPIRIES,))
            return purged

        return await self._sqlite.write(work, urgent=True)

    async def _look(self, session_id: str, work: Callable[[Connection], T], *, use: bool) -> T | None:
        """Returns the result of `work`, or None if the session is missing or expired. `use` renews the session."""

        def look(db: Connection) -> tuple[bool, T | None]:
            left, held = _life(db, session_id)
            return 0 < left < self._lifetime.least(held), work(db) if left > 0 else None

        needs_renewal, found = await self._sqlite.read(look)
        if use and needs_renewal:
            with suppress(UnavailableError):  # a full disk must not stop a read
                return found if await self._sqlite.write(lambda db: self._renew(db, session_id)) else None
        return found

    def _renew(self, db: Connection, session_id: str) -> bool:
        """Extends the session's deadline if that is due. Returns whether the session exists and has not expired."""
        left, held = _life(db, session_id)
        if 0 < left < self._lifetime.least(held):
            db.execute("UPDATE sessions SET deadline = ? WHERE id = ?", (self._deadline(held), session_id))
        return left > 0

    def _set_held(self, db: Connection, session_id: str, length: int, *, held: bool) -> None:
        """Sets whether the session is held, but only if it has not expired and its log has `length` entries."""
        change = """UPDATE sessions SET held = :held, deadline = :deadline
            WHERE id = :id AND length = :length AND held != :held AND deadline > :now"""
        values = {"held": held, "deadline": self._deadline(held), "id": session_id, "length": length}
        db.execute(change, {**values, "now": time.time()})

    def _deadline(self, held: bool) -> float:
        return time.time() + self._lifetime.extension(held)


def _life(db: Connection, session_id: str) -> tuple[float, bool]:
    """The seconds that the session has left, and whether it is held."""
    row = db.execute("SELECT deadline, held FROM sessions WHERE id = ?", (session_id,)).fetchone()
    return (float(row[0]) - time.time(), bool(row[1])) if row else (0.0, False)


def _header(db: Connection, session_id: str) -> bytes:
    return bytes(db.execute("SELECT header FROM sessions WHERE id = ?", (session_id,)).fetchone()[0])
