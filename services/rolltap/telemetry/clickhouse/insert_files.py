"""Passes rows to the embedded engine through unnamed temporary files, which are reused.

Overwriting a file costs half as much as writing a new one, which `raw_insert` does each time. chdb's `send_insert`
needs no file, but in 4.5 it reports success for an insert that the engine has refused.
"""

import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from clickhouse_connect.driver.client import Client

from rolltap.telemetry.tables.rowbinary import Pieces

# An idle file is closed after this long, because it still holds rows that may since have been deleted.
IDLE_SECONDS = 10.0


class InsertFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        # The idle files with their time of last use, oldest first. Each table has its own, as its inserts are similar
        # in size.
        self._spare: dict[str, list[tuple[IO[bytes], float]]] = defaultdict(list)

    def insert(self, client: Client, table: str, columns: Sequence[str], pieces: Pieces) -> None:
        with self._lock:
            spare = self._spare[table].pop()[0] if self._spare[table] else None
        with ExitStack() as on_failure:  # closes the file if the insert fails, since the disk may be full
            file = on_failure.enter_context(spare or self._new_file())
            file.seek(0)
            file.writelines(pieces)
            file.truncate()
            file.seek(0)  # on macOS, the engine's reads start here
            source = f"FROM INFILE '/dev/fd/{file.fileno()}' FORMAT RowBinary"
            client.command(f"INSERT INTO {table} ({', '.join(columns)}) {source}")
            on_failure.pop_all()
        with self._lock:
            self._spare[table].append((file, time.monotonic()))

    def close_idle(self, seconds: float = IDLE_SECONDS) -> None:
        with self._lock:
            for spare in self._spare.values():
                while spare and time.monotonic() - spare[0][1] >= seconds:
                    spare.pop(0)[0].close()

    def _new_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._folder)
