"""SQLite writes that wait at the same time share a commit, and still succeed or fail alone."""

import asyncio
import threading

import pytest

from rolltap._wire.errors import UnavailableError
from rolltap.router.store.reserve import Reserve
from rolltap.router.store.sqlite import open_sqlite


def insert(value):
    return lambda db: db.execute("INSERT INTO t VALUES (?) RETURNING a", (value,)).fetchall()[0][0]


@pytest.mark.parametrize(("values", "commits"), [([1, 2, 3, 4], 1), ([1, 2, None, 4], 2)])
async def test_waiting_writes(tmp_path, values, commits):
    async with open_sqlite(tmp_path / "db", "CREATE TABLE t (a NOT NULL)", Reserve(tmp_path / "reserve")) as sqlite:
        statements, gate = [], threading.Event()
        sqlite.write.thread.submit(sqlite.write.connection.set_trace_callback, statements.append)
        sqlite.write.thread.submit(gate.wait)
        writes = [asyncio.create_task(sqlite.write(insert(value))) for value in values]
        await asyncio.sleep(0)
        writes[1].cancel()
        await asyncio.wait([writes[1]])
        gate.set()
        first, _, third, last = await asyncio.gather(*writes, return_exceptions=True)
        assert (first, last) == (1, 4)
        assert third == 3 if values[2] else isinstance(third, UnavailableError)
        stored = await sqlite.read(lambda db: [a for (a,) in db.execute("SELECT a FROM t")])
        assert (stored, statements.count("COMMIT")) == ([value for value in values if value not in (2, None)], commits)
