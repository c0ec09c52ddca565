"""Puts the fleet to sleep and wakes it. A sleep is a pause, after which the workers free their devices' memory.

Workers fall asleep and wake under the update lease, because a stock server must do neither while it loads weights.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from rolltap._wire.errors import RolltapError, from_message, unsupported
from rolltap.router.control.lease import Lease
from rolltap.router.control.pauses import Pauses
from rolltap.router.control.worker_calls import call_workers, some_succeeded
from rolltap.router.fleet.members import Members, unlist
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fleet.worker import Worker
from rolltap.v1.fleet_pb2 import PAUSE_MODE_KEEP, PauseMode, WorkerResult
from rolltap.v1.fleet_store_pb2 import StoredFleet

T = TypeVar("T")

_POLL_SECONDS, _RETRY_SECONDS = 0.2, 2.0


class Sleeps:
    def __init__(self, members: Members, shared: SharedState, pauses: Pauses) -> None:
        self._members = members
        self._shared = shared
        self._pauses = pauses

    async def sleep(self, mode: PauseMode, caller: str, deadline: float | None) -> list[WorkerResult]:
        """Undoes the sleep if it raises or is cancelled, as `Pauses.pause` does."""
        await self._shared.refresh()
        for worker in self._members.workers.values():
            if not worker.problem:
                _check_able(worker)

        async def release_all() -> list[WorkerResult]:
            return await self._release(list(self._members.workers.values()))

        return await self._pauses.pause(mode, caller, deadline, lambda: self._leased(release_all))

    async def wake(self) -> list[WorkerResult]:
        async def wake() -> list[WorkerResult]:
            sleepers = self._shared.state.sleepers
            # A worker's own word counts too, since the store may have been reset during its sleep.
            workers = [w for w in self._members.workers.values() if w.url in sleepers or w.description.asleep]
            results = some_succeeded(await self._restore(workers))
            if workers or any(pause.sleep for pause in self._shared.state.pauses):
                await self._pauses.end(sleeps=True)
            return results

        return await self._leased(wake)

    async def follow(self) -> NoReturn:
        """Puts to sleep the workers that join or restart during a sleep, and wakes those that were left asleep."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for worker in self._members.workers.values():
                if worker.url not in self._shared.state.sleepers:  # another replica may have woken it
                    worker.wake_failure = None
            if (self._still_awake() or self._still_asleep()) and not self._shared.updating:
                with suppress(RolltapError):  # the store is down
                    lease = Lease(self._shared)
                    if await lease.try_for_upkeep():
                        await lease.hold(self._mend())
                await asyncio.sleep(_RETRY_SECONDS)

    async def _mend(self) -> None:
        await asyncio.gather(*map(self._members.check, self._still_awake()))
        await self._release(self._still_awake())
        await self._restore(self._still_asleep())

    def _still_awake(self) -> list[Worker]:
        state = self._shared.state
        return [
            worker
            for worker in (self._members.workers.values() if self._shared.asleep else ())
            if not (worker.problem or worker.description.sleep_refusal)
            and not (worker.url in state.sleepers and worker.description.paused)
        ]

    def _still_asleep(self) -> list[Worker]:
        state = self._shared.state
        if any(pause.sleep for pause in state.pauses):
            return []
        return [each for each in self._members.workers.values() if each.url in state.sleepers and not each.problem]

    async def _release(self, workers: Sequence[Worker]) -> list[WorkerResult]:
        def note(state: StoredFleet) -> None:
            urls = (worker.url for worker in workers if not worker.description.sleep_refusal)
            state.sleepers[:] = sorted({*state.sleepers, *urls} & self._members.workers.keys())

        async def release(worker: Worker) -> None:
            _check_able(worker)
            if not worker.description.paused:
                await worker.engine.pause(PAUSE_MODE_KEEP)
            await worker.engine.sleep()

        await self._shared.change(note)  # first, so that they are woken even if this router dies
        return await call_workers(self._members, workers, release)

    async def _restore(self, workers: Sequence[Worker]) -> list[WorkerResult]:
        results = await call_workers(self._members, workers, lambda worker: worker.engine.wake())
        for worker, result in zip(workers, results, strict=True):
            worker.wake_failure = str(from_message(result.error)) if result.HasField("error") else None
        woken = [worker.url for worker in workers if not worker.wake_failure]
        await self._shared.change(lambda state: unlist(woken, state.sleepers))
        return results

    async def _leased(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        lease = Lease(self._shared)
        await lease.wait_for_upkeep()
        return await lease.hold(work())


def _check_able(worker: Worker) -> None:
    if refusal := worker.description.sleep_refusal:
        raise unsupported("sleep", f"{worker.url} cannot sleep: {refusal}")
