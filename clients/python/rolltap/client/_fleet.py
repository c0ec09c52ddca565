"""Calls that manage the workers."""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.tensors import DATA_TYPES
from rolltap.client._options import set_fields
from rolltap.client._transport import Transport
from rolltap.v1 import fleet_pb2 as pb

_DATA_TYPES = {dtype.name: code for dtype, code in DATA_TYPES.items()}


@dataclass(frozen=True)
class WorkerStatus:
    url: str
    engine: str
    """"rolltap", "sglang" or "vllm". Empty until it has answered."""
    state: str
    """"serving", "paused", "updating", "draining", "stale" or "down"."""
    detail: str
    """Why it is not serving."""
    load: int
    """Unfinished rollouts from the replica that answered."""
    capacity: int
    weight_version: str
    model: str


@dataclass(frozen=True)
class WorkerResult:
    url: str
    error: errors.RolltapError | None


class FleetCalls:
    """A call for the whole fleet returns each worker's result. It warns if some failed, and raises if all did."""

    _transport: Transport

    async def workers(self, *, timeout: float | None = None) -> list[WorkerStatus]:
        pages = self._transport.pages(
            "FleetService/ListWorkers", pb.ListWorkersRequest(), pb.ListWorkersResponse, timeout
        )
        return [_status(worker) async for page in pages for worker in page.workers]

    async def add_worker(self, url: str, *, timeout: float | None = None) -> WorkerStatus:
        """Adds a worker, or puts a drained one back. It serves once it is healthy and has the fleet's weights."""
        request = set_fields(pb.AddWorkerRequest(), url=url)
        reply = await self._transport.call_retrying("FleetService/AddWorker", request, pb.AddWorkerResponse, timeout)
        return _status(reply.worker)

    async def drain_worker(self, url: str, *, timeout: float | None = None) -> None:
        """Stops giving a worker new work, and moves its rollouts to the other workers."""
        request = set_fields(pb.DrainWorkerRequest(), url=url)
        await self._transport.call_retrying("FleetService/DrainWorker", request, pb.DrainWorkerResponse, timeout)

    async def remove_worker(self, url: str, *, timeout: float | None = None) -> None:
        request = set_fields(pb.RemoveWorkerRequest(), url=url)
        await self._transport.call_retrying("FleetService/RemoveWorker", request, pb.RemoveWorkerResponse, timeout)

    async def pause(
        self, mode: Literal["wait", "keep", "abort"] = "wait", *, timeout: float | None = None
    ) -> list[WorkerResult]:
        """New requests wait until `resume`. Rollouts under way run to their end, stand still, or are aborted."""
        if mode not in ("wait", "keep", "abort"):
            raise errors.invalid("mode", f'must be "wait", "keep" or "abort", not {mode!r}')
        request = pb.PauseRequest(mode=f"PAUSE_MODE_{mode.upper()}")
        return _results(await self._transport.call_retrying("FleetService/Pause", request, pb.PauseResponse, timeout))

    async def resume(self, *, timeout: float | None = None) -> list[WorkerResult]:
        request = pb.ResumeRequest()
        return _results(await self._transport.call_retrying("FleetService/Resume", request, pb.ResumeResponse, timeout))

    async def flush_cache(self, *, timeout: float | None = None) -> list[WorkerResult]:
        rpc = "FleetService/FlushCache"
        return _results(
            await self._transport.call_retrying(rpc, pb.FlushCacheRequest(), pb.FlushCacheResponse, timeout)
        )

    async def update_weights(
        self, weights: Mapping[str, Any] | str | os.PathLike[str], *, version: str, timeout: float | None = None
    ) -> list[WorkerResult]:
        """Loads new weights on every worker. A worker that fails keeps its old weights, and leaves the rotation.

        A folder whose config or tokenizer is not the served model's is refused, and the fleet stays on its version.

        Args:
            weights: A folder of safetensors as the workers see it, or a `state_dict` of torch tensors or NumPy arrays,
                which only rolltap's own worker takes.
            version: The name that outputs will report.
        """
        source = set_fields(pb.WeightsSource(), version=version)
        tensors = {}
        if isinstance(weights, Mapping):
            # gRPC hides an exception that a request stream raises, so check every tensor before the upload begins.
            tensors = {name: (_header(name, tensor), tensor) for name, tensor in weights.items()}
        else:
            with errors.converting("weights"):
                source.folder = os.fspath(weights)
        if not (tensors or source.folder):
            raise errors.invalid("weights", "it is empty")

        def parts() -> Iterator[pb.WeightsPart]:
            yield pb.WeightsPart(source=source)
            for header, tensor in tensors.values():
                yield pb.WeightsPart(tensor=header)
                data = _bytes(tensor)
                for start in range(0, len(data), MAX_REPLY_BYTES):
                    yield pb.WeightsPart(data=data[start : start + MAX_REPLY_BYTES].tobytes())
            if tensors:
                yield pb.WeightsPart(end=True)

        await self.workers(timeout=timeout)  # finds a router that is up
        requests = (pb.UpdateWeightsRequest(part=part) for part in parts())
        return _results(
            await self._transport.upload("FleetService/UpdateWeights", requests, pb.UpdateWeightsResponse, timeout)
        )


def _header(name: str, tensor: Any) -> pb.WeightsTensor:
    dtype = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
    if dtype not in _DATA_TYPES:
        raise errors.invalid(f"weights[{name}]", f"must be a tensor of {', '.join(_DATA_TYPES)}, not {dtype}")
    if hasattr(tensor, "full_tensor"):
        raise errors.invalid(f"weights[{name}]", "it is sharded; gather it with full_tensor() first")
    return pb.WeightsTensor(name=name, dtype=_DATA_TYPES[dtype], shape=tensor.shape)


def _bytes(tensor: Any) -> Any:
    """Returns a tensor's data as a flat uint8 array.

    It never imports torch: a caller with a torch tensor already has.
    """
    if hasattr(tensor, "detach"):
        return tensor.detach().cpu().reshape(-1).contiguous().view(sys.modules["torch"].uint8).numpy()
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)


def _status(worker: pb.WorkerStatus) -> WorkerStatus:
    known = pb.WorkerState.DESCRIPTOR.values_by_number.get(worker.state)
    state = known.name.removeprefix("WORKER_STATE_").lower() if known else f"unknown_{worker.state}"
    return WorkerStatus(
        worker.url,
        worker.engine,
        state,
        worker.detail,
        worker.load,
        worker.capacity,
        worker.weight_version,
        worker.model,
    )


def _results(reply: Any) -> list[WorkerResult]:
    results = [
        WorkerResult(each.url, errors.from_message(each.error, worker=each.url) if each.HasField("error") else None)
        for each in reply.results
    ]
    if failed := [result for result in results if result.error]:
        message = f"{len(failed)} of {len(results)} workers failed, such as {failed[0].url}: {failed[0].error}"
        if len(failed) == len(results):
            raise errors.error("WORKER_FAILED", message, worker=failed[0].url)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return results
