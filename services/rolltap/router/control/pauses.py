"""Pauses and resumes the fleet, and flushes its prefix caches."""

import asyncio

from rolltap.router.control.worker_calls import WorkerCall, call_worker, finish_backlog
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.shared import SharedState
from rolltap.router.generation.aborts import Aborts
from rolltap.router.generation.recorder import Recorder
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PauseMode, WorkerResult
from rolltap.v1.fleet_store_pb2 import StoredFleet


class Pauses:
    def __init__(self, members: Members, shared: SharedState, aborts: Aborts, recorder: Recorder | None) -> None:
        self._members = members
        self._shared = shared
        self._aborts = aborts
        self._recorder = recorder

    async def pause(self, mode: PauseMode) -> list[WorkerResult]:
        await finish_backlog(self._recorder, self._shared)
        await self._shared.change(lambda state: setattr(state, "paused", True))
        if mode == PAUSE_MODE_ABORT:  # this also reaches the rollouts that still wait in a router's queue
            await self._aborts.publish([], "")
        return await self._on_all(lambda worker: worker.engine.pause(mode))

    async def resume(self) -> list[WorkerResult]:
        results = await self._on_all(lambda worker: worker.engine.resume())

        def edit(state: StoredFleet) -> None:
            state.paused = False
            state.unresumed[:] = [result.url for result in results if result.HasField("error")]

        await self._shared.change(edit)
        return results

    async def flush_cache(self) -> list[WorkerResult]:
        return await self._on_all(lambda worker: worker.engine.flush_cache())

    async def _on_all(self, call: WorkerCall) -> list[WorkerResult]:
        await self._shared.refresh()
        workers = list(self._members.workers.values())
        return await asyncio.gather(*(call_worker(self._members, worker, call) for worker in workers))
