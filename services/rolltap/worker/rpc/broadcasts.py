"""Turns a trainer's broadcasts into the parts of a stream, so that a backend stages them as it does any stream."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from rolltap._wire.codec.weight_data import Part, WeightData
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap.serving.options.broadcasts import MAX_GROUPS, check_group, tensor_sizes
from rolltap.v1.fleet_pb2 import WeightsBroadcast, WeightsGroup, WeightsPart, WeightsSource
from rolltap.worker.backend import Backend, Group


class Piece(NamedTuple):
    """Bytes [start, end) of one broadcast, which belong to the tensor at this place in the list."""

    tensor: int
    start: int
    end: int


def layout(broadcast: WeightsBroadcast) -> list[list[Piece]]:
    """The pieces of each collective call, in order. A packed tensor with no bytes has no piece."""
    sizes, chunk = tensor_sizes(broadcast), broadcast.chunk_bytes
    if not chunk:
        return [[Piece(index, 0, size)] for index, size in enumerate(sizes)]
    calls: dict[int, list[Piece]] = {}
    place = 0
    for index, size in enumerate(sizes):
        place += -place % (broadcast.alignment or 1)
        end = place + size
        while place < end:
            call, start = divmod(place, chunk)
            length = min(end - place, chunk - start)
            calls.setdefault(call, []).append(Piece(index, start, start + length))
            place += length
    return list(calls.values())


class Groups:
    """The groups that this worker is in. Those of `join` last until they are left, replaced or broken."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._joined: dict[str, Group] = {}

    async def join(self, settings: WeightsGroup) -> None:
        self.leave(settings.name)
        if len(self._joined) >= MAX_GROUPS:  # the oldest may belong to a trainer that has died
            self.leave(next(iter(self._joined)))
        group = await self._open(settings)
        self.leave(settings.name)
        self._joined[settings.name] = group

    def leave(self, name: str) -> None:
        if group := self._joined.pop(name, None):
            group.close()

    def close(self) -> None:
        for name in list(self._joined):
            self.leave(name)

    @asynccontextmanager
    async def receiving(
        self, source: WeightsSource, parts: AsyncIterator[Part], on_received: Callable[[], None]
    ) -> AsyncIterator[AsyncIterator[Part]]:
        """Yields `parts`, with the tensors of each broadcast in its place. It calls `on_received` after each."""
        own = await self._open(source.group) if source.HasField("group") else None
        receipt: _Receipt | None = None

        async def expanded() -> AsyncIterator[Part]:
            nonlocal receipt
            async for part in parts:
                if isinstance(part, WeightData) or not part.HasField("broadcast"):
                    yield part
                    continue
                if part.broadcast.tensors or part.broadcast.group:
                    receipt = _Receipt(own or self._find(part.broadcast.group), part.broadcast)
                    async for received in receipt.parts():
                        yield received
                    receipt = None
                on_received()

        try:
            yield expanded()
        except RolltapError:
            if receipt and not own:  # the trainer waits in its broadcast, and reads the refusal only afterwards
                await receipt.discard_rest()
            raise
        finally:
            if own:
                own.close()
            elif receipt and not receipt.ended:  # the group's ranks no longer agree on which call comes next
                self._joined = {name: each for name, each in self._joined.items() if each is not receipt.group}
                receipt.group.close()

    async def _open(self, settings: WeightsGroup) -> Group:
        check_group(settings)
        if not 0 < settings.rank < settings.size:
            raise invalid("group.rank", "must be above 0 and below the group's size")
        group = self._backend.group(settings)
        try:
            await group.join()
        except BaseException:
            group.close()
            raise
        return group

    def _find(self, name: str) -> Group:
        if name not in self._joined:
            problem = f"the worker is not in the group {name!r}, as after a restart or a failed broadcast"
            raise error("WORKER_FAILED", f"{problem}; initialize the group again")
        return self._joined[name]


class _Receipt:
    """The collective calls of one `WeightsBroadcast`."""

    def __init__(self, group: Group, broadcast: WeightsBroadcast) -> None:
        self.group = group
        self._broadcast = broadcast
        self._due = deque(layout(broadcast))
        self._announced = 0
        self._broken = False

    @property
    def ended(self) -> bool:
        return not self._due

    async def parts(self) -> AsyncIterator[Part]:
        while self._due:
            pieces: Sequence[Piece] = self._due[0]
            for header in self._headers(pieces[0].tensor):  # so a wrong shape is refused before it takes memory
                yield header
            data = await self._receive()
            for piece in pieces:
                for header in self._headers(piece.tensor):
                    yield header
                yield WeightData(data[piece.start : piece.end])
        for header in self._headers(len(self._broadcast.tensors) - 1):
            yield header

    async def discard_rest(self) -> None:
        while self._due and not self._broken:
            await self._receive()

    def _headers(self, last: int) -> Iterator[WeightsPart]:
        while self._announced <= last:
            self._announced += 1
            yield WeightsPart(tensor=self._broadcast.tensors[self._announced - 1])

    async def _receive(self) -> memoryview:
        self._broken = True
        data = await self.group.receive(self._due[0][-1].end, self._broadcast.root)
        self._broken = False
        self._due.popleft()
        return data
