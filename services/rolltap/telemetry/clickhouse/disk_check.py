"""Keeps a failed write(2) from losing rows.

The embedded engine only counts such a failure, and treats the truncated file as complete. So the count is read after
each statement that writes, and every second to cover merges. If it has grown, the tables are reloaded. Loading compares
each file's size with the size that its part lists, detaches a truncated part, and restores the parts that it had
replaced. A start after a kill does the same.
"""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from clickhouse_connect.driver.client import Client

from rolltap.serving.process.private_files import PRIVATE_FILE
from rolltap.telemetry.clickhouse import errors

log = logging.getLogger(__name__)

TABLE_SETTINGS = (
    # Replaced parts are kept for this many seconds, so a truncated part must be noticed within that time.
    "old_parts_lifetime = 15",
    # By default a table refuses to load if it has over 1 GiB of truncated parts.
    f"max_suspicious_broken_parts_bytes = {1 << 50}",
)

_FAILURES_QUERY = "SELECT sum(value) FROM system.events WHERE event = 'WriteBufferFromFileDescriptorWriteFailed'"
_TABLES_QUERY = "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
_DETACHED_QUERY = "SELECT table FROM system.detached_tables WHERE database = currentDatabase()"
_SHORT_PARTS_QUERY = """
SELECT table, name, path FROM system.detached_parts WHERE database = currentDatabase() AND reason = 'broken-on-start'
"""
# A damaged part that was written over this many seconds before a check has another cause. It is kept, because it may
# hold the only copy of its rows.
_RECENT_SECONDS = 60


class DiskCheck:
    """Detects and repairs failed writes. Nothing else may use `client`. `folder` is the engine's data folder."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client = client
        self._folder = folder
        # This file's modification time records the last check, and survives a kill.
        self._marker = folder.with_name("checked")
        self._lock = threading.Lock()
        self._repaired = 0  # the engine's count of failed writes at the last repair

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Raises if any write to disk failed during the block, because the failure may have been the block's own."""
        before = self._repaired
        yield
        if self._repair() != before:
            raise OSError("a write to one of its files failed; is the disk full?")

    def recover(self) -> None:
        """Drops the truncated parts that loading detached, because deletions would not reach them. Call it at start."""
        self._drop_short_parts(self._marker.stat().st_mtime if self._marker.exists() else time.time())
        self._marker.touch(PRIVATE_FILE)

    def look(self) -> None:
        """Repairs any failed write, such as a merge's. Call it every second."""
        try:
            self._repair()
            self._marker.touch(PRIVATE_FILE)
        except errors.FAILURES as failure:
            log.error("cannot load the tables after a failed write: %s", errors.describe(failure))

    def _repair(self) -> int:
        """Reloads the tables if a write has failed since the last repair. Returns the count of failed writes."""
        with self._lock:
            failures = int(self._client.raw_query(_FAILURES_QUERY))
            if failures != self._repaired:
                log.warning("a write in %s failed; loading the tables again. Is the disk full?", self._folder)
                self._reload()
                self._repaired = failures
            return failures

    def _reload(self) -> None:
        client = self._client
        for (table,) in client.query(_TABLES_QUERY).result_rows:
            client.command(f"DETACH TABLE {table}")
        remove_short_mutations(self._folder)
        for (table,) in client.query(_DETACHED_QUERY).result_rows:
            errors.outlasting_races(partial(client.command, f"ATTACH TABLE {table}"))  # a query may still hold it
        self._drop_short_parts(time.time())

    def _drop_short_parts(self, checked_at: float) -> None:
        for table, part, path in self._client.query(_SHORT_PARTS_QUERY).result_rows:
            # This uses the files' times, because detaching a part updates the time of its folder.
            written_at = max((file.stat().st_mtime for file in Path(path).iterdir()), default=checked_at)
            if written_at > checked_at - _RECENT_SECONDS:
                self._client.command(
                    f"ALTER TABLE {table} DROP DETACHED PART '{part}' SETTINGS allow_drop_detached = 1"
                )
            else:
                log.warning("the damaged part %s of %s is set aside, and deletions do not reach it", part, table)


def remove_short_mutations(folder: Path) -> None:
    """Removes truncated mutation files, which keep a table from loading.

    Each belongs to a deletion, which the next sweep finishes.
    """
    for path in folder.glob("store/*/*/mutation_*.txt"):
        if not re.search(rb"\ncommands: .*\n", path.read_bytes()):
            path.unlink()
