"""A backend's `sleep` and `wake`, and the waking of a sleeping worker for an update's check."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from functools import partial

from rolltap._wire.errors import unsupported
from rolltap.worker.backend import Staged
from rolltap.worker.backends.shared.residency import Resident
from rolltap.worker.backends.shared.rollout_loop import RolloutLoop


class Sleep:
    def __init__(self, loop: RolloutLoop, on_thread: Callable[[Callable[[], None]], Awaitable[None]]) -> None:
        self._loop = loop
        self._on_thread = on_thread
        self._turn = asyncio.Lock()  # a check holds it, so that its memory stays until it has ended

    async def sleep(self) -> None:
        if refusal := self._loop.description.sleep_refusal:
            raise unsupported("sleep", refusal)
        async with self._turn:
            await self._on_thread(self._loop.sleep)

    async def wake(self) -> None:
        async with self._turn:
            await self._on_thread(self._loop.residency.wake)

    async def begin_check(self) -> None:
        """`end_check` must follow, even if this raises."""
        await self._turn.acquire()
        await self._on_thread(partial(self._loop.residency.borrow, Resident.EVERYTHING))

    async def end_check(self) -> None:
        try:
            await self._on_thread(self._loop.residency.give_back)
        finally:
            self._turn.release()


class AwakeForCheck:
    """A `Staged` whose check can run on a sleeping worker."""

    def __init__(self, staged: Staged, sleep: Sleep) -> None:
        self._staged = staged
        self._sleep = sleep
        self._checking = False

    async def apply(self, checker: Hashable | None) -> None:
        if checker is not None:
            self._checking = True
            await self._sleep.begin_check()
        await self._staged.apply(checker)

    async def revert(self) -> None:
        await self._staged.revert()

    async def close(self) -> None:
        try:
            await self._staged.close()
        finally:
            if self._checking:
                await self._sleep.end_check()
