"""Hands rows to the embedded engine through nameless files, which it uses again.

Overwriting a file's pages costs half of what a new file's do, which `raw_insert` makes each time. chdb's `send_insert`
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

# A file holds its last rows, which may since have been deleted, so it is kept unused for no longer than this.
IDLE_SECONDS = 10.0


class InsertFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        # By table, as its inserts are of a size: the files not in use, with the time of their last use, oldest first.
        self._spare: dict[str, list[tuple[IO[bytes], float]]] = defaultdict(list)

    def insert(self, client: Client, table: str, columns: Sequence[str], pieces: Pieces) -> None:
        with self._lock:
            spare = self._spare[table].pop()[0] if self._spare[table] else None
        with ExitStack() as on_failure:  # the disk may be full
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
