"""Holds a call's unread chunks. Engines never wait to add one, so a slow reader delays no other call."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap._wire.chunks import Chunk
from rolltap.serving.process.call_memory import call_account
from rolltap.serving.process.memory_budget import Account, MemoryBudget

# A chunk's arrays are views that keep the worker's whole message in memory, other calls' data included. Once the reader
# is this many seconds behind, new chunks are copied, so that the counted bytes match the memory in use.
_COPY_AFTER = 0.5
# The memory budget hears of unread bytes in steps of this size, so that a reader who keeps up costs it nothing.
_BUDGET_STEP = 256 * 1024


def _in_memory(nbytes: int) -> int:
    """Unread arrays take about a fifth more than their bytes, in Python's objects and the allocator's gaps."""
    return nbytes + nbytes // 5


@dataclass(slots=True)
class _Message:
    """Chunks that fit in one reply together, or a single chunk that is larger than a reply."""

    chunks: list[Chunk]
    nbytes: int
    since: float
    shared_bytes: int = 0  # the part of `nbytes` that other rollouts' chunks account for in memory


class Outbox:
    _account: Account  # `metered` sets these two
    _loop: asyncio.AbstractEventLoop

    def __init__(self, limit_mb: int) -> None:
        self._limit = limit_mb * MIB
        self._messages: deque[_Message] = deque()
        self._bytes = 0
        self._in_hand = 0  # the size of the last chunk taken, if the reader holds it for the length of several replies
        self._ended = False
        self._failure: Exception | None = None
        self._dropped: errors.RolltapError | None = None
        # The reader waits on a bare future. An Event would look the loop up, with a system call, at every step.
        self._reader: asyncio.Future[None] | None = None
        self._taken = asyncio.Event()

    def metered(self, budget: MemoryBudget, stop: Callable[[Exception], None]) -> Account:
        """Counts the unread bytes until the account is closed. If the budget drops the call, `stop` is called soon."""

        def drop(failure: errors.RolltapError) -> None:
            self._messages.clear()
            self._bytes = 0
            self._dropped = failure
            self.end(failure)
            self._loop.call_soon(stop, failure)  # not at once, since a `put` may be under way

        self._account, self._loop = budget.account(drop), asyncio.get_running_loop()
        self._account.pair_with(call_account.get())
        return self._account

    def put(self, chunk: Chunk) -> None:
        """Adds a chunk. Raises SLOW_READER if the unread bytes are over the limit, or the budget's error."""
        if self._dropped:
            raise self._dropped
        if self._bytes > self._limit:
            message = f"over {self._limit // MIB} MiB of output is unread (--max-unread-mb): read the stream faster"
            raise errors.error("SLOW_READER", message)
        messages, now, size = self._messages, time.monotonic(), chunk.nbytes
        if not messages:
            self._wake_reader()
            self._account.stalled_since = now
        elif now - messages[0].since > _COPY_AFTER:
            chunk = chunk.copy()
        if messages and (last := messages[-1]).nbytes + size <= MAX_REPLY_BYTES:
            last.chunks.append(chunk)
            last.nbytes += size
        else:
            messages.append(_Message([chunk], size, now))
        if chunk.sharers > 1:
            messages[-1].shared_bytes += size - size // chunk.sharers
            size //= chunk.sharers
        self._bytes += size
        if (uncounted := _in_memory(self._bytes) - self._account.nbytes) > _BUDGET_STEP:
            self._account.charge(uncounted)

    def end(self, failure: Exception | None = None) -> None:
        """Ends the call. The reader gets the chunks that remain, and then the first failure, if there was one."""
        self._ended, self._failure = True, self._failure or failure
        self._wake_reader()

    async def take(self) -> list[Chunk]:
        """Waits for the next reply's chunks. Returns an empty list when the call has ended."""
        if self._in_hand:
            call_account.get().release(self._in_hand)
            self._in_hand = 0
        while not self._messages and not self._ended:
            self._reader = self._loop.create_future()
            await self._reader
        if not self._messages:
            if self._failure:
                raise self._failure
            return []
        message = self._messages.popleft()
        self._bytes -= message.nbytes - message.shared_bytes
        self._account.stalled_since = time.monotonic() if self._messages else None
        if (freed := self._account.nbytes - _in_memory(self._bytes)) > 0:
            self._account.release(freed)
        if message.nbytes > MAX_REPLY_BYTES:
            self._in_hand = message.nbytes
            call_account.get().charge(message.nbytes)
        self._taken.set()
        return message.chunks

    async def wait_for_reader(self) -> None:
        """Waits while over an eighth of the limit is unread, so that a slow reader delays the call's next prompts."""
        while self._bytes > self._limit // 8:
            self._taken.clear()
            await self._taken.wait()

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
