"""Lets reads wait for rows and records that are on their way."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Set
from contextlib import suppress
from typing import TypeVar

from rolltap._wire.errors import NotFoundError, RolltapError, error

T = TypeVar("T")

# Seconds between polls. A read must poll, because commits by other replicas of the service are not announced here.
POLL_INTERVAL = 1.0


class Arrivals:
    def __init__(self) -> None:
        self._waiting: dict[asyncio.Event, Set[str]] = {}
        self._stopping = False

    def stop(self) -> None:
        """Ends every wait with STOPPING, because this service will commit no more writes."""
        self._stopping = True
        for arrived in self._waiting:
            arrived.set()

    def announce(self, request_ids: Set[str]) -> None:
        for arrived, wanted in self._waiting.items():
            if not wanted.isdisjoint(request_ids):
                arrived.set()

    async def wait_for(self, look: Callable[[], Awaitable[T]], request_ids: Set[str], seconds: float) -> T:
        """Calls `look` until it stops raising NotFoundError, or time is up.

        A commit to any of `request_ids` triggers the next call at once. `look` may add ids to that set.
        """
        deadline = time.monotonic() + seconds
        arrived = asyncio.Event()
        self._waiting[arrived] = request_ids
        try:
            while True:
                arrived.clear()
                left = deadline - time.monotonic()
                try:
                    return await look()
                except NotFoundError as failure:
                    if left <= 0 or isinstance(failure, NotCapturedError):
                        raise
                if self._stopping:
                    raise error("STOPPING", "the telemetry service is stopping; read again", retry_after=0.1)
                with suppress(TimeoutError):
                    await asyncio.wait_for(arrived.wait(), min(deadline - time.monotonic(), POLL_INTERVAL))
        finally:
            del self._waiting[arrived]


class NotCapturedError(NotFoundError):
    """The request's record, or a drop, rules out what the read asks for, so waiting will not help."""

    def __init__(self, failure: RolltapError) -> None:
        super().__init__(str(failure), failure.code, failure.reason, failure.field, metadata=failure.metadata)
