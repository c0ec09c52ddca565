"""Sends new weights to every worker, and stores their version for every replica."""

import asyncio
from collections.abc import AsyncIterator

from rolltap._wire import errors
from rolltap.router.control.lease import is_leased, renew_lease, while_leased
from rolltap.router.control.worker_calls import call_worker, finish_backlog
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation.recorder import Recorder
from rolltap.serving.model.checkpoints import TokenizerCheck
from rolltap.v1.fleet_pb2 import WeightsPart, WeightsSource, WorkerResult
from rolltap.v1.fleet_store_pb2 import StoredFleet

MAX_VERSION_BYTES = 128
_PARTS_AHEAD = 4  # the most parts that are queued for one worker


class WeightUpdates:
    def __init__(
        self, members: Members, shared: SharedState, recorder: Recorder | None, tokenizer_check: TokenizerCheck
    ) -> None:
        self._members = members
        self._shared = shared
        self._recorder = recorder
        self._tokenizer_check = tokenizer_check

    async def update(self, source: WeightsSource, parts: AsyncIterator[WeightsPart]) -> list[WorkerResult]:
        if not 1 <= len(source.version.encode()) <= MAX_VERSION_BYTES:
            raise errors.invalid("version", f"must be 1 to {MAX_VERSION_BYTES} bytes")
        if source.folder:
            await self._check_folder(source.folder)
        previous = ""

        def begin(state: StoredFleet) -> None:
            nonlocal previous
            if is_leased(state):
                raise errors.error("UPDATE_UNDER_WAY", f"the update to {state.weight_version!r} has not ended")
            previous, state.weight_version = state.weight_version, source.version
            renew_lease(state)

        async def send() -> list[WorkerResult]:
            results = await self._send_weights(source, parts)
            if _was_refused(results):
                await self._shared.change(lambda state: setattr(state, "weight_version", previous))
            return results

        await finish_backlog(self._recorder, self._shared)
        await self._shared.change(begin)
        return await while_leased(self._shared, send())

    async def _check_folder(self, folder: str) -> None:
        """Refuses another model's folder before any worker loads it, if the router can read the folder."""
        await asyncio.to_thread(self._tokenizer_check.check, folder)
        for worker in list(self._members.workers.values()):
            await worker.engine.check_folder(folder)

    async def _send_weights(self, source: WeightsSource, parts: AsyncIterator[WeightsPart]) -> list[WorkerResult]:
        """Each part goes to every worker at the pace of the slowest, so the router never holds all the weights."""
        workers = list(self._members.workers.values())
        queues: dict[Worker, asyncio.Queue[WeightsPart | None]] = {w: asyncio.Queue(_PARTS_AHEAD) for w in workers}

        async def feed(queue: asyncio.Queue[WeightsPart | None]) -> AsyncIterator[WeightsPart]:
            while (part := await queue.get()) is not None:
                yield part

        async def update(worker: Worker) -> WorkerResult:
            try:
                result = await call_worker(
                    self._members, worker, lambda _: worker.engine.update_weights(source, feed(queues[worker]))
                )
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


def _was_refused(results: list[WorkerResult]) -> bool:
    """Whether no worker took the update, and at least one refused it as unfit for its model or engine."""
    reasons = [errors.from_message(result.error).reason for result in results if result.HasField("error")]
    return len(reasons) == len(results) and "UNSUPPORTED_FIELD" in reasons
