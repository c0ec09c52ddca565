"""Gives the fleet's weights and adapters to workers that lack them: new or restarted ones, or after a missed update."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, closing, suppress
from dataclasses import dataclass
from functools import partial

from rolltap._wire.codec.weight_data import Part
from rolltap._wire.errors import RolltapError, from_message
from rolltap._wire.stamps import read_stamp
from rolltap.router.control.adapters import unload
from rolltap.router.control.lease import Lease
from rolltap.router.control.upload import no_tensors
from rolltap.router.control.worker_calls import call_worker, resuming_if_lost, unless_down
from rolltap.router.engines.base import DAMAGED
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fleet.worker import Worker
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks
from rolltap.v1.fleet_pb2 import WeightsPart, WeightsSource
from rolltap.v1.fleet_store_pb2 import StoredUpdate
from rolltap.v1.worker_pb2 import CatchUp

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 60.0
_MAX_COPIES = 8  # the most streams from peers that pass through this replica at once
_PEERS_TRIED = 3
_DEFAULT_LAUNCH_VERSION = "0"
# With these, the worker or its peer has moved on since its last health check, which is no failure.
_OVERTAKEN = ("UPDATE_UNDER_WAY", "OTHER_WEIGHTS")


@dataclass(frozen=True)
class _Source:
    update: StoredUpdate
    peer: Worker | None = None  # None means the update's folder
    peer_stamp: str = ""

    def __str__(self) -> str:
        return self.peer.url if self.peer else repr(self.update.source.folder)


class CatchUps:
    """Runs on every replica. rolltap's worker refuses overlapping loads, and the lease protects stock servers."""

    def __init__(self, members: Members, shared: SharedState) -> None:
        self._members = members
        self._shared = shared
        self._busy: set[Worker] = set()
        self._copies = asyncio.Semaphore(_MAX_COPIES)
        self._tasks = Tasks(stops_service("a task that brings workers up to date"))

    def start(self) -> None:
        self._tasks.start(self._watch())

    async def close(self) -> None:
        await self._tasks.close()

    async def _watch(self) -> None:
        while True:
            due = [worker for worker in self._members.workers.values() if self._is_due(worker)]
            stock = [worker for worker in due if not worker.engine.stages]
            for group in [[worker] for worker in due if worker.engine.stages] + ([stock] if stock else []):
                self._busy.update(group)
                self._tasks.start(self._catch_up_group(group))
            await asyncio.sleep(_POLL_SECONDS)

    def _is_due(self, worker: Worker) -> bool:
        described = worker.description
        if worker in self._busy or worker.problem or described.stopping or described.updating:
            return False
        if not worker.engine.stages and self._shared.updating:
            return False
        return worker.checked_at >= worker.doubted_at and bool(_due(worker))

    async def _catch_up_group(self, workers: list[Worker]) -> None:
        try:
            if workers[0].engine.stages:
                await self._catch_up(workers[0])
            else:
                with suppress(RolltapError):  # the store is down
                    await self._catch_up_stock(workers)
        finally:
            self._busy.difference_update(workers)

    async def _catch_up_stock(self, workers: list[Worker]) -> None:
        """A stock server would mix two loads that overlap, so this keeps updates and other replicas out."""
        lease = Lease(self._shared)

        async def load() -> None:
            async with resuming_if_lost(self._shared, workers):
                await asyncio.gather(*map(self._catch_up, workers))

        if await lease.try_for_upkeep():
            await lease.hold(load())

    async def _catch_up(self, worker: Worker) -> None:
        await self._members.check(worker)
        for adapter in _due(worker):
            if not worker.problem and adapter in _due(worker):
                await self._bring(worker, adapter)

    async def _bring(self, worker: Worker, adapter: str) -> None:
        """Gives the worker the fleet's version of an adapter, or of the base weights."""
        problems, target = [], self._shared.stamp(adapter)
        if adapter and not target:
            return await self._unload(worker, adapter)
        for source in self._adapter_sources(worker, adapter) if adapter else self._sources(worker):
            result = await call_worker(self._members, worker, partial(self._load, source))
            if not result.HasField("error"):
                worker.forget_catch_up_failures(adapter)
                log.info("%s has caught up with %s, from %s", worker.url, read_stamp(target), source)
                return
            if (failure := from_message(result.error)).reason in _OVERTAKEN:
                await self._members.check(worker)
                return await asyncio.sleep(_FIRST_RETRY_SECONDS)
            problems.append(f"from {source}: {failure}")
        earlier = worker.catch_up_failure(adapter)
        wait = min(2 * earlier.wait, _LAST_RETRY_SECONDS) if earlier and problems else _FIRST_RETRY_SECONDS
        worker.note_catch_up_failure(adapter, target, "; ".join(problems) or "no folder or peer has them", wait)
        self._members.on_change(None)

    async def _unload(self, worker: Worker, adapter: str) -> None:
        stamp = worker.loaded(adapter)
        with suppress(RolltapError):
            await self._shared.refresh()  # another replica may have just loaded the adapter
            self._shared.note_adapters({adapter: stamp})
            if self._shared.stamp(adapter) or worker.loaded(adapter) != stamp:
                return
            if not (await call_worker(self._members, worker, partial(unload, adapter))).HasField("error"):
                return
        worker.note_catch_up_failure(adapter, "", "it could not unload the adapter", _FIRST_RETRY_SECONDS)

    def _adapter_sources(self, worker: Worker, adapter: str) -> Iterator[_Source]:
        stored, update = self._shared.adapters[adapter], StoredUpdate()
        update.CopyFrom(stored.update)
        if stored.base_version != self._shared.state.weight_version:
            update.source.ClearField("check")
        if update.folder_fingerprints:
            yield _Source(update)
        if worker.engine.stages:
            yield from self._peer_sources(update)

    def _peer_sources(self, update: StoredUpdate) -> list[_Source]:
        adapter, target = update.source.adapter, update.source.version
        workers = (each for each in self._members.workers.values() if each.engine.stages and not each.problem)
        peers = [each for each in workers if each.loaded(adapter) == target]
        return [_Source(update, peer, target) for peer in random.sample(peers, min(len(peers), _PEERS_TRIED))]

    def _sources(self, worker: Worker) -> Iterator[_Source]:
        state, own = self._shared.state, worker.description.weight_version
        target = state.weight_version
        update = state.update if state.update.source.version else StoredUpdate(source=WeightsSource(version=target))
        if update.folder_fingerprints:
            yield _Source(update)
        if not worker.engine.stages:
            # The router that began this load has died. Its update passed every check, so it may go ahead.
            later = read_stamp(state.pending.source.version).update_order > read_stamp(target).update_order
            if own == DAMAGED and later and state.pending.folder_fingerprints and not state.pending.source.adapter:
                yield _Source(state.pending)
            return
        if from_peers := self._peer_sources(update):
            yield from from_peers
        elif own == read_stamp(target).name and own not in (_DEFAULT_LAUNCH_VERSION, *state.launch_versions):
            yield _Source(update, worker, own)  # its operator says, with --weight-version, that it has these weights

    async def _load(self, source: _Source, worker: Worker) -> None:
        given, fingerprints = WeightsSource(), source.update.folder_fingerprints
        given.CopyFrom(source.update.source)
        catch_up = CatchUp(replaces=worker.loaded(given.adapter), folder_fingerprints=fingerprints)
        async with AsyncExitStack() as stack:
            parts: AsyncIterator[Part] = no_tensors()
            if peer := source.peer:
                given.ClearField("folder")
                await stack.enter_async_context(self._copies)
                stream = peer.engine.read_weights(source.peer_stamp, given.adapter)
                parts = _while_healthy(peer, await stack.enter_async_context(aclosing(stream)))
                if given.adapter and isinstance(first := await anext(parts, None), WeightsPart):
                    given.adapter_config = first.source.adapter_config
            update = stack.enter_context(closing(worker.engine.open_update(given, StoredUpdate(), catch_up)))
            await update.stage(parts)
            await update.commit()


def _due(worker: Worker) -> list[str]:
    """What the worker lacks, less what has failed too recently. "" is the base weights, which adapters wait for."""
    lacking = [""] if worker.behind else worker.adapters_behind
    now = time.monotonic()
    return [name for name in lacking if not ((failure := worker.catch_up_failure(name)) and now < failure.retry_at)]


async def _while_healthy(peer: Worker, parts: AsyncIterator[Part]) -> AsyncIterator[Part]:
    """Passes a peer's parts on, and fails if the peer fails a health check, since a frozen one would never end."""
    while part := await unless_down(peer, anext(parts, None)):
        yield part
