"""Reads a caller's stream of weights once, and passes it on to every worker."""

import asyncio
from collections.abc import AsyncIterator, Collection, Hashable, Iterator

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap.v1.fleet_pb2 import WeightsPart

_PARTS_AHEAD = 2  # the most parts that are queued for one worker
# Each worker's stream copies the part that it is writing. Parts are cut so that all those copies take about this much.
_COPIES_BYTES = 8 * MIB
_MIN_PART_BYTES = MIB // 16


class Upload:
    """Each part goes to every reader at the pace of the slowest, so the router never holds all the weights."""

    def __init__(self, readers: Collection[Hashable]) -> None:
        self._queues: dict[Hashable, asyncio.Queue[WeightsPart]] = {
            each: asyncio.Queue(_PARTS_AHEAD) for each in readers
        }
        self._part_bytes = min(max(_COPIES_BYTES // len(readers), _MIN_PART_BYTES), MAX_REPLY_BYTES)

    async def parts(self, reader: Hashable) -> AsyncIterator[WeightsPart]:
        """Yields the parts up to and including `end`."""
        queue, part = self._queues[reader], WeightsPart()
        while not part.end:
            yield (part := await queue.get())

    def leave(self, reader: Hashable) -> None:
        unread = self._queues.pop(reader)
        while not unread.empty():
            unread.get_nowait()

    async def send(self, parts: AsyncIterator[WeightsPart]) -> None:
        """Returns at `end`, or once no reader is left. Raises RolltapError if the stream stops before its end."""
        place = "before any tensor"
        async for part in parts:
            if part.HasField("tensor"):
                place = f"at {part.tensor.name!r}"
            elif not (part.HasField("data") or part.end):
                raise errors.invalid("part", f"expected a tensor, data or the end {place}")
            for piece in self._pieces(part):
                for reader in list(self._queues):
                    if reader in self._queues:
                        await self._queues[reader].put(piece)
            if part.end or not self._queues:
                return
        raise errors.invalid("part.end", f"the stream stopped {place}, without its end")

    def _pieces(self, part: WeightsPart) -> Iterator[WeightsPart]:
        if len(data := part.data) <= self._part_bytes:
            yield part
        else:
            for start in range(0, len(data), self._part_bytes):
                yield WeightsPart(data=data[start : start + self._part_bytes])


async def no_tensors() -> AsyncIterator[WeightsPart]:
    """What follows a folder."""
    yield WeightsPart(end=True)
