"""One call's life: its prompts go out to the fleet, and its chunks gather for the caller."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from functools import partial

from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.chunks import Chunk
from rolltap._wire.errors import RolltapError
from rolltap.router.engines.base import Job
from rolltap.router.fleet import Fleet, Worker
from rolltap.router.outbox import Outbox
from rolltap.router.records import Recorder, Recording
from rolltap.router.request import Prompt, Request
from rolltap.router.rollout import Rollout
from rolltap.router.vocabulary import Vocabulary

# The most samples of one prompt that go to one worker together. They share a prefill.
_GROUP = 256


class Call:
    def __init__(
        self, request: Request, fleet: Fleet, vocabulary: Vocabulary, outbox: Outbox, recorder: Recorder | None
    ) -> None:
        """Each rollout is recorded if there is a `recorder`."""
        self._request = request
        self._fleet = fleet
        self._vocabulary = vocabulary
        self._outbox = outbox
        self._recorder = recorder
        self._running: dict[Rollout, Recording | None] = {}
        self._unfinished = 0
        self._dispatcher: asyncio.Task[None] | None = None

    async def run(self, prompts: Sequence[Prompt]) -> AsyncGenerator[list[Chunk], None]:
        self._unfinished = len(prompts) * self._request.n
        self._dispatcher = asyncio.create_task(self._dispatch(prompts))
        try:
            while chunks := await self._outbox.take():
                yield chunks
        finally:
            self._stop()

    def deliver(self, rollout: Rollout, chunk: Chunk) -> None:
        try:
            self._outbox.put(chunk)
        except RolltapError as failure:
            self.fail(failure)
            return
        if recording := self._running[rollout]:
            recording.add(chunk)
        if chunk.finish_reason:
            self._retire(rollout)
            self._unfinished -= 1
            if not self._unfinished:
                self._outbox.end()

    def fail(self, failure: Exception) -> None:
        if self._unfinished:
            self._outbox.end(failure)
            self._stop()

    async def _dispatch(self, prompts: Sequence[Prompt]) -> None:
        n = self._request.n
        try:
            for place, prompt in enumerate(prompts):
                for first in range(0, n, _GROUP):
                    indices = range(place * n + first, place * n + min(first + _GROUP, n))
                    await self._outbox.wait_for_reader()
                    if self._recorder:
                        await self._recorder.wait_for_room()
                    await self._fleet.place(self._request, len(indices), partial(self._start, prompt, indices))
        except Exception as failure:
            self.fail(failure)

    def _start(self, prompt: Prompt, indices: range, worker: Worker) -> None:
        rollouts = [Rollout(self, self._request, index, prompt, worker, self._vocabulary) for index in indices]
        now = Timestamp()
        now.GetCurrentTime()
        job = Job(self._request, prompt, rollouts, now)
        for rollout in rollouts:
            self._running[rollout] = self._recorder.begin(job, rollout, worker.engine.url) if self._recorder else None
        worker.engine.submit(job)

    def _retire(self, rollout: Rollout) -> None:
        rollout.engine.cancel(rollout)
        if recording := self._running.pop(rollout):
            recording.send()
        self._fleet.review()

    def _stop(self) -> None:
        self._unfinished = 0
        if self._dispatcher:
            self._dispatcher.cancel()
        for rollout in list(self._running):
            self._retire(rollout)
