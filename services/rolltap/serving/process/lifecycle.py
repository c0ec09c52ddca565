"""How a service stops, and how long its connections live. Imports nothing outside the standard library."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

# The most seconds that a service takes to flush, after `stop_seconds`.
FLUSH_SECONDS = 20
# Seconds that the last replies get to leave, once no call is under way.
LINGER_SECONDS = 1.0


@dataclass(frozen=True)
class Lifecycle:
    """A service's settings for stopping, health probes and connection age. Each field is a flag."""

    stop_seconds: float = 30
    health_port: int | None = None
    max_connection_age: float = 300  # 0 means no limit


class Calls:
    """Counts the calls under way on one port, by the task that gRPC or aiohttp runs for each until it has replied."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def add_current(self) -> None:
        if task := asyncio.current_task():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def uncounted(self, wait: Awaitable[object]) -> None:
        """Leaves the current call out of the count while it waits, so that the wait does not hold up a stop."""
        counted = self._tasks & {asyncio.current_task()}
        self._tasks -= counted
        try:
            await wait
        finally:
            self._tasks |= counted


async def until(condition: Callable[[], bool], seconds: float) -> bool:
    """Waits for a condition, and returns whether it came in time."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    while not condition():
        if clock() >= deadline:
            return False
        await asyncio.sleep(0.02)
    return True
