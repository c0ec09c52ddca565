"""Runs one call: sends its prompts to workers, moves a rollout whose worker fails, and gathers the chunks."""

import asyncio
import hashlib
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire import hooks
from rolltap._wire.chunks import ABORT, LENGTH, Chunk
from rolltap._wire.errors import RolltapError
from rolltap._wire.ids import new_id
from rolltap._wire.output_arrays import Axis, empty_arrays, output_schema
from rolltap.router.config import RouterConfig
from rolltap.router.engines.base import MOVABLE, Job
from rolltap.router.fleet.placement import Placement, WaitingJob
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation.call_monitor import CallMonitor
from rolltap.router.generation.outbox import Outbox
from rolltap.router.generation.record_spool import Entry
from rolltap.router.generation.recorder import Recorder, Recording
from rolltap.router.generation.reply_checks import ReplyShapes
from rolltap.router.generation.rollout import RoutedRollout
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.request import Prompt, Request, seconds_to_explain
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.serving.process.tasks import Tasks
from rolltap.v1.worker_pb2 import DescribeResponse

# The most samples of one prompt that go to a worker as one job. The samples of a job share a prefill.
_GROUP = 256
_LIKELY_TOKENS = 4096  # in a rollout without max_tokens
_TOKENS_AT_A_TIME = 1 << 17  # after submitting this many prompt tokens, a call lets other calls run


