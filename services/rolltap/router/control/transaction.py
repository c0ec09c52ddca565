"""One update's steps across the workers. No worker serves the new weights until all have staged and checked them."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from rolltap._wire import errors
from rolltap._wire.codec.weight_data import Part
from rolltap.router.control.upload import Upload
from rolltap.router.control.worker_calls import WorkerCall, all_failed, call_worker
from rolltap.router.engines.base import Update
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.worker import Worker
from rolltap.v1.fleet_pb2 import WeightsSource, WorkerResult
from rolltap.v1.fleet_store_pb2 import StoredUpdate


class Transaction:
    """A worker that fails a step leaves the transaction. Each step raises RolltapError if no worker is left."""

    def __init__(
        self, members: Members, source: WeightsSource, previous: StoredUpdate, ranks: Sequence[Worker] = ()
    ) -> None:
        """`ranks` are the workers in a trainer's group. A broadcast needs them all, so staging fails if one does."""
        # A rank may have been removed while the update waited for the lease.
        if gone := [worker.url for worker in ranks if members.workers.get(worker.url) is not worker]:
            raise errors.error("WORKER_FAILED", f"{gone[0]} has left the fleet, and the broadcast needs every rank")
        self.folder_fingerprints: set[bytes] = set()
        self._members = members
        self._together = bool(ranks)
        self._updates: dict[Worker, Update] = {}
        self._results: dict[Worker, WorkerResult] = {}
        for worker in members.workers.values():
            self._results[worker] = WorkerResult(url=worker.url)
            if ranks and worker not in ranks:
                left_out = errors.error("WORKER_FAILED", "it is not in the trainer's group, and will catch up")
                self._results[worker].error.CopyFrom(errors.to_message(left_out))
            else:
                self._updates[worker] = worker.engine.open_update(_source_for(worker, source, ranks), previous)

    @property
    def workers(self) -> list[Worker]:
        """The workers that have not failed."""
        return list(self._updates)

    @property
    def results(self) -> list[WorkerResult]:
        return list(self._results.values())

    async def stage(self, parts: AsyncIterator[Part]) -> None:
        upload = Upload(self.workers)

        async def stage(worker: Worker) -> None:
            if fingerprint := await self._updates[worker].stage(upload.parts(worker)):
                self.folder_fingerprints.add(fingerprint)

        async def follow(worker: Worker) -> None:
            try:
                await self._step(worker, stage)
            finally:
                upload.leave(worker)
            if self._together and (result := self._results[worker]).HasField("error"):
                if _is_refusal(result):  # the workers still take the rest of the broadcast, so the group stays usable
                    await upload.settle()
                raise broadcast_failure(result)

        staging = [asyncio.create_task(follow(worker)) for worker in self.workers]
        sending = asyncio.create_task(upload.send(parts))
        try:
            await asyncio.gather(sending, *staging)
        finally:
            for task in (sending, *staging):
                task.cancel()
            await asyncio.gather(sending, *staging, return_exceptions=True)
        self._require_some()
        # SGLang and vLLM check little, so they must not load what every worker that checks has refused.
        own = [result for worker, result in self._results.items() if worker.engine.stages]
        if not any(worker.engine.stages for worker in self.workers) and any(map(_is_refusal, own)):
            raise all_failed(own)

    async def check(self) -> None:
        await self._on_all(lambda worker: self._updates[worker].check())

    async def commit(self) -> None:
        await self._on_all(lambda worker: self._updates[worker].commit())

    def close(self) -> None:
        """The workers drop whatever they have not committed."""
        for update in self._updates.values():
            update.close()

    async def _on_all(self, call: WorkerCall) -> None:
        await asyncio.gather(*(self._step(worker, call) for worker in self.workers))
        self._require_some()

    async def _step(self, worker: Worker, call: WorkerCall) -> None:
        self._results[worker] = await call_worker(self._members, worker, call)
        if self._results[worker].HasField("error"):
            self._updates.pop(worker).close()

    def _require_some(self) -> None:
        if not self._updates:
            raise all_failed(self.results)


def _source_for(worker: Worker, source: WeightsSource, ranks: Sequence[Worker]) -> WeightsSource:
    if not source.HasField("group"):
        return source
    own = WeightsSource()
    own.CopyFrom(source)
    own.group.rank, own.group.size = 1 + ranks.index(worker), 1 + len(ranks)
    return own


def broadcast_failure(result: WorkerResult) -> errors.RolltapError:
    failure = errors.from_message(result.error)
    reason = failure.reason if _is_refusal(result) else "WORKER_FAILED"
    return errors.error(
        reason, f"the broadcast failed on {result.url}: {failure}", field=failure.field, worker=result.url
    )


def _is_refusal(result: WorkerResult) -> bool:
    return isinstance(errors.from_message(result.error), errors.InvalidRequestError)
