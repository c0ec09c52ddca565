"""A value that is read from a server for each caller, at the cost of one request for all concurrent callers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class FreshRead(Generic[_T]):
    def __init__(self, ask: Callable[[], Awaitable[_T]], first: _T) -> None:
        self.latest = first
        self._ask = ask
        self._lock = asyncio.Lock()
        self._begun = self._answered = 0  # the serial numbers of the last request sent and the last answered

    async def read(self) -> _T:
        """Returns the value from a request that was sent after this call began."""
        earlier = self._begun
        async with self._lock:
            if self._answered <= earlier:
                self._begun += 1
                self.latest = await self._ask()
                self._answered = self._begun
        return self.latest
