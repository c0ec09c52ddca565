"""Reads and writes streams of weights. Tensors are converted off both the event loop and the rollout loop's thread."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator

import numpy as np
import torch

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.tensors import DTYPES, Array
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_pb2 import WeightsPart, WeightsTensor
from rolltap.worker.backends.shared.weights import Staging

STREAM_FIELD = "part.tensor"

_DATA_TYPES = {getattr(torch, dtype.name): code for code, dtype in DTYPES.items()}


async def write_stream(tensors: Iterator[tuple[str, torch.Tensor]]) -> AsyncIterator[WeightsPart]:
    """Yields host tensors as `read_stream` reads them. Each is taken from `tensors` on another thread."""
    while named := await asyncio.to_thread(next, tensors, None):
        name, tensor = named
        if tensor.dtype not in _DATA_TYPES:
            raise unsupported("part.tensor.dtype", f"{name!r} is {tensor.dtype}, which a stream cannot carry")
        yield WeightsPart(tensor=WeightsTensor(name=name, dtype=_DATA_TYPES[tensor.dtype], shape=tensor.shape))
        data = await asyncio.to_thread(_host_bytes, tensor)
        for start in range(0, len(data), MAX_REPLY_BYTES):
            yield WeightsPart(data=data[start : start + MAX_REPLY_BYTES].tobytes())
    yield WeightsPart(end=True)


def _host_bytes(tensor: torch.Tensor) -> Array:
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy()


async def read_stream(staging: Staging, parts: AsyncIterator[WeightsPart]) -> None:
    incoming: _Incoming | None = None
    async for part in parts:
        if incoming and part.HasField("data"):
            incoming.extend(part.data)
            continue
        if not (part.HasField("tensor") or part.end):
            expected = "data, a tensor or the end" if incoming else "a tensor"
            raise invalid("part", f"expected {expected}, not {part.WhichOneof('kind') or 'an empty part'}")
        if incoming:
            await run_to_end(asyncio.to_thread(staging.add, incoming.name, incoming.tensor()))
        if part.end:
            return await run_to_end(asyncio.to_thread(staging.check_whole))
        staging.check(part.tensor.name, part.tensor.shape)
        incoming = _Incoming(part.tensor)
    place = f"at {incoming.name!r}" if incoming else "before any tensor"
    raise invalid("part.end", f"the stream stopped {place}, without its end")


class _Incoming:
    """One tensor's bytes as they arrive."""

    def __init__(self, header: WeightsTensor) -> None:
        self.name = header.name
        if header.dtype not in DTYPES:
            raise invalid("part.tensor.dtype", f"is not set for {self.name!r}")
        self._dtype, self._shape = DTYPES[header.dtype], list(header.shape)
        self._bytes = np.empty(math.prod(self._shape) * self._dtype.itemsize, np.uint8)
        self._filled = 0

    def extend(self, data: bytes) -> None:
        start, self._filled = self._filled, self._filled + len(data)
        if self._filled > len(self._bytes):
            raise invalid("part.data", self._miscount())
        self._bytes[start : self._filled] = np.frombuffer(data, np.uint8)

    def tensor(self) -> torch.Tensor:
        if self._filled < len(self._bytes):
            raise invalid("part.data", self._miscount())
        return torch.from_numpy(self._bytes).view(getattr(torch, self._dtype.name)).reshape(self._shape)

    def _miscount(self) -> str:
        return f"{self.name!r} has {self._filled} bytes, but {self._dtype} {self._shape} takes {len(self._bytes)}"
