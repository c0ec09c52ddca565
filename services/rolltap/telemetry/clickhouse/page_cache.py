"""Keeps the embedded engine's writes from filling the machine's page cache.

Activations are written once, and most are never read. Left in the cache, they would push out the files of a worker
on the same machine, and each write would need pages that the system must first reclaim or fault in.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path

from clickhouse_connect.driver.client import Client

from rolltap._wire.channels import MIB
from rolltap.telemetry.clickhouse import errors

log = logging.getLogger(__name__)

# The newest parts stay cached up to this size, since rows are often read soon after they were written.
KEPT_BYTES = 1024 * MIB
_PARTS_QUERY = """
SELECT path, bytes_on_disk FROM system.parts WHERE database = currentDatabase() AND table = 'activations' AND active
ORDER BY max_block_number DESC
"""


class PageCache:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._released: set[str] = set()  # parts' folders; what a read brings back into the cache may stay
        self._due = False

    def note_insert(self) -> None:
        self._due = True

    def release(self) -> None:
        """Takes older parts out of the cache, if there was an insert since the last call."""
        due, self._due = self._due, False
        if not due or not hasattr(os, "posix_fadvise"):  # macOS lacks it
            return
        try:
            parts = self._client.query(_PARTS_QUERY).result_rows
        except errors.FAILURES as failure:
            log.debug("cannot list the parts: %s", errors.describe(failure))
            return
        older, size = set(), 0
        for path, nbytes in parts:
            if (size := size + nbytes) > KEPT_BYTES:
                older.add(path)
        for folder in older - self._released:
            with suppress(OSError):  # a merge may have removed the part
                for path in Path(folder).glob("*.bin"):
                    with path.open("rb") as file:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._released = older
