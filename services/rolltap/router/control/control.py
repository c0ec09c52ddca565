"""Calls that change the fleet. Each stores its state, so that every replica follows, and tells the workers."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import Any

from rolltap._wire import errors
from rolltap.router.fleet.addresses import FORMS, normal_url
from rolltap.router.fleet.members import Members, unlist
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation.aborts import Aborts
from rolltap.router.generation.recorder import Recorder
from rolltap.serving.model.checkpoints import TokenizerCheck
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PauseMode, WeightsPart, WeightsSource, WorkerResult, WorkerStatus
from rolltap.v1.fleet_store_pb2 import StoredFleet

log = logging.getLogger(__name__)

MAX_ADDED_WORKERS = 4096
MAX_VERSION_BYTES = 128
# An update holds the fleet for this many seconds at a time, so that one whose router dies does not hold it for ever.
_LEASE_SECONDS = 20
_PARTS_AHEAD = 4


class Control:
    def __init__(
        self,
        members: Members,
        shared: SharedState,
        aborts: Aborts,
        recorder: Recorder | None,
        tokenizer_check: TokenizerCheck,
    ) -> None:
        self.members = members
        self.shared = shared
        self._aborts = aborts
        self._recorder = recorder
        self._tokenizer_check = tokenizer_check

    async def add(self, given: str) -> WorkerStatus:
        url = _url(given)

        def edit(state: StoredFleet) -> None:
            unlist([url], state.added, state.removed, state.draining)
            if len(state.added) >= MAX_ADDED_WORKERS:
                raise errors.invalid("url", f"{MAX_ADDED_WORKERS} workers have been added already")
            state.added.append(url)

        await self.shared.change(edit)
        worker = self.members.workers[url]
        await self.members.check(worker)
        return worker.status()

    async def drain(self, given: str) -> None:
        url = _url(given)
        await self.shared.refresh()
        if url not in self.members.workers:
            raise errors.error("NOT_FOUND", f"the fleet has no worker {url}", field="url")

        def edit(state: StoredFleet) -> None:
            state.draining[:] = sorted({*state.draining, url})

        await self.shared.change(edit)

    async def remove(self, given: str) -> None:
        url = _url(given)

        def edit(state: StoredFleet) -> None:
            unlist([url], state.added, state.removed, state.draining)
            if url in self.members.configured():
                state.removed.append(url)

        await self.shared.change(edit)

    async def pause(self, mode: PauseMode) -> list[WorkerResult]:
        await self._finish_backlog()
        await self.shared.change(lambda state: setattr(state, "paused", True))
        if mode == PAUSE_MODE_ABORT:  # also those that no worker has yet
            await self._aborts.publish([], "")
        return await self._on_all(lambda worker: worker.engine.pause(mode))

    async def resume(self) -> list[WorkerResult]:
        results = await self._on_all(lambda worker: worker.engine.resume())

        def edit(state: StoredFleet) -> None:
            state.paused = False
            state.unresumed[:] = [result.url for result in results if result.HasField("error")]

        await self.shared.change(edit)
        return results

    async def flush_cache(self) -> list[WorkerResult]:
        return await self._on_all(lambda worker: worker.engine.flush_cache())

    async def update_weights(self, source: WeightsSource, parts: AsyncIterator[WeightsPart]) -> list[WorkerResult]:
        if not 1 <= len(source.version.encode()) <= MAX_VERSION_BYTES:
            raise errors.invalid("version", f"must be 1 to {MAX_VERSION_BYTES} bytes")
        if source.folder:
            await self._check_folder(source.folder)
        previous = ""

        def begin(state: StoredFleet) -> None:
            nonlocal previous
            if state.updating_until.seconds > time.time():
                raise errors.error("UPDATE_UNDER_WAY", f"the update to {state.weight_version!r} has not ended")
            previous, state.weight_version = state.weight_version, source.version
            _renew(state)

        await self._finish_backlog()
        await self.shared.change(begin)
        ended = asyncio.Event()
        lease = asyncio.create_task(self._hold_lease(ended))
        try:
            results = await self._send_weights(source, parts)
            if _was_refused(results):
                await self.shared.change(lambda state: setattr(state, "weight_version", previous))
            return results
        finally:
            ended.set()
            await asyncio.shield(lease)

    async def _check_folder(self, folder: str) -> None:
        """Refuses another model's folder before any worker loads it, if the router can read the folder."""
        await asyncio.to_thread(self._tokenizer_check.check, folder)
        for worker in list(self.members.workers.values()):
            await worker.engine.check_folder(folder)

    async def _finish_backlog(self) -> None:
        """Rollouts that wait for their activations need these weights, and workers that run."""
        if self._recorder and not self.shared.state.paused:
            await self._recorder.finish_backlog()

    async def _hold_lease(self, ended: asyncio.Event) -> None:
        while not ended.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), _LEASE_SECONDS / 4)
            with suppress(errors.RolltapError):  # without the store, the lease runs out by itself
                await self.shared.change(_release if ended.is_set() else _renew)

    async def _send_weights(self, source: WeightsSource, parts: AsyncIterator[WeightsPart]) -> list[WorkerResult]:
        """Each part goes to every worker at the pace of the slowest, so the router never holds the model."""
        workers = list(self.members.workers.values())
        queues: dict[Worker, asyncio.Queue[WeightsPart | None]] = {w: asyncio.Queue(_PARTS_AHEAD) for w in workers}

        async def feed(queue: asyncio.Queue[WeightsPart | None]) -> AsyncIterator[WeightsPart]:
            while (part := await queue.get()) is not None:
                yield part

        async def update(worker: Worker) -> WorkerResult:
            try:
                result = await self._on(worker, lambda _: worker.engine.update_weights(source, feed(queues[worker])))
            finally:
                unread = queues.pop(worker)
                while not unread.empty():
                    unread.get_nowait()
            if not result.HasField("error"):
                worker.forgive()
            return result

        async def offer(part: WeightsPart | None) -> None:
            for worker in workers:
                if worker in queues:
                    await queues[worker].put(part)

        updates = asyncio.gather(*map(update, workers))
        try:
            async for part in parts:
                await offer(part)
            await offer(None)
            return await updates
        finally:
            updates.cancel()

    async def _on_all(self, call: Callable[[Worker], Coroutine[Any, Any, None]]) -> list[WorkerResult]:
        await self.shared.refresh()
        return await asyncio.gather(*(self._on(worker, call) for worker in list(self.members.workers.values())))

    async def _on(self, worker: Worker, call: Callable[[Worker], Coroutine[Any, Any, None]]) -> WorkerResult:
        """A call may rightly take hours, so it is given up only when the worker fails a health check."""
        if worker.problem:  # it may have come back since
            await self.members.check(worker)
        task = None if worker.problem else asyncio.create_task(call(worker))
        try:
            while task and not task.done() and not worker.problem:
                await asyncio.wait([task], timeout=0.2)
            if not (task and task.done()):
                raise errors.error("WORKER_LOST", f"{worker.url} is down: {worker.problem}")
            task.result()
        except errors.RolltapError as failure:
            log.warning("%s failed a call to the fleet: %s", worker.url, failure)
            if failure.reason not in errors.CODES:
                failure = errors.error("WORKER_FAILED", str(failure))
            return WorkerResult(url=worker.url, error=errors.to_message(failure))
        finally:
            if task:
                task.cancel()
        await self.members.check(worker)
        return WorkerResult(url=worker.url)


def _was_refused(results: list[WorkerResult]) -> bool:
    """Whether no worker took an update, and some found it unfit for their model or engine."""
    reasons = [errors.from_message(result.error).reason for result in results if result.HasField("error")]
    return len(reasons) == len(results) and "UNSUPPORTED_FIELD" in reasons


def _renew(state: StoredFleet) -> None:
    state.updating_until.seconds = int(time.time()) + _LEASE_SECONDS


def _release(state: StoredFleet) -> None:
    state.ClearField("updating_until")


def _url(given: str) -> str:
    url = normal_url(given)
    if url is None:
        raise errors.invalid("url", f"give {FORMS}")
    return url
