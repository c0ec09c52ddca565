"""Keeps the embedded engine's writes from filling the machine's page cache.

Activations are written once, and most are never read. Left in the cache, they would push out the files of a worker
on the same machine, and each write would need pages that the system must first reclaim or fault in.
"""

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from clickhouse_connect.driver.client import Client

from rolltap._wire.channels import MIB
from rolltap.telemetry.clickhouse import errors

log = logging.getLogger(__name__)

# The newest parts stay cached up to this size, since rows are often read soon after they were written.
KEPT_BYTES = 1024 * MIB
# Pages are released in step with the inserts, which then reuse them. A virtual machine may hand pages that stay free
# back to its host, and faulting those in again doubles the cost of a write.
STEP_BYTES = 32 * MIB
_CAN_RELEASE = hasattr(os, "posix_fadvise")  # macOS cannot
_PARTS_QUERY = """
SELECT path, bytes_on_disk FROM system.parts WHERE database = currentDatabase() AND table = 'activations' AND active
ORDER BY max_block_number DESC
"""


class PageCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._released: set[Path] = set()  # parts' folders; what a read brings back into the cache may stay
        self._inserted = 0  # bytes since the last release

    def note_insert(self, client: Client, nbytes: int) -> None:
        """Call it after each insert of activations, on any thread."""
        self._inserted += nbytes
        if self._inserted >= STEP_BYTES and _CAN_RELEASE and self._lock.acquire(blocking=False):
            try:
                self._inserted = 0
                self._release(client.query(_PARTS_QUERY).result_rows)
            except errors.FAILURES as failure:
                log.debug("cannot list the parts: %s", errors.describe(failure))
            finally:
                self._lock.release()

    def _release(self, parts: Sequence[Sequence[Any]]) -> None:
        """Takes the older parts out of the cache, and what merges have written so far."""
        sizes = accumulate(nbytes for _, nbytes in parts)
        older = {Path(path) for (path, _), size in zip(parts, sizes, strict=True) if size > KEPT_BYTES}
        merging = Path(parts[0][0]).parent.glob("tmp_merge_*") if parts else ()
        for folder in {*merging} | (older - self._released):
            with suppress(OSError):  # a merge may have removed the part
                for path in folder.glob("*.bin"):
                    with path.open("rb") as file:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._released = older
