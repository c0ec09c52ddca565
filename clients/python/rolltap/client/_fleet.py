"""Calls that manage the workers."""

import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

from rolltap._wire import errors
from rolltap.client._adapters import AdapterStatus
from rolltap.client._broadcast import Broadcast, broadcast_requests
from rolltap.client._options import set_fields
from rolltap.client._tensors import on_first_rank
from rolltap.client._transport import Transport, Uploaded
from rolltap.client._weights import WeightCheck, Weights, read_update, stream_requests
from rolltap.v1 import fleet_pb2 as pb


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
    update_id: str = ""
    """As in WeightSpan."""
    update_order: int = 0


@dataclass(frozen=True)
class ModelStatus:
    name: str
    """What requests call it."""
    worker_model: str
    """The name that its workers report. Empty until one has answered."""
    detail: str
    """Why it cannot serve, or empty."""
    paused: bool
    weight_version: str
    """Empty before its first update."""
    update_id: str
    update_order: int


@dataclass(frozen=True)
class WorkerResult:
    url: str
    error: errors.RolltapError | None


class UpdateResults(list[WorkerResult]):
    """Each worker's result, and what the spans of the new weights' outputs will report."""

    update_id: str
    update_order: int


class FleetCalls:
    """A call for the whole fleet returns each worker's result. It warns if some failed, and raises if all did.

    Each model has its own fleet, which `model` chooses. None means the default model.
    """

    _transport: Transport

    async def models(self, *, timeout: float | None = None) -> list[ModelStatus]:
        """The router's models, the default first."""
        rpc, request = "FleetService/ListModels", pb.ListModelsRequest()
        reply = await self._transport.call_retrying(rpc, request, pb.ListModelsResponse, timeout)
        return [ModelStatus(*(getattr(each, field.name) for field in fields(ModelStatus))) for each in reply.models]

    async def remove_model(self, model: str, *, timeout: float | None = None) -> None:
        """Forgets a model that `add_worker` made, with its workers, its weight version and its pause."""
        request = set_fields(pb.RemoveModelRequest(), model=model)
        await self._transport.call_retrying("FleetService/RemoveModel", request, pb.RemoveModelResponse, timeout)

    async def workers(self, *, model: str | None = None, timeout: float | None = None) -> list[WorkerStatus]:
        request = set_fields(pb.ListWorkersRequest(), model=model)
        pages = self._transport.pages("FleetService/ListWorkers", request, pb.ListWorkersResponse, timeout)
        return [_status(worker) async for page in pages for worker in page.workers]

    async def add_worker(self, url: str, *, model: str | None = None, timeout: float | None = None) -> WorkerStatus:
        """Adds a worker, or puts a drained one back. It serves once it is healthy and has the fleet's weights.

        A new name in `model` makes a new model.
        """
        request = set_fields(pb.AddWorkerRequest(), url=url, model=model)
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
        self, mode: Literal["wait", "keep", "abort"] = "wait", *, model: str | None = None, timeout: float | None = None
    ) -> list[WorkerResult]:
        """New requests wait until `resume`. Rollouts under way run to their end, stand still, or are aborted."""
        request = set_fields(pb.PauseRequest(mode=_pause_mode(mode)), model=model)
        return _results(await self._transport.call_retrying("FleetService/Pause", request, pb.PauseResponse, timeout))

    async def resume(self, *, model: str | None = None, timeout: float | None = None) -> list[WorkerResult]:
        request = set_fields(pb.ResumeRequest(), model=model)
        return _results(await self._transport.call_retrying("FleetService/Resume", request, pb.ResumeResponse, timeout))

    async def sleep(
        self, mode: Literal["wait", "keep", "abort"] = "wait", *, model: str | None = None, timeout: float | None = None
    ) -> list[WorkerResult]:
        """Stops generation as `pause` does, and frees the workers' GPU memory until `wake`."""
        request = set_fields(pb.SleepRequest(mode=_pause_mode(mode)), model=model)
        return _results(await self._transport.call_retrying("FleetService/Sleep", request, pb.SleepResponse, timeout))

    async def wake(self, *, model: str | None = None, timeout: float | None = None) -> list[WorkerResult]:
        """Ends a sleep. A fleet that is also paused stays paused."""
        request = set_fields(pb.WakeRequest(), model=model)
        return _results(await self._transport.call_retrying("FleetService/Wake", request, pb.WakeResponse, timeout))

    async def flush_cache(self, *, model: str | None = None, timeout: float | None = None) -> list[WorkerResult]:
        rpc, request = "FleetService/FlushCache", set_fields(pb.FlushCacheRequest(), model=model)
        return _results(await self._transport.call_retrying(rpc, request, pb.FlushCacheResponse, timeout))

    async def update_weights(
        self,
        weights: Weights | Any,
        *,
        version: str,
        check: WeightCheck | None = None,
        broadcast: Broadcast | None = None,
        adapter: str | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> UpdateResults:
        """Gives every worker new weights. If the update is refused or interrupted, the fleet keeps its old ones.

        A worker that fails alone leaves the rotation until it has caught up.

        Args:
            weights: A folder of safetensors as the workers see it, a `state_dict`, or any iterable of (name, tensor).
                Tensors are torch's or NumPy's, and only rolltap's own worker takes them. The calling thread reads
                them one at a time. If they are sharded, every rank of the default process group makes this call.
            version: The name that outputs will report. Names may repeat.
            check: Logprobs that each worker must reproduce before it serves the new weights.
            broadcast: Sends the tensors straight to the workers, and not through the router.
            adapter: Loads or replaces the LoRA adapter of this name, and leaves the base weights. `weights` is then a
                folder that PEFT saved, a PEFT model or `AdapterWeights`. Requests give the name as their `model`.
        """
        source, tensors = read_update(weights, version, check, model, adapter)
        if broadcast is None:
            parts = stream_requests(source, tensors)
        elif tensors is None:
            raise errors.invalid("broadcast", "a folder cannot be broadcast")
        else:
            parts = broadcast_requests(source, tensors, broadcast)
        send = partial(self._send_update, parts, model, timeout)
        return await (on_first_rank(tensors, send) if tensors and tensors.sharded else send())

    async def _send_update(self, parts: Iterator[Uploaded], model: str | None, timeout: float | None) -> UpdateResults:
        raised = []

        def requests() -> Generator[Uploaded, None, None]:
            # If reading the weights fails, the stream stops without its end. The router's refusal then shows that it
            # has dropped the update, so the caller may send another at once.
            try:
                yield from parts
            except Exception as failure:
                raised.append(failure)

        await self.workers(model=model, timeout=timeout)  # finds a router that is up
        try:
            with closing(requests()) as unsent:
                reply = await self._transport.upload(
                    "FleetService/UpdateWeights", unsent, pb.UpdateWeightsResponse, timeout
                )
        except errors.RolltapError:
            if raised:
                raise raised[0] from raised[0].__cause__
            raise
        results = UpdateResults(_results(reply))
        results.update_id, results.update_order = reply.update_id, reply.update_order
        return results

    async def adapters(self, *, model: str | None = None, timeout: float | None = None) -> list[AdapterStatus]:
        """Lists a model's LoRA adapters, in order of name."""
        rpc, request = "FleetService/ListAdapters", set_fields(pb.ListAdaptersRequest(), model=model)
        reply = await self._transport.call_retrying(rpc, request, pb.ListAdaptersResponse, timeout)
        return [
            AdapterStatus(each.name, each.weight_version, each.update_id, each.update_order, list(each.workers))
            for each in reply.adapters
        ]

    async def remove_adapter(self, adapter: str, *, timeout: float | None = None) -> list[WorkerResult]:
        """Unloads an adapter. Its rollouts under way, and later requests for it, fail with NotFoundError."""
        rpc, request = "FleetService/RemoveAdapter", set_fields(pb.RemoveAdapterRequest(), adapter=adapter)
        return _results(await self._transport.call_retrying(rpc, request, pb.RemoveAdapterResponse, timeout))


def _pause_mode(mode: str) -> str:
    if mode not in ("wait", "keep", "abort"):
        raise errors.invalid("mode", f'must be "wait", "keep" or "abort", not {mode!r}')
    return f"PAUSE_MODE_{mode.upper()}"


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
        worker.update_id,
        worker.update_order,
    )


def _results(reply: Any) -> list[WorkerResult]:
    results = [
        WorkerResult(each.url, errors.from_message(each.error, worker=each.url) if each.HasField("error") else None)
        for each in reply.results
    ]
    if failed := [result for result in results if result.error]:
        message = f"{len(failed)} of {len(results)} workers failed, such as {failed[0].url}: {failed[0].error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return results
