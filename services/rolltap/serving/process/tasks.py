"""Background tasks whose owner hears when one of them dies."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

log = logging.getLogger(__name__)

_T = TypeVar("_T")


class Tasks:
    """A set of tasks that callbacks and other tasks can add to. If one block of code owns them, use a TaskGroup.

    When a task raises, the exception is logged and passed to `on_failure`. That must either fail the calls that
    depend on the task, or stop the service, as `supervisor.stops_service` does.
    """

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def wait(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self) -> None:
        """Cancels the tasks until they have all ended.

        One cancellation is not enough: the Redis client sends with asyncio.wait_for, which in Python 3.11 can
        swallow it. A TaskGroup cancels only once, and would then wait for ever.
        """
        while self._tasks:
            self.cancel()
            await asyncio.wait(self._tasks, timeout=0.05)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if task.cancelled():
            return
        try:
            task.result()
        except Exception as failure:
            log.exception("a background task failed")
            self._on_failure(failure)


async def run_to_end(work: Awaitable[_T]) -> _T:
    """Awaits work that must not stop halfway, such as a thread's. A cancelled caller still waits for it to end."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        ended = asyncio.gather(task, return_exceptions=True)
        while not ended.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
        raise
