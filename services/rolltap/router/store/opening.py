"""Opens a session store with its folder of parts, and runs the tasks that remove expired sessions and stray files."""

import asyncio
import logging
import math
import secrets
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from rolltap._wire.errors import RolltapError
from rolltap._wire.tls import Tls
from rolltap.router.store import values
from rolltap.router.store.base import Store, Value
from rolltap.router.store.database import Database, Lifetime
from rolltap.router.store.durable import DurableStore
from rolltap.router.store.part_files import PartFiles
from rolltap.router.store.reserve import Reserve
from rolltap.router.store.sqlite import open_sqlite
from rolltap.router.store.sqlite_sessions import SCHEMA, SqliteSessions
from rolltap.router.store.valkey import open_valkey
from rolltap.router.store.valkey_sessions import ValkeySessions
from rolltap.serving.process.fsync import sync
from rolltap.serving.process.private_files import PRIVATE_FOLDER, make_private
from rolltap.serving.process.startup import StartupError
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks

log = logging.getLogger(__name__)

_EXPIRY_SECONDS = 60.0
_SWEEP_SECONDS = 3600.0


@asynccontextmanager
async def open_store(
    data_dir: Path, url: str | None, ttl_seconds: float, tls: Tls | None = None, *, held_ttl: float = math.inf
) -> AsyncIterator[Store]:
    """SQLite in `data_dir`, or the Valkey or Redis at `url`. Raises StartupError if it cannot be used."""
    folder, lifetime = data_dir / "sessions", Lifetime(ttl_seconds, held_ttl)
    reserve = Reserve(folder / "reserve")
    async with AsyncExitStack() as stack:
        starting = stack.enter_context(ExitStack())
        database: Database
        value: Callable[[str], Value]
        try:
            await asyncio.to_thread(make_private, folder)
            if await asyncio.to_thread(reserve.is_needed):
                await asyncio.to_thread(starting.enter_context, reserve.lent())
            if url is None:
                sqlite = await stack.enter_async_context(
                    open_sqlite(folder / "sessions.sqlite", f"{SCHEMA}; {values.SCHEMA}", reserve)
                )
                database, value = SqliteSessions(sqlite, lifetime), partial(values.SqliteValue, sqlite)
            else:
                valkey = await stack.enter_async_context(open_valkey(url, tls))
                database, value = ValkeySessions(valkey, lifetime), partial(values.ValkeyValue, valkey)
            store = DurableStore(database, PartFiles(await _parts_folder(database, folder), reserve), value)
            await asyncio.to_thread(starting.close)
            await asyncio.to_thread(reserve.refill)
        except OSError as failure:
            message = f"cannot write to {folder} ({failure.strerror}): give --data-dir a writable folder"
            raise StartupError(message) from None
        except RolltapError as failure:
            raise StartupError(f"{failure}; repair the store, or choose another --store or --data-dir") from None
        chores = Tasks(stops_service("a task that tidies the session store"))
        stack.push_async_callback(chores.close)
        chores.start(_repeat(store.expire, min(max(min(lifetime), 1.0), _EXPIRY_SECONDS)))
        chores.start(_repeat(store.sweep, _SWEEP_SECONDS))
        yield store


async def _parts_folder(database: Database, folder: Path) -> Path:
    """Returns the store's folder of parts. It is named after the store's id, so that stores never share files.

    The folder is created before a new store takes that id. So if the folder is missing, this router's --data-dir is not
    the one that the store's other routers use.
    """
    proposal = secrets.token_hex(8)
    proposed = folder / f"parts-{proposal}"
    await asyncio.to_thread(_make, proposed)
    try:
        parts = folder / f"parts-{await database.identify(proposal)}"
    except StartupError:  # keep the folder after any other error, since the store may have taken the id
        await asyncio.to_thread(proposed.rmdir)
        raise
    if parts != proposed:
        await asyncio.to_thread(proposed.rmdir)
    try:
        await asyncio.to_thread(lambda: tempfile.TemporaryFile(dir=parts).close())
    except FileNotFoundError:
        raise StartupError(
            f"this store keeps its large arrays in {parts}, which is missing: give --data-dir the folder that the "
            "store's other routers use, or, if the arrays are lost, create that folder empty"
        ) from None
    return parts


def _make(folder: Path) -> None:
    folder.mkdir(PRIVATE_FOLDER)
    sync(folder.parent)
    sync(folder.parent.parent)


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await chore()
        except (RolltapError, OSError) as failure:
            log.warning("cannot tidy the session store, and will try again in %g s: %s", seconds, failure)
        await asyncio.sleep(seconds)
