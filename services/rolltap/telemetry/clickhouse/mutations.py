"""Deletes rows, however long a server takes to do it."""

import asyncio
import logging
import time

from rolltap._wire.errors import error
from rolltap.telemetry.clickhouse.store import Store

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
# A statement that waits for its mutation keeps every replaced part on the disk. If the mutation needs that space, it
# goes on only once the statement has given up.
_FIRST_WAIT_SECONDS = 15
_REPLICA_WAIT_SECONDS = 60
# After this many seconds the statement is sent again. That reports a mutation that has failed, and covers new rows.
_RESEND_SECONDS = 600


async def has_rows(store: Store, table: str, condition: str) -> bool:
    return bool(await store.select(f"SELECT 1 FROM {table} WHERE {condition} LIMIT 1"))


async def delete_rows(store: Store, table: str, condition: str) -> None:
    """Returns once the rows are masked on every replica.

    If the statement gives up waiting for its mutation, this waits until the rows have gone from one replica. It then
    repeats the statement, which waits for the others. It does not watch system.mutations, which needs a grant of its
    own and describes only one replica.
    """
    statement, gone = f"DELETE FROM {store.layout.stored(table)} WHERE {condition}", False
    while not await store.finishes(statement, _REPLICA_WAIT_SECONDS if gone else _FIRST_WAIT_SECONDS):
        if gone:
            raise error("STORE_UNAVAILABLE", "a ClickHouse replica has not finished the deletion", retry_after=1.0)
        log.info("a deletion from %s is still running in ClickHouse", table)
        resend_at = time.monotonic() + _RESEND_SECONDS
        while not (gone := not await has_rows(store, table, condition)) and time.monotonic() < resend_at:
            await asyncio.sleep(_POLL_SECONDS)
