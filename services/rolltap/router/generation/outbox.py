"""Holds a call's unread chunks. Engines never wait to add one, so a slow reader delays no other call."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap._wire.chunks import Chunk

# A chunk's arrays are views that keep the worker's whole message in memory, other calls' data included. Once the reader
# is this many seconds behind, new chunks are copied, so that the counted bytes match the memory in use.
_COPY_AFTER = 0.5


@dataclass(slots=True)
class _Message:
    """Chunks that fit in one reply together, or a single chunk that is larger than a reply."""

    chunks: list[Chunk]
    nbytes: int
    since: float


class Outbox:
    def __init__(self, limit_mb: int) -> None:
        self._limit = limit_mb * MIB
        self._messages: deque[_Message] = deque()
        self._bytes = 0
        self._ended = False
        self._failure: Exception | None = None
        self._changed = asyncio.Event()
        self._taken = asyncio.Event()

    def put(self, chunk: Chunk) -> None:
        """Adds a chunk. Raises SLOW_READER if the unread bytes are over the limit."""
        if self._bytes > self._limit:
            message = f"over {self._limit // MIB} MiB of output is unread (--max-unread-mb): read the stream faster"
            raise errors.error("SLOW_READER", message)
        messages, now, size = self._messages, time.monotonic(), chunk.nbytes
        if not messages:
            self._changed.set()
        elif now - messages[0].since > _COPY_AFTER:
            chunk = chunk.copy()
        if messages and (last := messages[-1]).nbytes + size <= MAX_REPLY_BYTES:
            last.chunks.append(chunk)
            last.nbytes += size
        else:
            messages.append(_Message([chunk], size, now))
        self._bytes += size

    def end(self, failure: Exception | None = None) -> None:
        """Ends the call. The reader gets the chunks that remain, and then the first failure, if there was one."""
        self._ended, self._failure = True, self._failure or failure
        self._changed.set()

    async def take(self) -> list[Chunk]:
        """Waits for the next reply's chunks. Returns an empty list when the call has ended."""
        while not self._messages and not self._ended:
            self._changed.clear()
            await self._changed.wait()
        if not self._messages:
            if self._failure:
                raise self._failure
            return []
        message = self._messages.popleft()
        self._bytes -= message.nbytes
        self._taken.set()
        return message.chunks

    async def wait_for_reader(self) -> None:
        """Waits while over an eighth of the limit is unread, so that a slow reader delays the call's next prompts."""
        while self._bytes > self._limit // 8:
            self._taken.clear()
            await self._taken.wait()
