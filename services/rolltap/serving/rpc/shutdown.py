"""Stops a gRPC server without cutting its calls, and ages its connections."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Any

import grpc

from rolltap.serving.process.lifecycle import LINGER_SECONDS, Calls, Lifecycle, until

log = logging.getLogger(__name__)


class Counted(grpc.aio.ServerInterceptor):
    """Adds each call of the named services to `calls`."""

    def __init__(self, services: Collection[str], calls: Calls) -> None:
        self._prefixes = tuple(f"/{name}/" for name in services)
        self._calls = calls

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if details.method.startswith(self._prefixes):
            self._calls.add_current()
        return await continuation(details)


def age_options(lifecycle: Lifecycle) -> list[tuple[str, int]]:
    """The options that send an old connection a GOAWAY. No grace period is set, so its calls run to their end."""
    age = lifecycle.max_connection_age
    return [("grpc.max_connection_age_ms", max(1, round(1000 * age)))] if age else []


async def stop_in_order(server: grpc.aio.Server, calls: Calls, seconds: float) -> None:
    """Closes the port and waits for `calls`. gRPC alone would wait for health watchers and silent peers too."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    stopped = asyncio.create_task(server.stop(seconds + 2 * LINGER_SECONDS))
    if await until(lambda: not calls, seconds):
        await asyncio.wait([stopped], timeout=LINGER_SECONDS)
        await until(lambda: not calls, deadline - clock())  # calls that were sent before the GOAWAY arrived
    if calls:
        log.warning("cutting %d gRPC calls that outlasted --stop-seconds", len(calls))
    await server.stop(None)
    await stopped
