"""Serves FleetService: models, workers, adapters, pauses, sleeps and weight updates."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self
from urllib.parse import unquote

from rolltap._wire.codec.weight_data import Part, read_data
from rolltap._wire.errors import RolltapError, invalid
from rolltap._wire.stamps import read_stamp
from rolltap.router.catalog.catalog import Catalog
from rolltap.router.control.broadcasts import idle_error
from rolltap.router.control.control import Control
from rolltap.router.control.worker_calls import some_succeeded
from rolltap.router.fronts.grpc.messages import deadline, page_size
from rolltap.serving.rpc.handlers import Context, parse_request
from rolltap.v1 import fleet_pb2 as pb


class FleetFront:
    def __init__(self, catalog: Catalog, update_idle_seconds: float) -> None:
        self._catalog = catalog
        self._models = catalog.models
        self._update_idle_seconds = update_idle_seconds

    def _control(self, model: str) -> Control:
        return self._models.resolve(model, exact=True).control

    async def list_models(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=await self._catalog.statuses())

    async def remove_model(self, request: pb.RemoveModelRequest, context: Context) -> pb.RemoveModelResponse:
        await self._catalog.remove_model(request.model)
        return pb.RemoveModelResponse()

    async def list_workers(self, request: pb.ListWorkersRequest, context: Context) -> pb.ListWorkersResponse:
        workers, state = await self._models.fleet(request.model, exact=True).membership.workers()
        size = page_size(request.page_size)
        urls = sorted(url for url in workers if url > request.page_token)
        return pb.ListWorkersResponse(
            workers=[workers[url].status() for url in urls[:size]],
            next_page_token=urls[size - 1] if len(urls) > size else "",
            paused=state.paused,
            asleep=any(pause.sleep and pause.done for pause in state.pauses),
            **read_stamp(state.weight_version).fields(),
        )

    async def add_worker(self, request: pb.AddWorkerRequest, context: Context) -> pb.AddWorkerResponse:
        return pb.AddWorkerResponse(worker=await self._catalog.add_worker(request.model, request.url))

    async def drain_worker(self, request: pb.DrainWorkerRequest, context: Context) -> pb.DrainWorkerResponse:
        await self._catalog.drain_worker(request.url)
        return pb.DrainWorkerResponse()

    async def remove_worker(self, request: pb.RemoveWorkerRequest, context: Context) -> pb.RemoveWorkerResponse:
        await self._catalog.remove_worker(request.url)
        return pb.RemoveWorkerResponse()

    async def pause(self, request: pb.PauseRequest, context: Context) -> pb.PauseResponse:
        mode, caller = request.mode or pb.PAUSE_MODE_WAIT, unquote(context.peer())
        pauses = self._control(request.model).pauses
        return pb.PauseResponse(results=await pauses.pause(mode, caller, deadline(context)))

    async def resume(self, request: pb.ResumeRequest, context: Context) -> pb.ResumeResponse:
        return pb.ResumeResponse(results=some_succeeded(await self._control(request.model).pauses.resume()))

    async def sleep(self, request: pb.SleepRequest, context: Context) -> pb.SleepResponse:
        mode, caller = request.mode or pb.PAUSE_MODE_WAIT, unquote(context.peer())
        sleeps = self._control(request.model).sleeps
        return pb.SleepResponse(results=await sleeps.sleep(mode, caller, deadline(context)))

    async def wake(self, request: pb.WakeRequest, context: Context) -> pb.WakeResponse:
        return pb.WakeResponse(results=await self._control(request.model).sleeps.wake())

    async def flush_cache(self, request: pb.FlushCacheRequest, context: Context) -> pb.FlushCacheResponse:
        return pb.FlushCacheResponse(results=some_succeeded(await self._control(request.model).pauses.flush_cache()))

    async def list_adapters(self, request: pb.ListAdaptersRequest, context: Context) -> pb.ListAdaptersResponse:
        return pb.ListAdaptersResponse(adapters=await self._control(request.model).adapters.statuses())

    async def remove_adapter(self, request: pb.RemoveAdapterRequest, context: Context) -> pb.RemoveAdapterResponse:
        control = self._models.with_adapter(request.adapter).control
        return pb.RemoveAdapterResponse(results=await control.adapters.remove(request.adapter))

    async def update_weights(self, requests: AsyncIterator[bytes], context: Context) -> pb.UpdateWeightsResponse:
        parts, broadcasting = _Parts(requests, self._update_idle_seconds), False
        try:
            first = await anext(parts, pb.WeightsPart())
            if not isinstance(first, pb.WeightsPart) or not first.HasField("source"):
                raise invalid("part.source", "an update begins with this")
            broadcasting = first.source.HasField("group")
            control = self._models.for_update(first.source.model, first.source.adapter).control
            first.source.ClearField("model")
            return await control.weights.update(first.source, parts)
        except RolltapError:
            if not broadcasting:  # a trainer that waits in its group sends nothing more until it hears
                await parts.discard()
            raise


class _Parts:
    """The parts of an UpdateWeights call. A caller that stops sending must not keep other updates out for ever."""

    def __init__(self, requests: AsyncIterator[bytes], idle_seconds: float) -> None:
        self._requests = requests
        self._idle_seconds = idle_seconds

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Part:
        try:
            async with asyncio.timeout(self._idle_seconds):
                request = await anext(self._requests)
        except TimeoutError:
            raise idle_error(self._idle_seconds) from None
        return read_data(request) or parse_request(pb.UpdateWeightsRequest, request).part

    async def discard(self) -> None:
        """Reads to the end, because a gRPC client that is still writing can lose the call's status.

        It also lets a trainer finish the collective calls that gather its tensors, which its other ranks wait in.
        """
        with suppress(RolltapError):
            async for _ in self:
                pass
