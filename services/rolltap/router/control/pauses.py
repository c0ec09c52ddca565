"""Pauses and resumes the fleet, and flushes its prefix caches.

Each Pause or Sleep call has an entry in the shared state, and the fleet is paused while there is any. So a call that
fails takes back only its own entry, and any replica can take back the entry of a router that died during the call.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import TypeAlias

from rolltap._wire.errors import RolltapError, error
from rolltap.router.control.worker_calls import WorkerCall, call_workers, finish_backlog, some_succeeded
from rolltap.router.fleet.heartbeats import beat_seconds
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation.aborts import Aborts
from rolltap.router.generation.recorder import Recorder
from rolltap.router.request import seconds_to_explain
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PauseMode, WorkerResult
from rolltap.v1.fleet_store_pb2 import StoredFleet, StoredPause

log = logging.getLogger(__name__)

MAX_PAUSE_CALLS = 1024
_POLL_SECONDS = 0.2

_PutToSleep: TypeAlias = Callable[[], Awaitable[list[WorkerResult]]]


class Pauses:
    def __init__(self, members: Members, shared: SharedState, aborts: Aborts, recorder: Recorder | None) -> None:
        self._members = members
        self._shared = shared
        self._aborts = aborts
        self._recorder = recorder

    async def pause(
        self, mode: PauseMode, caller: str, deadline: float | None, put_to_sleep: _PutToSleep | None = None
    ) -> list[WorkerResult]:
        """Undoes the pause if it raises or is cancelled. It raises if every worker failed.

        With `put_to_sleep`, which runs once the workers have stopped, the pause is a sleep.
        """
        await self._shared.refresh()
        if self._shared.asleep and mode != PAUSE_MODE_ABORT:  # no rollout can run to its end
            mode = PAUSE_MODE_KEEP
        entry = StoredPause(id=secrets.token_hex(8), mode=mode, caller=caller, sleep=put_to_sleep is not None)
        entry.time.GetCurrentTime()
        try:
            # Giving up early keeps a pause from succeeding after its caller has timed out.
            async with asyncio.timeout(None if deadline is None else seconds_to_explain(deadline)):
                await finish_backlog(self._recorder, self._shared)
                return await self._pause_or_undo(entry, put_to_sleep)
        except TimeoutError:
            advice = 'give it a longer timeout, or use the mode "keep" or "abort", which wait for no rollout'
            raise error("DEADLINE_EXCEEDED", f"the pause ran out of time, and was undone: {advice}") from None

    async def resume(self) -> list[WorkerResult]:
        return await self.end(sleeps=False)

    async def end(self, *, sleeps: bool) -> list[WorkerResult]:
        """Ends every sleep or else every pause, and resumes the workers unless the other kind still holds them."""

        resumed: set[str] = set()

        async def resume(worker: Worker) -> None:
            state = self._shared.state
            if worker.url not in state.sleepers and all(pause.sleep == sleeps for pause in state.pauses):
                await worker.engine.resume()
                resumed.add(worker.url)

        def edit(state: StoredFleet) -> None:
            _keep(state, [pause for pause in state.pauses if pause.sleep != sleeps])
            state.unresumed[:] = [result.url for result in results if result.url not in resumed]

        results = await self._on_all(resume)
        await self._shared.change(edit)
        return results

    async def flush_cache(self) -> list[WorkerResult]:
        async def flush(worker: Worker) -> None:
            if worker.url not in self._shared.state.sleepers:  # a worker that is asleep has no cache
                await worker.engine.flush_cache()

        return await self._on_all(flush)

    async def undo_expired(self) -> None:
        """Undoes the unfinished Pause calls of routers that died, froze or lost the store."""

        def expired(state: StoredFleet) -> list[str]:
            is_alive = self._shared.heartbeats.is_alive
            return [pause.id for pause in state.pauses if not (pause.done or is_alive(pause.id, pause.beat))]

        def edit(state: StoredFleet) -> None:
            if ids := expired(state):
                self._remove(state, ids)

        if expired(self._shared.state):
            with suppress(RolltapError):  # the store is down, and the next call tries again
                await self._shared.change(edit)
                log.warning("a router went silent while it was pausing the fleet, so its pause is undone")

    async def _pause_or_undo(self, entry: StoredPause, put_to_sleep: _PutToSleep | None) -> list[WorkerResult]:
        try:
            await self._shared.change(lambda state: _add(state, entry))
            results = some_succeeded(await self._stop_workers(entry, put_to_sleep))
            await self._shared.change(lambda state: _finish(state, entry.id))
        except BaseException as failure:
            log.warning("the pause by %s is undone: %s", entry.caller, str(failure) or "its call ended first")
            await run_to_end(self._undo(entry))
            raise
        return results

    async def _stop_workers(self, entry: StoredPause, put_to_sleep: _PutToSleep | None) -> list[WorkerResult]:
        """Keeps the entry from expiring meanwhile, and raises as soon as the entry is gone."""

        def beat(state: StoredFleet) -> None:
            _find(state, entry.id).beat += 1

        async def stop() -> list[WorkerResult]:
            results = await self._on_all(lambda worker: worker.engine.pause(entry.mode))
            if put_to_sleep is None:
                return results
            some_succeeded(results)
            return await put_to_sleep()

        if entry.mode == PAUSE_MODE_ABORT:  # this also reaches the rollouts that still wait in a router's queue
            await self._aborts.publish([], "")
        stopping = asyncio.create_task(stop())
        try:
            next_beat = time.monotonic() + beat_seconds()
            while not (await asyncio.wait([stopping], timeout=_POLL_SECONDS))[0]:
                _find(self._shared.state, entry.id)
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + beat_seconds()
                    with suppress(RolltapError):  # a short outage of the store does not end the pause
                        await self._shared.change(beat)
            return stopping.result()
        finally:
            stopping.cancel()
            await run_to_end(asyncio.gather(stopping, return_exceptions=True))

    async def _undo(self, entry: StoredPause) -> None:
        def edit(state: StoredFleet) -> None:
            # If a resume has removed the entry, this call may still have paused a worker afterwards.
            if state.pauses or not state.paused:
                self._remove(state, [entry.id])

        with suppress(RolltapError):  # if the store is down, the entry expires
            await self._shared.change(edit)

    def _remove(self, state: StoredFleet, ids: Collection[str]) -> None:
        """If no pause is left, every replica's next health check resumes the workers."""
        _keep(state, [pause for pause in state.pauses if pause.id not in ids])
        if not state.paused:
            state.unresumed[:] = sorted({*state.unresumed, *self._members.workers})

    async def _on_all(self, call: WorkerCall) -> list[WorkerResult]:
        await self._shared.refresh()
        return await call_workers(self._members, self._members.workers.values(), call)


