"""Stops a gRPC server without cutting its calls, and ages its connections."""

import asyncio
import logging
from typing import Any

import grpc

from rolltap.serving.process.lifecycle import LINGER_SECONDS, Calls, Lifecycle, until

log = logging.getLogger(__name__)


class Counted(grpc.GenericRpcHandler):
    """Notes each call that a handler takes."""

    def __init__(self, handler: grpc.GenericRpcHandler, calls: Calls) -> None:
        self._handler = handler
        self._calls = calls

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        found = self._handler.service(handler_call_details)
        if found:
            self._calls.add_current()
        return found


def age_options(lifecycle: Lifecycle) -> list[tuple[str, int]]:
    """An old connection gets a GOAWAY. With no grace set, gRPC gives its calls as long as they need."""
    age = lifecycle.max_connection_age
    return [("grpc.max_connection_age_ms", max(1, round(1000 * age)))] if age else []


async def stop_in_order(server: grpc.aio.Server, calls: Calls, seconds: float) -> None:
    """Closes the port and waits for `calls`. gRPC alone would wait for health watchers and silent peers too."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    stopped = asyncio.create_task(server.stop(seconds + 2 * LINGER_SECONDS))
    if await until(lambda: not calls, seconds):
        await asyncio.wait([stopped], timeout=LINGER_SECONDS)
        await until(lambda: not calls, deadline - clock())  # any that crossed the GOAWAY
    if calls:
        log.warning("cutting %d gRPC calls that outlasted --stop-seconds", len(calls))
    await server.stop(None)
    await stopped
