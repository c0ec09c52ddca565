"""Reports a pause that nobody ends, undoes one whose router died, and follows sleeps. Every replica runs it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rolltap.router.control.control import Control
from rolltap.router.fleet.placement import Placement
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


@asynccontextmanager
async def watching_pauses(control: Control, placement: Placement) -> AsyncIterator[None]:
    async def watch() -> None:
        status, next_warning = placement.pause, 0.0
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await control.pauses.undo_expired()
            if status.overdue and time.monotonic() >= next_warning:
                next_warning = time.monotonic() + status.alarm_seconds
                log.warning("%s; %d calls wait in this router's queue", str(status), placement.queued_calls)

    tasks = Tasks(stops_service("the task that watches pauses"))
    tasks.start(watch())
    tasks.start(control.sleeps.follow())
    try:
        yield
    finally:
        await tasks.close()
