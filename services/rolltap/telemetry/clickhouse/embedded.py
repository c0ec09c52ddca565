"""Opens the embedded ClickHouse in a folder that this process alone may use."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import clickhouse_connect
import filelock
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from rolltap.serving.process.private_files import make_private
from rolltap.serving.process.startup import StartupError
from rolltap.serving.process.supervisor import stops_service
from rolltap.telemetry.clickhouse.disk_check import TABLE_SETTINGS, DiskCheck, remove_short_mutations
from rolltap.telemetry.clickhouse.headroom import Headroom
from rolltap.telemetry.clickhouse.insert_files import InsertFiles
from rolltap.telemetry.clickhouse.page_cache import PageCache
from rolltap.telemetry.clickhouse.store import SETTINGS, Store
from rolltap.telemetry.tables.ddl import Layout
from rolltap.telemetry.tables.rowbinary import Pieces

log = logging.getLogger(__name__)

_CHORE_SECONDS = 1.0
# The options of the engine's own jemalloc. By default it unmaps each freed buffer of 64 MiB or more, and keeps other
# buffers apart by core, so an insert faults on every page of every copy that it makes. It also starts to return freed
# memory within a second. Here that takes a minute, so that the next commit reuses the memory.
_ALLOCATOR = "oversize_threshold:0,percpu_arena:disabled,narenas:1,dirty_decay_ms:60000"


@contextmanager
def open_embedded(folder: Path) -> Iterator[Store]:
    folder = folder.resolve()
    if "?" in str(folder):  # chdb takes what follows it for options
        raise StartupError(f"ClickHouse cannot use {folder}: choose a --data-dir without a ?")
    os.environ.setdefault("JE_MALLOC_CONF", _ALLOCATOR)  # the first connection loads the engine, which reads this
    engine, layout = folder / "clickhouse", Layout(settings=TABLE_SETTINGS)
    connect = partial(clickhouse_connect.get_client, interface="chdb", path=str(engine), settings=SETTINGS)
    with ExitStack() as stack:
        try:
            make_private(folder)
            stack.enter_context(filelock.FileLock(folder / "lock", blocking=False))
            remove_short_mutations(engine)
            client = stack.enter_context(closing(connect()))
            client.database = layout.database
            check = DiskCheck(client, engine)
            files = InsertFiles(folder)
            stack.callback(files.close_idle, 0)
            headroom = Headroom(folder, files.insert)
            cache = PageCache()

            def insert(client: Client, table: str, columns: Sequence[str], pieces: Pieces) -> None:
                headroom.insert(client, table, columns, pieces)
                if table == "activations":
                    cache.note_insert(client, sum(map(len, pieces)))

            store = Store(connect, layout, insert, check.writing, os.cpu_count() or 1)
            stack.enter_context(closing(store))
            check.recover()
            stack.enter_context(_repeating(check.look, files.close_idle))
        except filelock.Timeout:
            raise StartupError(
                f"{folder} is in use by another rolltap: stop it, or choose another --data-dir"
            ) from None
        except OSError as failure:
            raise StartupError(
                f"cannot write to {folder} ({failure.strerror}): fix that, or choose another --data-dir"
            ) from None
        except ClickHouseError as failure:
            cause = str(failure).partition("\n")[0]
            raise StartupError(
                f"ClickHouse cannot open {folder} ({cause}): fix that, or choose another --data-dir"
            ) from None
        yield store


@contextmanager
def _repeating(*chores: Callable[[], None]) -> Iterator[None]:
    """Runs the chores every second on a thread. If one raises, the service stops: its disk would go unchecked."""

    def repeat() -> None:
        try:
            while not stopped.wait(_CHORE_SECONDS):
                for chore in chores:
                    chore()
        except Exception as failure:
            log.exception("the chores thread failed")
            stop_service(failure)

    stop_service = stops_service("the chores thread")
    stopped = threading.Event()
    thread = threading.Thread(target=repeat, name="telemetry-chores", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
