"""Runs statements off the event loop."""

import asyncio
import logging
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from clickhouse_connect.driver.client import Client

from rolltap._wire.errors import error
from rolltap.serving.process.callers import FairSlots
from rolltap.telemetry.clickhouse import errors
from rolltap.telemetry.tables.ddl import Layout

log = logging.getLogger(__name__)

T = TypeVar("T")


class Pool:
    """Threads with a client each, because a client runs one statement at a time. Callers take turns."""

    def __init__(self, connect: Callable[[], Client], layout: Layout, size: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(size, name)
        self._slots = FairSlots(size)
        self._clients: queue.SimpleQueue[Client] = queue.SimpleQueue()
        for _ in range(size):
            client = connect()
            client.database = layout.database
            self._clients.put(client)

    async def run(self, work: Callable[[Client], T]) -> T:
        async with self._slots.held():
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._run, work)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._clients.empty():
            self._clients.get().close()

    def _run(self, work: Callable[[Client], T]) -> T:
        client = self._clients.get()
        try:
            return errors.outlasting_races(lambda: work(client))
        except errors.FAILURES as failure:
            message = f"ClickHouse failed: {errors.describe_without_data(failure)}"
            log.error("%s", message)
            raise error("STORE_UNAVAILABLE", message, retry_after=1.0) from None
        finally:
            self._clients.put(client)
