"""Reads and writes streams of weights. Tensors are converted off both the event loop and the rollout loop's thread."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator

import numpy as np
import torch

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.codec.weight_data import Part, WeightData
from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.tensors import DTYPES, Array, is_possible_shape
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_pb2 import WeightsPart, WeightsTensor
from rolltap.worker.backends.shared.weights import Staging

STREAM_FIELD = "part.tensor"

_DATA_TYPES = {getattr(torch, dtype.name): code for code, dtype in DTYPES.items()}


async def write_stream(tensors: Iterator[tuple[str, torch.Tensor]]) -> AsyncIterator[Part]:
    """Yields host tensors as `read_stream` reads them. Each is taken from `tensors` on another thread."""
    while named := await asyncio.to_thread(next, tensors, None):
        name, tensor = named
        if tensor.dtype not in _DATA_TYPES:
            raise unsupported("part.tensor.dtype", f"{name!r} is {tensor.dtype}, which a stream cannot carry")
        yield WeightsPart(tensor=WeightsTensor(name=name, dtype=_DATA_TYPES[tensor.dtype], shape=tensor.shape))
        data = await asyncio.to_thread(_host_bytes, tensor)
        for start in range(0, len(data), MAX_REPLY_BYTES):
            yield WeightData(data[start : start + MAX_REPLY_BYTES].data.toreadonly())
    yield WeightsPart(end=True)


def _host_bytes(tensor: torch.Tensor) -> Array:
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy()


async def read_stream(staging: Staging, parts: AsyncIterator[Part]) -> None:
    """Each tensor is staged before the part after its last byte is taken, so a refusal comes no later than that."""
    incoming: _Incoming | None = None
    async for part in parts:
        if incoming and part.HasField("data"):
            incoming.extend(memoryview(part.data))
        elif isinstance(part, WeightsPart) and (part.HasField("tensor") or part.end):
            if incoming:
                incoming.check_full()
            if part.end:
                return await run_to_end(asyncio.to_thread(staging.check_whole))
            staging.check(part.tensor.name, part.tensor.shape)
            incoming = _Incoming(part.tensor)
        else:
            expected = "data, a tensor or the end" if incoming else "a tensor"
            found = part.WhichOneof("kind") if isinstance(part, WeightsPart) else "data"
            raise invalid("part", f"expected {expected}, not {found or 'an empty part'}")
        if (tensor := incoming.take()) is not None:
            await run_to_end(asyncio.to_thread(staging.add, incoming.name, tensor))
    place = f"at {incoming.name!r}" if incoming else "before any tensor"
    raise invalid("part.end", f"the stream stopped {place}, without its end")


class _Incoming:
    """One tensor's bytes as they arrive."""

    def __init__(self, header: WeightsTensor) -> None:
        self.name = header.name
        if header.dtype not in DTYPES:
            raise invalid("part.tensor.dtype", f"is not set for {self.name!r}")
        if not is_possible_shape(header.shape):
            raise invalid("part.tensor.shape", f"is impossible for {self.name!r}")
        self._dtype, self._shape = DTYPES[header.dtype], list(header.shape)
        self._size, self._filled = math.prod(self._shape) * self._dtype.itemsize, 0
        try:
            self._bytes: Array | None = np.empty(self._size, np.uint8)
        except MemoryError:
            raise invalid("part.tensor.shape", f"{self.name!r} {self._shape} does not fit in memory") from None

    def extend(self, data: memoryview) -> None:
        start, self._filled = self._filled, self._filled + len(data)
        if self._filled > self._size:
            raise invalid("part.data", self._miscount())
        if self._bytes is None:
            return
        if not data.readonly and len(data) == self._size == memoryview(data.obj).nbytes:  # a broadcast's own buffer
            self._bytes = np.frombuffer(data, np.uint8)
        else:
            self._bytes[start : self._filled] = np.frombuffer(data, np.uint8)

    def take(self) -> torch.Tensor | None:
        """Returns the tensor once, when it is whole."""
        if self._bytes is None or self._filled < self._size:
            return None
        data, self._bytes, dtype = self._bytes, None, getattr(torch, self._dtype.name)
        return (torch.from_numpy(data).view(dtype) if self._size else torch.empty(0, dtype=dtype)).reshape(self._shape)

    def check_full(self) -> None:
        if self._filled < self._size:
            raise invalid("part.data", self._miscount())

    def _miscount(self) -> str:
        return f"{self.name!r} has {self._filled} bytes, but {self._dtype} {self._shape} takes {self._size}"
