"""Reads a caller's stream of weights once, and passes it on to every worker."""

import asyncio
from collections.abc import AsyncIterator, Collection, Hashable, Iterator

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap._wire.codec.weight_data import Part, WeightData
from rolltap.v1.fleet_pb2 import WeightsPart

_PARTS_AHEAD = 2  # the most parts that are queued for one worker
# Each worker's stream copies the part that it is writing. Parts are cut so that all those copies take about this much.
_COPIES_BYTES = 8 * MIB
_MIN_PART_BYTES = MIB // 16


class Upload:
    """Each part goes to every reader at the pace of the slowest, so the router never holds all the weights."""

    def __init__(self, readers: Collection[Hashable]) -> None:
        self._queues: dict[Hashable, asyncio.Queue[Part]] = {each: asyncio.Queue(_PARTS_AHEAD) for each in readers}
        self._receiving: set[Hashable] = set()  # the readers that have not finished the last broadcast
        self._settled = asyncio.Event()
        self._settled.set()
        self._whole = True  # whether no reader has left
        self._part_bytes = min(max(_COPIES_BYTES // len(readers), _MIN_PART_BYTES), MAX_REPLY_BYTES)

    async def parts(self, reader: Hashable) -> AsyncIterator[Part]:
        """Yields the parts up to and including `end`."""
        queue = self._queues[reader]
        while not (part := await queue.get()).end:
            yield part
            if part.HasField("broadcast"):
                self._received(reader)
        yield part

    def leave(self, reader: Hashable) -> None:
        unread = self._queues.pop(reader)
        while not unread.empty():
            unread.get_nowait()
        self._whole = False
        self._received(reader)

    async def settle(self) -> None:
        """Waits until each reader has finished the last broadcast, or has left."""
        await self._settled.wait()

    async def send(self, parts: AsyncIterator[Part]) -> None:
        """Returns at `end`, or once no reader is left. Raises RolltapError if the stream stops before its end.

        After a `broadcast` part it waits until every reader has finished that part, and returns if any reader has left.
        """
        place = "before any tensor"
        async for part in parts:
            if isinstance(part, WeightsPart):
                if part.HasField("tensor"):
                    place = f"at {part.tensor.name!r}"
                elif part.HasField("broadcast"):
                    place = f"at {part.broadcast.tensors[-1].name!r}" if part.broadcast.tensors else place
                    self._receiving.update(self._queues)
                    self._settled.clear()
                elif not (part.HasField("data") or part.HasField("amendment") or part.end):
                    raise errors.invalid("part", f"expected a tensor, data or the end {place}")
            for piece in self._pieces(part):
                for reader in list(self._queues):
                    if reader in self._queues:
                        await self._queues[reader].put(piece)
            if part.end or not self._queues:
                return
            if part.HasField("broadcast"):
                await self.settle()
                if not self._whole:
                    return
        raise errors.invalid("part.end", f"the stream stopped {place}, without its end")

    def _received(self, reader: Hashable) -> None:
        self._receiving.discard(reader)
        if not self._receiving:
            self._settled.set()

    def _pieces(self, part: Part) -> Iterator[Part]:
        if len(data := memoryview(part.data)) <= self._part_bytes:
            yield part
        else:
            for start in range(0, len(data), self._part_bytes):
                yield WeightData(data[start : start + self._part_bytes])


async def no_tensors() -> AsyncIterator[Part]:
    """The parts of an update from a folder: only the end."""
    yield WeightsPart(end=True)
