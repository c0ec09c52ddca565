"""Stops new data before the embedded engine's disk is too full for deletions.

ClickHouse deletes from a part only if the disk has room for a copy of it, and waits for that room otherwise.
"""

import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from clickhouse_connect.driver.client import Client

from rolltap._wire.channels import MIB
from rolltap.telemetry.tables.rowbinary import Pieces

# What stays free beside the copy, for the notes of deletions and for a router on the same disk.
SPARE_BYTES = 32 * MIB
_COPY_MARGIN = 1.2  # ClickHouse asks for 1.1 times the part's size
_TABLES_OF_DATA = ("activations", "requests", "rollout_rows", "score_log")
_LARGEST_QUERY = "SELECT max(bytes_on_disk) FROM system.parts WHERE database = currentDatabase() AND active"
_LOOK_SECONDS = 1.0


class DiskFullError(OSError):
    pass


class Headroom:
    def __init__(self, folder: Path, insert: Callable[[Client, str, Sequence[str], Pieces], None]) -> None:
        self._folder = folder
        self._insert = insert
        self._largest_part, self._next_look = 0, 0.0

    def insert(self, client: Client, table: str, columns: Sequence[str], pieces: Pieces) -> None:
        if table in _TABLES_OF_DATA:
            self._check(client, sum(map(len, pieces)))
        self._insert(client, table, columns, pieces)

    def _check(self, client: Client, nbytes: int) -> None:
        if (now := time.monotonic()) >= self._next_look:
            self._largest_part, self._next_look = int(client.raw_query(_LARGEST_QUERY)), now + _LOOK_SECONDS
        kept = SPARE_BYTES + round(_COPY_MARGIN * max(self._largest_part, nbytes))
        disk = shutil.disk_usage(self._folder)
        # The rows pass through a file before they become a part. Some network file systems report no size.
        if disk.total and disk.free - 2 * nbytes < kept:
            raise DiskFullError(
                f"the disk is full: the service keeps {kept // MIB} MiB free, so that deletions can run"
            )
