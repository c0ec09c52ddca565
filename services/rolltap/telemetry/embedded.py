"""Opens the embedded ClickHouse in a folder that this process alone may use."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import clickhouse_connect
import filelock
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from rolltap.serving.startup import StartupError
from rolltap.telemetry.checked import TABLE_SETTINGS, WriteCheck, remove_short_mutations
from rolltap.telemetry.deletion import literal
from rolltap.telemetry.layout import Layout
from rolltap.telemetry.rowbinary import Pieces
from rolltap.telemetry.store import SETTINGS, Store

# chdb takes what follows "?" for options, and reads an insert's file by a name in which the others are wildcards.
_SPECIAL = "?*{}"


@contextmanager
def open_embedded(folder: Path) -> Iterator[Store]:
    folder = folder.resolve()
    if any(character in str(folder) for character in _SPECIAL):
        raise StartupError(f"ClickHouse cannot use {folder}: choose a --data-dir without any of {' '.join(_SPECIAL)}")
    engine, inserts, layout = folder / "clickhouse", folder / "inserts", Layout(settings=TABLE_SETTINGS)
    connect = partial(clickhouse_connect.get_client, interface="chdb", path=str(engine), settings=SETTINGS)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / "lock", blocking=False))
            shutil.rmtree(inserts, ignore_errors=True)  # what a kill left behind
            inserts.mkdir()
            remove_short_mutations(engine)
            client = stack.enter_context(closing(connect()))
            client.database = layout.database
            check = WriteCheck(client, engine)
            store = Store(connect, layout, partial(_insert_through, inserts), check.writing)
            stack.enter_context(closing(store))
            stack.enter_context(check.watching())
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


def _insert_through(folder: Path, client: Client, table: str, columns: Sequence[str], pieces: Pieces) -> None:
    """`raw_insert` uses a file too, but needs the pieces copied into bytes, and takes no folder."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.writelines(pieces)
        file.flush()
        client.command(f"INSERT INTO {table} ({', '.join(columns)}) FROM INFILE {literal(file.name)} FORMAT RowBinary")
