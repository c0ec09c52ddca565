"""Keeps a failed write(2) from losing rows. The embedded engine only counts it, and takes the short file for whole.

So the count is read after each statement that writes, and every second for the sake of merges. If it has grown, the
tables are loaded again. Loading compares each file's size with what its part lists, sets a short part aside, and takes
back the parts that it had replaced. A start after a kill does the same.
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

from rolltap.telemetry.clickhouse import errors

log = logging.getLogger(__name__)

TABLE_SETTINGS = (
    # Seconds for which replaced parts are kept, and so the time in which a short part must be noticed.
    "old_parts_lifetime = 15",
    # By default a table refuses to load with over 1 GiB of short parts.
    f"max_suspicious_broken_parts_bytes = {1 << 50}",
)

_FAILURES_QUERY = "SELECT sum(value) FROM system.events WHERE event = 'WriteBufferFromFileDescriptorWriteFailed'"
_TABLES_QUERY = "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
_DETACHED_QUERY = "SELECT table FROM system.detached_tables WHERE database = currentDatabase()"
_SHORT_PARTS_QUERY = """
SELECT table, name, path FROM system.detached_parts WHERE database = currentDatabase() AND reason = 'broken-on-start'
"""
# A part written longer than this before a check was damaged by something else, and may hold the only copy of its rows.
_RECENT_SECONDS = 60


class DiskCheck:
    """`client` is for this alone, and `folder` is the engine's."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client = client
        self._folder = folder
        self._marker = folder.with_name("checked")  # its time is that of the last look, also after a kill
        self._lock = threading.Lock()
        self._repaired = 0  # failed writes

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Raises if any write failed during the block, as it may have been the block's."""
        before = self._repaired
        yield
        if self._repair() != before:
            raise OSError("a write to one of its files failed; is the disk full?")

    def recover(self) -> None:
        """Call it once the tables are loaded. Deletions do not reach a part that loading has set aside."""
        self._drop_short_parts(self._marker.stat().st_mtime if self._marker.exists() else time.time())
        self._marker.touch(0o600)

    def look(self) -> None:
        """Call it every second."""
        try:
            self._repair()
            self._marker.touch(0o600)
        except errors.FAILURES as failure:
            log.error("cannot load the tables after a failed write: %s", errors.describe(failure))

    def _repair(self) -> int:
        """Returns how many writes have failed so far."""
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
            # The time of the part's folder would not do, as setting the part aside renews it.
            written_at = max((file.stat().st_mtime for file in Path(path).iterdir()), default=checked_at)
            if written_at > checked_at - _RECENT_SECONDS:
                self._client.command(
                    f"ALTER TABLE {table} DROP DETACHED PART '{part}' SETTINGS allow_drop_detached = 1"
                )
            else:
                log.warning("the damaged part %s of %s is set aside, and deletions do not reach it", part, table)


def remove_short_mutations(folder: Path) -> None:
    """A table does not load with one. Each belongs to a deletion, which the next sweep finishes."""
    for path in folder.glob("store/*/*/mutation_*.txt"):
        if not re.search(rb"\ncommands: .*\n", path.read_bytes()):
            path.unlink()
