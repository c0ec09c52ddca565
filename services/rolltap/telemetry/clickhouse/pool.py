"""Runs statements off the event loop."""

import asyncio
import logging
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from clickhouse_connect.driver.client import Client

from rolltap._wire.errors import error
from rolltap.serving.process.callers import FairSlots
from rolltap.telemetry.clickhouse import errors
from rolltap.telemetry.tables.ddl import Layout

log = logging.getLogger(__name__)

T = TypeVar("T")


class Pool:
    """Threads with a client each, because a client runs one statement at a time. Callers take turns.

    A `lazy` pool connects on first use, so its server may be down at the start.
    """

    def __init__(self, connect: Callable[[], Client], layout: Layout, size: int, name: str, lazy: bool = False) -> None:
        self._connect = connect
        self._database = layout.database
        self._threads = ThreadPoolExecutor(size, name)
        self._slots = FairSlots(size)
        self._clients: queue.SimpleQueue[Client | None] = queue.SimpleQueue()
        for _ in range(size):
            self._clients.put(None if lazy else self._open())

    async def run(self, work: Callable[[Client], T]) -> T:
        async with self._slots.held():
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._run, work)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._clients.empty():
            if client := self._clients.get():
                client.close()

    def _open(self) -> Client:
        client = self._connect()
        client.database = self._database
        return client

    def _run(self, work: Callable[[Client], T]) -> T:
        client = self._clients.get()
        try:
            client = client or self._open()
            return errors.outlasting_races(partial(work, client))
        except errors.FAILURES as failure:
            message = f"ClickHouse failed: {errors.describe_without_data(failure)}"
            log.error("%s", message)
            raise error("STORE_UNAVAILABLE", message, retry_after=1.0) from None
        finally:
            self._clients.put(client)
