"""A call's unread chunks. Engines never wait for it, so a slow reader stalls nobody else."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap._wire.chunks import Chunk

# A chunk's arrays keep alive the whole message that they came in, with other calls' data. Once the reader is this
# many seconds behind, chunks are copied, so that what is counted is what is held.
_COPY_AFTER = 0.5


@dataclass(slots=True)
class _Message:
    """Chunks that fit one message, or a single larger one."""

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
        """Raises SLOW_READER past the limit."""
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
        """The reader still gets what is here, and then the failure."""
        self._ended, self._failure = True, self._failure or failure
        self._changed.set()

    async def take(self) -> list[Chunk]:
        """The next message's chunks, or nothing at the end."""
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
        """Holds back a call's next prompts while its reader is well behind."""
        while self._bytes > self._limit // 8:
            self._taken.clear()
            await self._taken.wait()
