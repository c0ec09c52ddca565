"""The worker's RPCs for weights, for any backend. One update runs at a time."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from functools import partial

from rolltap._wire import errors
from rolltap._wire.codec.weight_data import Part, WeightData, read_data
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap.serving.process.tasks import run_to_end
from rolltap.serving.rpc.handlers import parse_request
from rolltap.serving.rpc.unknown_fields import check_known
from rolltap.v1 import worker_pb2 as pb
from rolltap.worker.backend import Backend, Report
from rolltap.worker.rpc.broadcasts import Groups
from rolltap.worker.rpc.transaction import Transaction

log = logging.getLogger(__name__)

# A router that sends nothing for this long has frozen or gone. Its update is dropped, since it may be holding rollouts.
SILENCE_SECONDS = 20.0


class Updates:
    def __init__(self, backend: Backend) -> None:
        self.version = backend.describe().weight_version  # of the committed weights; the backend's differs in a check
        self.groups = Groups(backend)
        self.adapters: dict[str, str] = {}  # the version of each committed adapter
        self._backend = backend
        self._switches = 0  # how often the backend's weights have begun to change
        self._transaction: Transaction | None = None
        self._tasks: set[asyncio.Task[None]] = set()  # the update under way, and any that is replacing it
        self._turn = asyncio.Lock()

    @property
    def under_way(self) -> bool:
        return any(not task.done() for task in self._tasks)

    def deliver(self, reports: Mapping[Hashable, Report]) -> None:
        if self._transaction and (checker := self._transaction.checker) and (report := reports.get(checker)):
            checker.report(report)

    def lose_backend(self, failure: RolltapError) -> None:
        if self._transaction and self._transaction.checker:
            self._transaction.checker.fail(failure)

    async def update(self, requests: AsyncIterator[pb.UpdateWorkerRequest]) -> None:
        async def parts() -> AsyncIterator[Part]:
            async for request in requests:
                check_known(request)
                yield request.part

        async def work(transaction: Transaction) -> None:
            await transaction.stage(parts())
            await transaction.commit()

        await self._run(work, replacing=False)

    async def update_in_steps(self, requests: AsyncIterator[bytes]) -> AsyncIterator[pb.StageUpdateResponse]:
        first = _parsed(await _next(requests))
        answers: asyncio.Queue[pb.StageUpdateResponse | None] = asyncio.Queue()
        work = partial(self._take_steps, first, requests, answers.put_nowait)
        running = asyncio.create_task(self._run(work, replacing=not first.HasField("catch_up")))
        running.add_done_callback(lambda _: answers.put_nowait(None))
        try:
            while (answer := await answers.get()) is not None:
                yield answer
        finally:
            running.cancel()
        try:
            running.result()
        except RolltapError as failure:
            log.warning("dropped a weight update: %s", failure)
            yield pb.StageUpdateResponse(error=errors.to_message(failure))
            async for _ in requests:  # the call stays open until the router has stopped writing
                pass
        else:
            yield pb.StageUpdateResponse()

    async def remove_adapter(self, name: str, version: str) -> None:
        async def remove() -> None:
            async with self._turn:
                if self.adapters.get(name) == version:
                    self._note_switch()
                    await self._backend.remove_adapter(name)
                    del self.adapters[name]
                    log.info("removed the adapter %r", name)

        await run_to_end(remove())

    async def read_weights(self, version: str, adapter: str) -> AsyncIterator[pb.ReadWeightsResponse | bytes]:
        switches = self._switches
        if version != self._stamp(adapter) or (self._transaction and self._transaction.switched):
            raise error("OTHER_WEIGHTS", f"the worker does not have the weights {version!r} loaded")
        async for part in self._backend.weights(adapter):
            if self._switches != switches:
                raise error("OTHER_WEIGHTS", "the worker's weights changed while they were being read")
            yield part.message() if isinstance(part, WeightData) else pb.ReadWeightsResponse(part=part)

    async def _take_steps(
        self,
        first: pb.StageUpdateRequest,
        requests: AsyncIterator[bytes],
        answer: Callable[[pb.StageUpdateResponse], None],
        transaction: Transaction,
    ) -> None:
        async def parts() -> AsyncIterator[Part]:
            yield first.part
            while True:
                request = await _next(requests)
                yield read_data(request) or _parsed(request).part

        catch_up = first.catch_up if first.HasField("catch_up") else None
        if catch_up and catch_up.replaces != (own := self._stamp(first.part.source.adapter)):
            raise error("OTHER_WEIGHTS", f"the worker has the weights {own!r}, not {catch_up.replaces!r}")
        fingerprints = catch_up.folder_fingerprints if catch_up else None
        await transaction.stage(parts(), fingerprints, partial(answer, pb.StageUpdateResponse(received=True)))
        answer(pb.StageUpdateResponse(folder_fingerprint=transaction.folder_fingerprint))
        while (step := _parsed(await _next(requests)).step) == pb.UPDATE_STEP_CHECK:
            await transaction.check()
            answer(pb.StageUpdateResponse())
        if step != pb.UPDATE_STEP_COMMIT:
            raise invalid("step", "only a step may follow the end of the weights")
        await transaction.commit()

    async def _run(self, work: Callable[[Transaction], Awaitable[None]], *, replacing: bool) -> None:
        """Runs an update in its own task, so that a later update can cancel it and this call can say so."""
        if self.under_way and not replacing:
            raise error("UPDATE_UNDER_WAY", "the worker is taking another update; send this one when that has ended")
        for other in self._tasks:
            other.cancel()
        task = asyncio.create_task(self._transact(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise error("UPDATE_UNDER_WAY", "a later update has replaced this one on the worker")
        task.result()

    async def _transact(self, work: Callable[[Transaction], Awaitable[None]]) -> None:
        async with self._turn:
            transaction = self._transaction = Transaction(
                self._backend, self.groups, self._note_switch, self._note_commit
            )
            try:
                await work(transaction)
            finally:
                await transaction.close()

    def _note_switch(self) -> None:
        self._switches += 1

    def _stamp(self, adapter: str) -> str:
        return self.adapters.get(adapter, "") if adapter else self.version

    def _note_commit(self, adapter: str, version: str) -> None:
        if adapter:
            self.adapters[adapter] = version
            log.info("now serving %r as the adapter %r", version, adapter)
        else:
            self.version = version
            log.info("now serving the weights %r", version)


def _parsed(request: bytes) -> pb.StageUpdateRequest:
    return parse_request(pb.StageUpdateRequest, request)


async def _next(requests: AsyncIterator[bytes]) -> bytes:
    """Returns the next request that is not just a sign of life."""
    while True:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                request = await anext(requests, None)
        except TimeoutError:
            raise error("DEADLINE_EXCEEDED", f"the router sent nothing for {SILENCE_SECONDS:g} seconds") from None
        if request is None:
            raise invalid("step", "the call ended before its commit")
        if request:
            return request
