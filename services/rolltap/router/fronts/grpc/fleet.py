"""Serves FleetService: the list of workers, pauses and weight updates."""

from collections.abc import AsyncIterator

from rolltap._wire.errors import invalid
from rolltap.router.control.control import Control
from rolltap.router.fronts.grpc.messages import page_size
from rolltap.router.served import ServedModels
from rolltap.serving.rpc.handlers import Context
from rolltap.serving.rpc.unknown_fields import check_known
from rolltap.v1 import fleet_pb2 as pb


class FleetFront:
    def __init__(self, models: ServedModels) -> None:
        self._models = models

    @property
    def _control(self) -> Control:
        return self._models.resolve().control

    async def list_workers(self, request: pb.ListWorkersRequest, context: Context) -> pb.ListWorkersResponse:
        workers, state = await self._control.membership.workers()
        size = page_size(request.page_size)
        urls = sorted(url for url in workers if url > request.page_token)
        return pb.ListWorkersResponse(
            workers=[workers[url].status() for url in urls[:size]],
            next_page_token=urls[size - 1] if len(urls) > size else "",
            weight_version=state.weight_version,
            paused=state.paused,
        )

    async def add_worker(self, request: pb.AddWorkerRequest, context: Context) -> pb.AddWorkerResponse:
        return pb.AddWorkerResponse(worker=await self._control.membership.add(request.url))

    async def drain_worker(self, request: pb.DrainWorkerRequest, context: Context) -> pb.DrainWorkerResponse:
        await self._control.membership.drain(request.url)
        return pb.DrainWorkerResponse()

    async def remove_worker(self, request: pb.RemoveWorkerRequest, context: Context) -> pb.RemoveWorkerResponse:
        await self._control.membership.remove(request.url)
        return pb.RemoveWorkerResponse()

    async def pause(self, request: pb.PauseRequest, context: Context) -> pb.PauseResponse:
        return pb.PauseResponse(results=await self._control.pauses.pause(request.mode or pb.PAUSE_MODE_WAIT))

    async def resume(self, request: pb.ResumeRequest, context: Context) -> pb.ResumeResponse:
        return pb.ResumeResponse(results=await self._control.pauses.resume())

    async def flush_cache(self, request: pb.FlushCacheRequest, context: Context) -> pb.FlushCacheResponse:
        return pb.FlushCacheResponse(results=await self._control.pauses.flush_cache())

    async def update_weights(
        self, requests: AsyncIterator[pb.UpdateWeightsRequest], context: Context
    ) -> pb.UpdateWeightsResponse:
        parts = _parts(requests)
        first = await anext(parts, pb.WeightsPart())
        if not first.HasField("source"):
            raise invalid("part.source", "an update begins with this")
        return pb.UpdateWeightsResponse(results=await self._control.weights.update(first.source, parts))


async def _parts(requests: AsyncIterator[pb.UpdateWeightsRequest]) -> AsyncIterator[pb.WeightsPart]:
    async for request in requests:
        check_known(request)
        yield request.part
