"""One router's Serve call: its live rollouts, and the messages that the router has not read yet."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from itertools import chain, zip_longest

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap._wire.chunks import GOES_ON, Chunk, in_messages
from rolltap._wire.codec.worker_steps import pack_shared, pack_step
from rolltap._wire.shared_tensors import SharedArray, SharedArrays, array_of, arrays_in
from rolltap.serving.monitoring.outcomes import CANCELLED, FAILED, FINISHED
from rolltap.serving.process.memory_budget import STALL_SECONDS, MemoryBudget
from rolltap.v1.worker_pb2 import CheckAnswer, DescribeResponse, Failure, ServeResponse, Submission
from rolltap.worker.backend import Backend, Report
from rolltap.worker.rpc.kept_arrays import KeptArrays
from rolltap.worker.rpc.monitor import LiveRollout, WorkerMonitor

# The most bytes of failures that join a message of MAX_REPLY_BYTES of chunks. A key takes up to 10 bytes, so one
# Failure with the most keys still fits.
_FAILURE_BYTES = MIB // 2
_KEYS_PER_FAILURE = 32_768


class ServeStream:
    """Once an eighth of `max_unsent_mb` is unread, the backend starts none of this router's rollouts."""

    def __init__(self, backend: Backend, monitor: WorkerMonitor, budget: MemoryBudget, max_unsent_mb: int) -> None:
        self.live: dict[int, LiveRollout] = {}  # by key
        self._unsent = budget.account(self.fail)
        self.kept = KeptArrays(budget.account(self.fail))
        self._max_unsent = max_unsent_mb * MIB
        self._held = False
        self._backend = backend
        self._monitor = monitor
        self._messages: deque[bytes] = deque()
        self._changed = asyncio.Event()
        self._reading = True
        self._failure: Exception | None = None
        self._farewell: Exception | None = None

    @property
    def broken(self) -> bool:
        return self._failure is not None

    def submit(self, submission: Submission, kept: SharedArrays) -> None:
        """`kept` has the kept arrays that the checked submission names."""
        arrays: dict[bytes, SharedArray] = {}
        for _, tensor in arrays_in(submission.outputs.readouts, submission.edits):
            array = array_of(tensor, kept)
            arrays.setdefault(array.digest, array)
        self._backend.submit(self, submission, arrays)
        self.live.update(self._monitor.begin(submission))
        if arrays:
            self.kept.use((rollout.key for rollout in submission.rollouts), arrays)

    def cancel(self, keys: Iterable[int]) -> None:
        if live := self._still_live(keys):
            self._backend.cancel(self, live)
            self._forget(live, CANCELLED)

    def abort(self, keys: Iterable[int]) -> None:
        if live := self._still_live(keys):
            self._backend.abort(self, live)

    def report(self, report: Report) -> None:
        """Queues a step's output, but not that of rollouts that were cancelled while the step ran."""
        for shared, keys in report.shared:
            if live := self._still_live(keys):
                for piece in chain.from_iterable(in_messages([shared], MAX_REPLY_BYTES)):
                    self._queue(pack_shared(piece, live))
        chunks = [chunk for chunk in report.chunks if chunk.index in self.live]
        for chunk in chunks:
            if chunk.finish_reason != GOES_ON:
                self._forget([chunk.index], FINISHED[chunk.finish_reason])
        failures = [(failure, self._forget(keys, FAILED, failure.reason)) for failure, keys in report.failures.items()]
        self.send(chunks, [(failure, keys) for failure, keys in failures if keys])

    def send(self, chunks: Sequence[Chunk], failures: Iterable[tuple[errors.RolltapError, Sequence[int]]]) -> None:
        parts = list(in_messages(chunks, MAX_REPLY_BYTES))
        # A failure must not arrive before its rollout's chunks, so failures start in the last message with chunks.
        groups = [*([] for _ in parts[1:]), *_in_groups(failures)]
        for part, group in zip_longest(parts, groups):
            self._queue(pack_step(part or (), group or ()))
        self._changed.set()

    def answer_check(self, number: int, description: DescribeResponse | None) -> None:
        self._queue(ServeResponse(check=CheckAnswer(number=number, description=description)).SerializeToString())

    def check_reader(self) -> None:
        """Fails the stream if too much of it is unread, and the router has stopped reading.

        A router that is only slower than the backend keeps its stream, which all its callers share.
        """
        since = self._unsent.stalled_since
        if self._unsent.nbytes > self._max_unsent and since is not None and time.monotonic() - since > STALL_SECONDS:
            problem = f"over {self._max_unsent // MIB} MiB of the worker's stream is unread (--max-unsent-mb)"
            self.fail(errors.error("SLOW_READER", problem))

    def end_of_input(self) -> None:
        self._reading = False
        self._changed.set()

    def end_with(self, failure: Exception) -> None:
        """Ends the call with `failure`, once the router has read what is queued. `fail` discards the queue."""
        self._farewell = failure
        self._changed.set()

    def fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self.close()  # the call would close the stream later, but it may be blocked in a write

    def close(self) -> None:
        """Cancels the live rollouts, and discards the queue and the kept arrays."""
        self.cancel(list(self.live))
        self._messages.clear()
        self._unsent.close()
        self.kept.close()
        self._control_flow()
        self._changed.set()

    async def messages(self) -> AsyncIterator[bytes]:
        """Yields the queued messages, until the router has closed its side and every rollout has ended."""
        while self._failure is None:
            if self._messages:
                self._unsent.release(len(self._messages[0]))
                self._control_flow()
                self._unsent.stalled_since = time.monotonic()
                yield self._messages.popleft()
                self._unsent.stalled_since = None
            elif self._farewell:
                raise self._farewell
            elif self._reading or self.live:
                self._changed.clear()
                await self._changed.wait()
            else:
                return
        raise self._failure

    def _queue(self, message: bytes) -> None:
        if self._failure is None:
            self._messages.append(message)
            self._unsent.charge(len(message))
            self._control_flow()
            self._changed.set()

    def _control_flow(self) -> None:
        if (held := self._unsent.nbytes > self._max_unsent // 8) != self._held:
            self._held = held
            self._backend.hold(self, held)

    def _still_live(self, keys: Iterable[int]) -> list[int]:
        return [key for key in dict.fromkeys(keys) if key in self.live]

    def _forget(self, keys: Iterable[int], outcome: str, reason: str | None = None) -> list[int]:
        """Ends the rollouts among `keys` that are still live, and returns their keys."""
        self._changed.set()
        live = self._still_live(keys)
        for key in live:
            self.kept.finish(key)
            self._monitor.end(self.live.pop(key), self._backend.release(self, key), outcome, reason)
        return live


def _in_groups(failures: Iterable[tuple[errors.RolltapError, Sequence[int]]]) -> Iterator[list[Failure]]:
    group: list[Failure] = []
    size = 0
    for failure, keys in failures:
        for start in range(0, len(keys) or 1, _KEYS_PER_FAILURE):
            message = Failure(keys=keys[start : start + _KEYS_PER_FAILURE], error=errors.to_message(failure))
            if size + message.ByteSize() > _FAILURE_BYTES:
                yield group
                group, size = [], 0
            group.append(message)
            size += message.ByteSize()
    if group:
        yield group
