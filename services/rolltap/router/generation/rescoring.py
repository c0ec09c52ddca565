"""Recomputes a finished rollout's activations, by scoring its tokens on a capturing worker with the same weights."""

import asyncio
import time
from dataclasses import replace
from typing import Protocol

from rolltap._wire.chunks import ABORT, Chunk
from rolltap._wire.errors import RolltapError
from rolltap.router.config import RouterConfig
from rolltap.router.engines.base import Job
from rolltap.router.fleet.placement import Placement, WaitingJob
from rolltap.router.fleet.worker import Worker

# How many seconds a rollout waits for a worker that has the right weights but is down.
_PATIENCE = 60


class Scored(Protocol):
    """The rollout that is scored."""

    request_id: str

    async def before_attempt(self) -> None: ...

    def begin_attempt(self, worker: Worker) -> int:
        """Returns the attempt's number."""


class Rescorer:
    def __init__(self, placement: Placement, config: RouterConfig) -> None:
        self._placement = placement
        self._config = config
        # Only one rollout queues at a time, or the placement would scan the whole backlog at every change.
        self._turn = asyncio.Lock()

    async def score(self, job: Job, rollout: Scored, version: str, left: Worker | None) -> Worker:
        """Scores a rollout on the weights `version`, with retries, and returns the worker that did it.

        `left` is the worker that the rollout last ran on. Raises RolltapError when it gives up.
        """
        since, failures = time.monotonic(), 0
        while True:
            await rollout.before_attempt()
            scoring = _Scoring(replace(job, weight_version=version), rollout)
            try:
                async with self._turn:
                    await self._placement.place(
                        WaitingJob(job.request, job.prompt, 1, scoring.start, left, since, version)
                    )
                return await scoring.ended
            except RolltapError as failure:
                if scoring.worker and failure.reason == "STOPPING":
                    left, since = scoring.worker, time.monotonic()
                    left.note_stopping()
                elif scoring.worker:
                    left, since, failures = scoring.worker, time.monotonic(), failures + 1
                    if failures >= self._config.max_attempts:
                        raise
                elif time.monotonic() > since + _PATIENCE or not self._may_return(job, version):
                    raise
            finally:
                scoring.stop()
                if scoring.worker:
                    self._placement.note_change(scoring.worker)
            if not scoring.worker:
                await asyncio.sleep(self._config.health_interval)

    def _may_return(self, job: Job, version: str) -> bool:
        self._placement.first_able(job.request)
        return any(worker.stamp(job.request.adapter) == version for worker in self._placement.able(job.request))


class _Scoring:
    """One attempt at scoring. An engine sees it as a rollout, but its chunks are discarded."""

    sample_index = 0
    captured = True

    def __init__(self, job: Job, rollout: Scored) -> None:
        self.request_id = rollout.request_id
        self.worker: Worker | None = None
        self.ended: asyncio.Future[Worker] = asyncio.get_running_loop().create_future()
        self._job = job
        self._rollout = rollout

    def start(self, worker: Worker) -> None:
        self.worker = worker
        worker.engine.submit(replace(self._job, rollouts=[self], attempt=self._rollout.begin_attempt(worker)))

    def stop(self) -> None:
        if self.worker:
            self.worker.engine.cancel(self)

    def receive(self, chunk: Chunk) -> None:
        if chunk.finish_reason == ABORT:
            self.fail(RolltapError("its scoring was aborted"))
        elif chunk.finish_reason and self.worker and not self.ended.done():
            self.ended.set_result(self.worker)

    def fail(self, failure: RolltapError) -> None:
        if not self.ended.done():
            self.ended.set_exception(failure)

    def leave(self) -> None:
        """Does nothing: a scoring is short, so it finishes on a draining worker."""
