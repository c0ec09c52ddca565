"""Tells callers apart, so that one caller's many calls do not keep another's few waiting.

A caller is one gRPC connection, or over HTTP one address.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from itertools import zip_longest
from typing import Generic, TypeVar

T = TypeVar("T")

caller: ContextVar[str] = ContextVar("caller", default="")


class FairQueue(Generic[T]):
    """Callers take turns, and each caller's items are first in, first out."""

    def __init__(self) -> None:
        self._lines: dict[str, dict[T, None]] = {}  # the caller whose turn is next comes first
        self._callers: dict[T, str] = {}

    def __len__(self) -> int:
        return len(self._callers)

    def __iter__(self) -> Iterator[T]:
        """Yields the items in the order of their turns. Items may be removed meanwhile."""
        rounds = zip_longest(*map(list, self._lines.values()))
        return (item for items in rounds for item in items if item is not None)

    def add(self, item: T) -> None:
        """Queues an item for the current caller."""
        self._callers[item] = caller.get()
        self._lines.setdefault(caller.get(), {})[item] = None

    def remove(self, item: T) -> bool:
        """Takes an item out, which uses up its caller's turn. Returns whether the item was queued."""
        if (name := self._callers.pop(item, None)) is None:
            return False
        line = self._lines.pop(name)
        del line[item]
        if line:
            self._lines[name] = line
        return True


class FairSlots:
    """A semaphore whose waiting callers take turns."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: FairQueue[asyncio.Future[None]] = FairQueue()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        self._waiting.add(granted := asyncio.get_running_loop().create_future())
        try:
            self._grant()
            await granted
            yield
        finally:
            if not self._waiting.remove(granted):
                self._free += 1
                self._grant()

    def _grant(self) -> None:
        for waiter in self._waiting:
            if not self._free:
                return
            if not waiter.cancelled():
                self._waiting.remove(waiter)
                self._free -= 1
                waiter.set_result(None)