def _add(state: StoredFleet, entry: StoredPause) -> None:
    if len(state.pauses) >= MAX_PAUSE_CALLS:
        raise error("OVERLOADED", f"{MAX_PAUSE_CALLS} pause calls are under way", retry_after=1)
    if state.paused and not state.pauses:  # a pause in the store's format 1
        state.pauses.add(done=True)
    state.pauses.append(entry)
    state.paused = True


def _finish(state: StoredFleet, pause_id: str) -> None:
    """Of the earlier calls of its kind that succeeded, only the first is kept, so repeats do not grow the state."""
    own = _find(state, pause_id)
    own.done = True
    repeats = [pause.id for pause in state.pauses if pause.done and pause.sleep == own.sleep][1:]
    _keep(state, [pause for pause in state.pauses if pause.id == pause_id or pause.id not in repeats])


def _find(state: StoredFleet, pause_id: str) -> StoredPause:
    for pause in state.pauses:
        if pause.id == pause_id:
            return pause
    problem = "another caller resumed or woke the fleet, or this router stalled, before every worker had stopped"
    raise error("PAUSE_INTERRUPTED", f"the pause was undone: {problem}")


def _keep(state: StoredFleet, pauses: list[StoredPause]) -> None:
    copies = StoredFleet(pauses=pauses).pauses
    del state.pauses[:]
    state.pauses.extend(copies)
    state.paused = bool(pauses)
