"""Stops a gRPC server without cutting its calls, and ages its connections."""

import asyncio
import logging
from typing import Any

import grpc

from rolltap.serving.process.lifecycle import LINGER_SECONDS, Calls, Lifecycle, until

log = logging.getLogger(__name__)


class Counted(grpc.GenericRpcHandler):
    """Wraps a handler, and adds each call that it accepts to `calls`."""

    def __init__(self, handler: grpc.GenericRpcHandler, calls: Calls) -> None:
        self._handler = handler
        self._calls = calls

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        found = self._handler.service(handler_call_details)
        if found:
            self._calls.add_current()
        return found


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
