"""Calls the blocking telemetry client from the event loop."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

from aiohttp import web

from rolltap.client import TelemetryClient
from rolltap.web.config import ModelTokens

T = TypeVar("T")
Row: TypeAlias = dict[str, Any]

# Half of the telemetry service's default --max-queries, which leaves room for trainers and notebooks.
QUERIES_AT_ONCE = 2
READS_AT_ONCE = 8
# Above the telemetry service's default limit for a query, whose refusal says more.
TIMEOUT_SECONDS = 120


class Store:
    def __init__(self, client: TelemetryClient, address: str, tokens: ModelTokens | None) -> None:
        self.address, self.tokens = address, tokens
        self._client = client
        self._queries = ThreadPoolExecutor(QUERIES_AT_ONCE, "query")
        self._reads = ThreadPoolExecutor(READS_AT_ONCE, "read")

    async def sql(self, query: str, parameters: Mapping[str, Any] | None = None) -> list[Row]:
        """A dict for each row. Text from a visitor or from the store goes in `parameters`, never in `query`."""
        return await asyncio.get_running_loop().run_in_executor(self._queries, self._rows, query, parameters or {})

    async def read(self, work: Callable[[TelemetryClient], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._reads, work, self._client)

    def close(self) -> None:
        self._client.close()  # ends the calls under way
        for threads in (self._queries, self._reads):
            threads.shutdown(cancel_futures=True)

    def _rows(self, query: str, parameters: Mapping[str, Any]) -> list[Row]:
        used = {name: value for name, value in parameters.items() if f"{{{name}:" in query}
        result = self._client.sql(query, used, timeout=TIMEOUT_SECONDS)
        maps = [kind.startswith("Map(") for kind in result.types]  # a map arrives as a list of pairs
        return [
            {
                name: dict(value) if is_map else value
                for name, value, is_map in zip(result.columns, row, maps, strict=True)
            }
            for row in result
        ]


STORE = web.AppKey("store", Store)
