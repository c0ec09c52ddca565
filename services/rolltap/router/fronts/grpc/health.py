"""Tells gRPC health checks whether any worker of any model can serve, or will when a pause that is not overdue ends."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rolltap.router.served import ServedModels
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks
from rolltap.serving.server import Server

# Readiness does not depend on the workers: a trainer must still reach the router, to send weights or to resume.
_NEED_WORKERS = ("rolltap.v1.GenerationService", "rolltap.v1.ChatService")
_POLL_SECONDS = 0.2


@asynccontextmanager
async def reporting_health(server: Server, models: ServedModels) -> AsyncIterator[None]:
    def is_serving() -> bool:
        return any(fleet.can_serve and not fleet.placement.pause.overdue for fleet in models)

    async def follow(reported: bool) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if is_serving() != reported:
                reported = not reported
                await server.set_healthy(reported, *_NEED_WORKERS)

    await server.set_healthy(at_start := is_serving(), *_NEED_WORKERS)
    tasks = Tasks(stops_service("the task that reports health"))
    tasks.start(follow(at_start))
    try:
        yield
    finally:
        await tasks.close()
