"""Reads an UpdateWorker stream into staged weights. The heavy work is on neither the event loop nor the engine."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

import numpy as np
import torch

from rolltap._wire.errors import invalid
from rolltap._wire.tensors import DTYPES
from rolltap.serving.model.checkpoints import TokenizerCheck
from rolltap.serving.rpc.unknown_fields import check_known
from rolltap.v1.fleet_pb2 import WeightsPart, WeightsTensor
from rolltap.v1.worker_pb2 import UpdateWorkerRequest
from rolltap.worker.backends.torch.weights.staging import Staging, stage_folder

_MAX_VERSION_BYTES = 128
_T = TypeVar("_T")


async def read_update(
    requests: AsyncIterator[UpdateWorkerRequest], model: Any, tokenizer_check: TokenizerCheck | None = None
) -> tuple[str, Staging]:
    """Returns the version and its weights, whole and checked."""
    requests = aiter(requests)
    first = await _next_part(requests)
    if first is None or not first.HasField("source"):
        raise invalid("part.source", "must come first")
    source = first.source
    if not 1 <= len(source.version.encode()) <= _MAX_VERSION_BYTES:
        raise invalid("part.source.version", f"must be 1 to {_MAX_VERSION_BYTES} bytes")
    if not source.folder:
        return source.version, await _stage_stream(requests, model)
    if (part := await _next_part(requests)) is not None and not part.end:
        raise invalid("part", "no tensors may follow a folder")
    return source.version, await to_its_end(asyncio.to_thread(stage_folder, model, source.folder, tokenizer_check))


async def to_its_end(work: Awaitable[_T]) -> _T:
    """A thread cannot be cancelled, so a cancelled caller waits for it. The next update then never overlaps it."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


async def _stage_stream(requests: AsyncIterator[UpdateWorkerRequest], model: Any) -> Staging:
    staging = Staging(model, "part.tensor")
    incoming: _Incoming | None = None
    while (part := await _next_part(requests)) is not None:
        if incoming and part.HasField("data"):
            incoming.extend(part.data)
            continue
        if not (part.HasField("tensor") or part.end):
            expected = "data, a tensor or the end" if incoming else "a tensor"
            raise invalid("part", f"expected {expected}, not {part.WhichOneof('kind') or 'an empty part'}")
        if incoming:
            await to_its_end(asyncio.to_thread(staging.add, incoming.name, incoming.tensor()))
        if part.end:
            staging.check_whole()
            return staging
        staging.check(part.tensor.name, part.tensor.shape)
        incoming = _Incoming(part.tensor)
    place = f"at {incoming.name!r}" if incoming else "before any tensor"
    raise invalid("part.end", f"the stream stopped {place}, without its end")


async def _next_part(requests: AsyncIterator[UpdateWorkerRequest]) -> WeightsPart | None:
    if (request := await anext(requests, None)) is None:
        return None
    check_known(request)
    return request.part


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
