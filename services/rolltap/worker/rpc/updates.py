"""Checks the parts of an UpdateWorker call that mean the same to every backend."""

from collections.abc import AsyncIterator

from rolltap._wire.errors import invalid
from rolltap.serving.rpc.unknown_fields import check_known
from rolltap.v1.fleet_pb2 import WeightsPart, WeightsSource
from rolltap.v1.worker_pb2 import UpdateWorkerRequest

_MAX_VERSION_BYTES = 128


async def open_update(requests: AsyncIterator[UpdateWorkerRequest]) -> tuple[WeightsSource, AsyncIterator[WeightsPart]]:
    """Returns the update's source, and the parts that follow it."""
    parts = _parts(requests)
    first = await anext(parts, None)
    if first is None or not first.HasField("source"):
        raise invalid("part.source", "must come first")
    if not 1 <= len(first.source.version.encode()) <= _MAX_VERSION_BYTES:
        raise invalid("part.source.version", f"must be 1 to {_MAX_VERSION_BYTES} bytes")
    if first.source.folder and (part := await anext(parts, None)) is not None and not part.end:
        raise invalid("part", "no tensors may follow a folder")
    return first.source, parts


async def _parts(requests: AsyncIterator[UpdateWorkerRequest]) -> AsyncIterator[WeightsPart]:
    async for request in requests:
        check_known(request)
        yield request.part
