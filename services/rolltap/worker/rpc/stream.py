"""One router's Serve call: its live rollouts, and the messages that the router has not read yet."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from itertools import zip_longest

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap._wire.chunks import GOES_ON, Chunk, in_messages
from rolltap._wire.codec.worker_steps import pack_step
from rolltap.serving.monitoring.outcomes import CANCELLED, FAILED, FINISHED
from rolltap.v1.worker_pb2 import Failure, Submission
from rolltap.worker.backend import Backend, Report
from rolltap.worker.rpc.monitor import LiveRollout, WorkerMonitor

# The most bytes of failures that join a message of MAX_REPLY_BYTES of chunks. A key takes up to 10 bytes, so one
# Failure with the most keys still fits.
_FAILURE_BYTES = MIB // 2
_KEYS_PER_FAILURE = 32_768


class ServeStream:
    def __init__(self, backend: Backend, monitor: WorkerMonitor) -> None:
        self.live: dict[int, LiveRollout] = {}  # by key
        self.unsent_bytes = 0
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

    def submit(self, submission: Submission) -> None:
        self._backend.submit(self, submission)
        self.live.update(self._monitor.begin(submission))

    def cancel(self, keys: Iterable[int]) -> None:
        if live := self._still_live(keys):
            self._backend.cancel(self, live)
            self._forget(live, CANCELLED)

    def abort(self, keys: Iterable[int]) -> None:
        if live := self._still_live(keys):
            self._backend.abort(self, live)

    def report(self, report: Report) -> None:
        """Queues a step's output, but not that of rollouts that were cancelled while the step ran."""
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
            self._messages.append(pack_step(part or (), group or ()))
            self.unsent_bytes += len(self._messages[-1])
        self._changed.set()

    def end_of_input(self) -> None:
        self._reading = False
        self._changed.set()

    def end_with(self, failure: Exception) -> None:
        """Ends the call with `failure`, once the router has read what is queued. `fail` discards the queue."""
        self._farewell = failure
        self._changed.set()

    def fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self._messages.clear()
        self.unsent_bytes = 0
        self._changed.set()

    async def messages(self) -> AsyncIterator[bytes]:
        """Yields the queued messages, until the router has closed its side and every rollout has ended."""
        while self._failure is None:
            if self._messages:
                self.unsent_bytes -= len(self._messages[0])
                yield self._messages.popleft()
            elif self._farewell:
                raise self._farewell
            elif self._reading or self.live:
                self._changed.clear()
                await self._changed.wait()
            else:
                return
        raise self._failure

    def _still_live(self, keys: Iterable[int]) -> list[int]:
        return [key for key in dict.fromkeys(keys) if key in self.live]

    def _forget(self, keys: Iterable[int], outcome: str, reason: str | None = None) -> list[int]:
        """Ends the rollouts among `keys` that are still live, and returns their keys."""
        self._changed.set()
        live = self._still_live(keys)
        for key in live:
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
