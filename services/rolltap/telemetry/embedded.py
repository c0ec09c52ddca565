"""Opens the embedded ClickHouse in a folder that this process alone may use."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import clickhouse_connect
import filelock
from clickhouse_connect.driver.exceptions import ClickHouseError

from rolltap.serving.startup import StartupError
from rolltap.telemetry.checked import checked_insert
from rolltap.telemetry.layout import Layout
from rolltap.telemetry.store import SETTINGS, Store

# chdb takes what follows "?" for options, and reads an insert's file by a name in which the others are wildcards.
_SPECIAL = "?*{}"


@contextmanager
def open_embedded(folder: Path) -> Iterator[Store]:
    folder = folder.resolve()
    if any(character in str(folder) for character in _SPECIAL):
        raise StartupError(f"ClickHouse cannot use {folder}: choose a --data-dir without any of {' '.join(_SPECIAL)}")
    connect = partial(
        clickhouse_connect.get_client, interface="chdb", path=str(folder / "clickhouse"), settings=SETTINGS
    )
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / "lock", blocking=False))
            stack.enter_context(_temp_files_in(folder / "inserts"))
            store = stack.enter_context(closing(Store(connect, Layout(), checked_insert)))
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
def _temp_files_in(folder: Path) -> Iterator[None]:
    """Each insert passes through a temp file, which a kill leaves behind. In a folder of ours, we can clear them.

    clickhouse-connect takes no folder, so this sets the process's default.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    previous, tempfile.tempdir = tempfile.tempdir, str(folder)
    try:
        yield
    finally:
        tempfile.tempdir = previous
