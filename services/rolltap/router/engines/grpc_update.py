"""One weight update on rolltap's own worker: the router's side of a StageUpdate call."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import grpc

from rolltap._wire import errors
from rolltap._wire.codec.weight_data import Part, WeightData
from rolltap.v1 import worker_pb2 as pb
from rolltap.v1.fleet_pb2 import WeightsPart, WeightsSource

# The worker drops an update after 20 seconds of silence.
_HEARTBEAT_SECONDS = 4.0


class GrpcUpdate:
    def __init__(
        self,
        open_call: Callable[[], Any],
        translating: Callable[[], AbstractContextManager[None]],
        source: WeightsSource,
        catch_up: pb.CatchUp | None,
    ) -> None:
        """`translating` turns gRPC's errors into RolltapError."""
        self._open_call = open_call
        self._translating = translating
        self._first = pb.StageUpdateRequest(part=WeightsPart(source=source), catch_up=catch_up)
        self._call: Any = None
        self._heartbeat: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()

    async def stage(self, parts: AsyncIterator[Part]) -> bytes:
        received = asyncio.Semaphore(0)

        async def upload() -> None:
            async for part in parts:
                await self._write(part if isinstance(part, WeightData) else pb.StageUpdateRequest(part=part))
                if part.HasField("broadcast"):
                    await received.acquire()

        async def staged() -> pb.StageUpdateResponse:
            while (answer := await self._answer()).received:
                received.release()
            return answer

        self._call = self._open_call()
        await self._write(self._first)
        self._heartbeat = asyncio.create_task(self._beat())
        uploading, answer = asyncio.create_task(upload()), asyncio.create_task(staged())
        try:
            await asyncio.wait([uploading, answer], return_when=asyncio.FIRST_COMPLETED)
            if uploading.done():
                uploading.result()
            return (await answer).folder_fingerprint
        finally:
            uploading.cancel()
            answer.cancel()
            await asyncio.gather(uploading, answer, return_exceptions=True)

    async def check(self) -> None:
        await self._write(pb.StageUpdateRequest(step=pb.UPDATE_STEP_CHECK))
        await self._answer()

    async def commit(self) -> None:
        await self._write(pb.StageUpdateRequest(step=pb.UPDATE_STEP_COMMIT))
        await self._answer()

    def close(self) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()
        if self._call is not None:
            self._call.cancel()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            await self._write(pb.StageUpdateRequest())

    async def _write(self, request: pb.StageUpdateRequest | WeightData) -> None:
        message = request.message() if isinstance(request, WeightData) else request.SerializeToString()
        async with self._writing:
            with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the call has ended, and `_answer` says why
                await self._call.write(message)

    async def _answer(self) -> pb.StageUpdateResponse:
        with self._translating():
            data = await self._call.read()
        if not isinstance(data, bytes):
            raise errors.error("WORKER_LOST", "the worker ended the update without an answer")
        answer = pb.StageUpdateResponse.FromString(data)
        if answer.HasField("error"):
            raise errors.from_message(answer.error)
        return answer