class Dispatch:
    def __init__(
        self,
        request: Request,
        placement: Placement,
        vocabulary: Vocabulary,
        recorder: Recorder | None,
        config: RouterConfig,
        monitor: CallMonitor,
    ) -> None:
        """A request with capture needs a `recorder`."""
        self.began_ns = time.time_ns()
        self._request = request
        self._placement = placement
        self._vocabulary = vocabulary
        self._recorder = recorder
        self._monitor = monitor
        self._max_attempts = config.max_attempts
        self._outbox = Outbox(config.max_unread_mb)
        able = placement.first_able(request)
        self._description = able.description if able else DescribeResponse()
        # Groups of samples that have not been dispatched.
        self._groups: Iterator[tuple[Request, Prompt, range]] = iter(())
        self._running: dict[RoutedRollout, Recording | None] = {}
        # By the index of a rollout that has ended: what must be safe before its last chunk goes out.
        self._spooled: dict[int, list[Entry]] = {}
        self._unfinished = 0
        self._records = False  # whether any rollout has a Recording
        self._tasks = Tasks(self._outbox.end)  # a dead task fails the call

    async def run(
        self, prompts: Sequence[Prompt], register: set["Dispatch"], budget: MemoryBudget
    ) -> AsyncGenerator[list[Chunk], None]:
        """Yields the call's chunks, a message's worth at a time. The call stays in `register`, where aborts find it."""
        n = self._request.n
        self._unfinished = len(prompts) * n
        numbered = _counting_repeats(prompts, n) if self._request.sampling.HasField("seed") else prompts
        self._groups = (
            (request, prompt, range(place * n + first, place * n + min(first + _GROUP, n)))
            for place, (prompt, request) in enumerate(zip(numbered, map(self._request_for, prompts), strict=True))
            for first in range(0, n, _GROUP)
        )
        register.add(self)
        unread = self._outbox.metered(budget, self.fail)
        self._tasks.start(self._dispatch(budget))
        deadline, loop = self._request.deadline, asyncio.get_running_loop()
        timer = None if deadline is None else loop.call_later(seconds_to_explain(deadline), self._fail_if_paused)
        try:
            while chunks := await self._outbox.take():
                if self._recorder and self._spooled:
                    ended = (self._spooled.pop(chunk.index, ()) for chunk in chunks if chunk.finish_reason)
                    await self._recorder.spool.until_safe(chain.from_iterable(ended))
                yield chunks
        finally:
            if timer:
                timer.cancel()
            register.remove(self)
            unread.close()
            self._stop()

    def abort(self, request_ids: Collection[str]) -> None:
        if self._request.alias in request_ids:
            self.abort_all()
            return
        for rollout in [rollout for rollout in self._running if rollout.request_id in request_ids]:
            rollout.abort()

    def abort_all(self) -> None:
        self._tasks.cancel()
        for rollout in list(self._running):
            rollout.abort()
        self._tasks.start(self._abort_the_rest())

    def deliver(self, rollout: RoutedRollout, chunk: Chunk) -> None:
        if rollout not in self._running:
            return
        # A rollout with no tokens still gets every array that was asked for, empty.
        if chunk.finish_reason and "token_ids" not in chunk.arrays:
            chunk.arrays |= empty_arrays(output_schema(rollout.outputs, self._description))
        try:
            self._outbox.put(chunk)
        except RolltapError as failure:
            self.fail(failure)
            return
        self._monitor.add(rollout, chunk)
        if recording := self._running[rollout]:
            recording.add(chunk)
        if chunk.finish_reason:
            self._monitor.end(rollout, chunk, None)
            self._retire(rollout)
            self._unfinished -= 1
            if not self._unfinished:
                self._outbox.end()

    def deliver_usual(self, rollout: RoutedRollout, chunk: Chunk, tokens: int) -> None:
        if not self._unfinished:
            return
        try:
            self._outbox.put(chunk)
        except RolltapError as failure:
            self.fail(failure)
            return
        rollout.output_tokens += tokens
        self._monitor.metrics.output_tokens += tokens
        if self._records and (recording := self._running[rollout]):
            recording.add(chunk)

    def fail(self, failure: Exception) -> None:
        """Stops every rollout, and ends the call with `failure` once the caller has read the earlier chunks."""
        if self._unfinished:
            self._outbox.end(failure)
            self._stop(failure)

    def can_move(self, request: Request) -> bool:
        return self._placement.has_destination(request)

    def move(self, rollout: RoutedRollout, left: Worker, failure: RolltapError | None) -> None:
        """Continues a rollout that has left its worker, or fails the call if the rollout cannot go on."""
        self._placement.note_change(left)
        if rollout not in self._running:
            return
        self._monitor.leave(rollout, failure)
        if failure and failure.reason in ("INTERNAL", "WORKER_LOST") and left.engine.connected:
            left.note_failure(self.began_ns, rollout.attempt_began)
        if failure and (failure.reason not in MOVABLE or rollout.failures >= self._max_attempts):
            self.fail(failure)
        elif rollout.is_whole(self._placement.model.context_length):
            rollout.end(LENGTH)
        else:
            self._tasks.start(self._resume(rollout, left, failure))

    def _fail_if_paused(self) -> None:
        """Just before the call's deadline, fails it with an error that names the pause, if a pause is holding it."""
        pause = self._placement.pause
        if pause.paused and (pause.suspends_rollouts or any(rollout.worker is None for rollout in self._running)):
            self.fail(pause.deadline_error())

    def _request_for(self, prompt: Prompt) -> Request:
        """The request for one prompt. It has no capture unless the prompt falls in the captured fraction."""
        request = prompt.request or self._request
        if request.capture is None or hooks.is_chosen(request.capture, prompt.lineage.session_id or new_id()):
            return request
        return request.uncaptured

    async def _dispatch(self, budget: MemoryBudget) -> None:
        try:
            if self._request.weight_pin:
                await self._placement.refresh()
            if self._request.unknown_name:
                await self._placement.adapters.confirm_unknown(self._request.unknown_name)
            unbroken, first_id = 0, ""
            for request, prompt, indices in self._groups:
                rollouts = self._new_rollouts(request, prompt, indices)
                if indices.start % request.n == 0:
                    first_id = rollouts[0].request_id
                await self._outbox.wait_for_reader()
                if budget.full:
                    await budget.wait_unless_small(len(indices) * _likely_bytes(request, prompt, self._description))
                if self._recorder and self._recorder.wants(request):
                    await self._recorder.wait_for_room(request)
                    self._recorder.send_links(request, prompt, rollouts)
                # Check the queue's limit again, since calls that arrive together all pass the first check.
                if indices.start == 0:
                    self._placement.admit(request)
                with self._monitor.queued(rollouts):
                    start = partial(self._start, request, prompt, rollouts, first_id)
                    await self._placement.place(WaitingJob(request, prompt, len(rollouts), start))
                if (unbroken := unbroken + len(prompt.token_ids)) > _TOKENS_AT_A_TIME:
                    unbroken = 0
                    await asyncio.sleep(0)
        except Exception as failure:
            self.fail(failure)

    async def _abort_the_rest(self) -> None:
        """Ends the rollouts that were never dispatched, as fast as the caller reads their last chunks."""
        await self._outbox.wait_for_reader()
        for request, prompt, indices in self._groups:
            for rollout in self._new_rollouts(request, prompt, indices):
                rollout.end(ABORT)
            await self._outbox.wait_for_reader()

    def _new_rollouts(self, request: Request, prompt: Prompt, indices: range) -> list[RoutedRollout]:
        rollouts = [RoutedRollout(self, request, index, prompt, self._vocabulary) for index in indices]
        self._running |= dict.fromkeys(rollouts)
        self._monitor.expect(rollouts, prompt)
        return rollouts

    def _start(
        self, request: Request, prompt: Prompt, rollouts: Sequence[RoutedRollout], first_id: str, worker: Worker
    ) -> None:
        """`first_id` is the request id of the prompt's first sample, which may be in an earlier job."""
        now = Timestamp()
        now.FromMicroseconds(time.time_ns() // 1000)
        if pin := request.weight_pin:
            pin.stamp = worker.stamp(request.adapter)
        job = Job(request, prompt, rollouts, now, weight_version=pin.stamp if pin else None)
        job = self._monitor.attempt(job, rollouts, worker.url)
        shapes, alone = ReplyShapes(request, worker.description), replace(job, rollouts=())
        for rollout in rollouts:
            rollout.begin(alone, worker, shapes)
        if self._recorder and self._recorder.wants(request):
            self._records = True
            self._running.update(zip(rollouts, self._recorder.begin(job, worker, first_id), strict=True))
        worker.submit(job)

    async def _resume(self, rollout: RoutedRollout, left: Worker, cause: RolltapError | None) -> None:
        rest = rollout.continuation()

        def start(worker: Worker) -> None:
            if rollout in self._running:
                self._monitor.move(rollout, worker.url, cause)
                job = self._monitor.attempt(rest, [rollout], worker.url)
                rollout.begin(replace(job, rollouts=()), worker, ReplyShapes(job.request, worker.description))
                if recording := self._running[rollout]:
                    recording.move(
                        worker, max(job.recomputed_end, len(job.prompt.token_ids) - job.request.resumed_tokens)
                    )
                worker.submit(job)

        try:
            with self._monitor.queued([rollout]):
                await self._placement.place(WaitingJob(rest.request, rest.prompt, 1, start, left))
        except Exception as failure:
            if rollout in self._running:
                other_weights = isinstance(failure, RolltapError) and failure.reason in ("OTHER_WEIGHTS", "NOT_FOUND")
                self.fail(failure if other_weights else cause or failure)

    def _retire(self, rollout: RoutedRollout) -> None:
        """Frees a rollout's place on its worker, and sends its record to telemetry."""
        if rollout.worker:
            rollout.worker.engine.cancel(rollout)
            self._placement.note_change(rollout.worker)
        if recording := self._running.pop(rollout):
            self._spooled[rollout.index] = recording.send()

    def _stop(self, failure: Exception | None = None) -> None:
        self._unfinished = 0
        self._groups = iter(())
        self._tasks.cancel()
        for rollout in list(self._running):
            self._monitor.end(rollout, None, failure)
            self._retire(rollout)


def _likely_bytes(request: Request, prompt: Prompt, worker: DescribeResponse) -> int:
    """A rough size of one rollout's output."""
    tokens = (request.sampling.max_tokens or _LIKELY_TOKENS) if prompt.scored is None else len(prompt.scored)
    passes = tokens + len(prompt.token_ids) - request.outputs.routed_experts_start
    return sum(
        kind.dtype.itemsize * math.prod(row_shape) * (passes if kind.axis is Axis.PASS else tokens)
        for kind, row_shape in output_schema(request.outputs, worker).values()
    )


def _counting_repeats(prompts: Sequence[Prompt], n: int) -> Iterator[Prompt]:
    """Sets `first_sample`, so that a prompt that is given twice under one seed does not get the same samples twice.

    A prompt with its own options has its own seed, and starts at sample 0.
    """
    samples: Counter[bytes] = Counter()
    for prompt in prompts:
        if prompt.request:
            yield prompt
            continue
        key = hashlib.blake2b(prompt.token_ids.tobytes(), digest_size=16).digest()
        yield replace(prompt, first_sample=samples[key])
        samples[key] += n
