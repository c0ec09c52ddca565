"""A call's unread chunks. Engines never wait for it, so a slow reader stalls nobody else."""

import asyncio
import time
from collections import deque

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap._wire.chunks import Chunk

# A chunk's arrays keep alive the whole message that they came in, with other calls' data. Once the reader is this
# many seconds behind, chunks are copied, so that what is counted is what is held.
_COPY_AFTER = 0.5


class Outbox:
    def __init__(self, limit_mb: int) -> None:
        self._limit = limit_mb * MIB
        self._chunks: deque[tuple[Chunk, int, float]] = deque()  # with its size and its time of arrival
        self._bytes = 0
        self._ended = False
        self._failure: Exception | None = None
        self._changed = asyncio.Event()
        self._taken = asyncio.Event()

    def put(self, chunk: Chunk) -> None:
        """Raises SLOW_READER past the limit."""
        if self._bytes > self._limit:
            message = f"over {self._limit // MIB} MiB of output is unread (--max-unread-mb): read the stream faster"
            raise errors.error("SLOW_READER", message)
        now, size = time.monotonic(), chunk.nbytes
        if not self._chunks:
            self._changed.set()
        elif now - self._chunks[0][2] > _COPY_AFTER:
            chunk = chunk.copy()
        self._chunks.append((chunk, size, now))
        self._bytes += size

    def end(self, failure: Exception | None = None) -> None:
        """The reader still gets what is here, and then the failure."""
        self._ended, self._failure = True, failure
        self._changed.set()

    async def take(self) -> list[Chunk]:
        """Chunks that fit one message, or a single larger one, or nothing at the end."""
        while not self._chunks and not self._ended:
            self._changed.clear()
            await self._changed.wait()
        if self._failure and not self._chunks:
            raise self._failure
        chunks: list[Chunk] = []
        unread, taken = self._chunks, 0
        while unread and (taken + unread[0][1] <= MAX_REPLY_BYTES or not chunks):
            chunk, size, _ = unread.popleft()
            chunks.append(chunk)
            taken += size
        self._bytes -= taken
        self._taken.set()
        return chunks

    async def wait_for_reader(self) -> None:
        """Holds back a call's next prompts while its reader is well behind."""
        while self._bytes > self._limit // 8:
            self._taken.clear()
            await self._taken.wait()
