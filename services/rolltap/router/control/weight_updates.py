"""Updates the fleet's weights. Until some worker commits the update, the fleet goes on serving its version."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, closing, suppress

from rolltap._wire import errors
from rolltap._wire.codec.weight_data import Part
from rolltap._wire.stamps import Version, adapted_stamp, read_stamp
from rolltap.router.control.adapters import check_adapter_room
from rolltap.router.control.lease import Lease
from rolltap.router.control.transaction import Transaction
from rolltap.router.control.upload import no_tensors
from rolltap.router.control.worker_calls import finish_backlog, resuming_if_lost
from rolltap.router.fleet.fleet_adapters import by_name, last_stamp
from rolltap.router.fleet.fleet_weights import next_version
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.shared import SPREAD_SECONDS, SharedState
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation.recorder import Recorder
from rolltap.serving.model.lora import check_adapter_source
from rolltap.serving.model.same_model import TokenizerCheck
from rolltap.serving.options.broadcasts import amend, check_group, tensor_sizes
from rolltap.serving.options.weight_check import read_check
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_pb2 import UpdateWeightsResponse, WeightsPart, WeightsSource
from rolltap.v1.fleet_store_pb2 import StoredFleet, StoredUpdate

log = logging.getLogger(__name__)

MAX_VERSION_BYTES = 128
_MAX_FOLDER_BYTES = 4096
_MAX_LAUNCH_VERSIONS = 64
_POLL_SECONDS = 0.2


class WeightUpdates:
    def __init__(
        self, members: Members, shared: SharedState, recorder: Recorder | None, tokenizer_check: TokenizerCheck
    ) -> None:
        self._members = members
        self._shared = shared
        self._recorder = recorder
        self._tokenizer_check = tokenizer_check

    async def update(
        self, given: WeightsSource, parts: AsyncIterator[Part], *, ranks: Sequence[Worker] = (), numbered: bool = False
    ) -> UpdateWeightsResponse:
        """Raises RolltapError if no worker took the weights.

        Args:
            ranks: The workers that have joined the groups that `parts` name.
            numbered: Whether an update without a version gets its order as its version.
        """
        await self._shared.refresh()
        if given.version or not numbered:
            check_version(given.version)
        await self._check(given)
        if given.folder and given.keep_buffers:
            raise errors.invalid("part.source.keep_buffers", "a folder must hold the whole model")
        if given.HasField("group"):
            check_group(given.group)
            if given.folder:
                raise errors.invalid("part.source.group", "a folder cannot be broadcast")
            ranks = self.receivers()
        if given.folder:
            if not (await anext(parts, WeightsPart(end=True))).end:
                raise errors.invalid("part", "no tensors may follow a folder")
            parts = no_tensors()
        lease = Lease(self._shared)
        source = await self._begin(given, lease)
        is_new_adapter = given.adapter and not self._shared.stamp(given.adapter)
        reply = await lease.hold(self._run(source, parts, lease, ranks))
        if is_new_adapter:  # the caller may send the name to any replica next
            await asyncio.sleep(SPREAD_SECONDS)
        return reply

    async def load_folder(self, given: WeightsSource) -> UpdateWeightsResponse:
        """An update for an engine's route, whose caller need not name a version."""
        return await self.update(given, no_tensors(), numbered=True)

    async def version_name(self) -> str:
        """The fleet's version. Before the first update it is that of the first worker that has one."""
        await self._shared.refresh()
        stamps = (worker.description.weight_version for _, worker in sorted(self._members.workers.items()))
        return read_stamp(self._shared.state.weight_version or next(filter(None, stamps), "")).name

    async def rename(self, version: str) -> None:
        """Gives the weights another name. Only an update changes a stamp, so one worker streams them to all."""
        if version == await self.version_name():
            return
        if stock := [worker.url for worker in self._members.workers.values() if not worker.engine.stages]:
            raise errors.unsupported("new_version", f"{stock[0]} is a stock server: name the version in the update")
        if not (holders := [worker for worker in self.receivers() if not worker.behind]):
            raise errors.error("NO_WORKER", "no healthy worker has the fleet's weights")
        async with aclosing(holders[0].engine.read_weights(holders[0].description.weight_version)) as parts:
            await self.update(WeightsSource(version=version), parts)

    def receivers(self) -> list[Worker]:
        """The workers that a new group gets, in the order of their ranks."""
        workers = [worker for _, worker in sorted(self._members.workers.items())]
        if stock := [worker.url for worker in workers if not worker.engine.stages]:
            problem = f"{stock[0]} is a stock server, which would serve a broadcast's tensors before all have arrived"
            raise errors.unsupported("part.source.group", f"{problem}. Give a folder, or use `rolltap worker`")
        if healthy := [worker for worker in workers if not (worker.problem or worker.description.stopping)]:
            return healthy
        raise errors.error("NO_WORKER", "the fleet has no healthy worker to take the weights")

    async def _check(self, source: WeightsSource) -> None:
        """Refuses what the router can tell is wrong, before any worker hears of the update."""
        if len(source.folder.encode()) > _MAX_FOLDER_BYTES:
            raise errors.invalid("part.source.folder", f"must be at most {_MAX_FOLDER_BYTES} bytes")
        workers = list(self._members.workers.values())
        if source.HasField("check"):
            read_check(source.check, self._members.model)
            if unable := [worker.url for worker in workers if not worker.engine.stages]:
                problem = f"{unable[0]} is a stock server, which cannot try weights without serving them"
                raise errors.unsupported("part.source.check", f"{problem}. `rolltap worker` has no such limit")
        check_adapter_source(source)
        if source.adapter:
            check_adapter_room(source, self._shared)
        elif source.folder:
            await asyncio.to_thread(self._tokenizer_check.check, source.folder)
            for worker in workers:
                await worker.engine.check_folder(source.folder)

    async def _begin(self, given: WeightsSource, lease: Lease) -> WeightsSource:
        """Takes the lease, and returns the source with the update's stamp as its version."""

        def begin(state: StoredFleet) -> None:
            if self._shared.is_leased(state):
                if state.catching_up:
                    return
                pending = read_stamp(state.pending.source.version).name
                raise errors.error("UPDATE_UNDER_WAY", f"the update to {pending!r} has not ended")
            stamps = [worker.loaded(given.adapter) for worker in self._members.workers.values()]
            last = last_stamp(by_name(state).get(given.adapter)) if given.adapter else state.weight_version
            state.pending.CopyFrom(StoredUpdate(source=given))
            for name in ("group", "keep_buffers"):  # a worker that catches up has no use for these
                state.pending.source.ClearField(name)
            version = next_version(given.version, last, stamps)
            if not given.adapter:
                _note_launch_versions(state, [stamp for stamp in stamps if stamp and not read_stamp(stamp).update_id])
            _name_pending(state, version._replace(name=version.name or str(version.update_order)))
            lease.take(state)

        # A worker may have committed an update whose router died, and the new update's order must follow that one's.
        if self._shared.state.pending.source.version:
            healthy = [worker for worker in self._members.workers.values() if not worker.problem]
            await asyncio.gather(*map(self._members.check, healthy))
        await self._shared.change(begin)
        while not lease.is_held(self._shared.state):
            await asyncio.sleep(_POLL_SECONDS)
            await self._shared.change(begin)
        source = WeightsSource()
        source.CopyFrom(given)
        source.version = self._shared.state.pending.source.version
        return source

    async def _checked(
        self, source: WeightsSource, parts: AsyncIterator[Part], lease: Lease, *, broadcasting: bool
    ) -> AsyncIterator[Part]:
        """Passes the parts on. It applies an amendment to `source` and the store, and stamps its version."""

        def store(state: StoredFleet) -> None:
            if lease.is_held(state):
                amend(state.pending.source, amendment)
                _name_pending(state, read_stamp(source.version))

        async for part in parts:
            if isinstance(part, WeightsPart) and part.HasField("broadcast"):
                if not broadcasting:
                    raise errors.invalid("part.broadcast", "needs the source's group")
                tensor_sizes(part.broadcast)
            elif isinstance(part, WeightsPart) and part.HasField("amendment"):
                await self._check(amendment := part.amendment)
                if amendment.version:
                    check_version(amendment.version)
                    amendment.version = read_stamp(source.version)._replace(name=amendment.version).stamp
                amend(source, amendment)
                await self._shared.change(store)
            yield part

    async def _run(
        self, source: WeightsSource, parts: AsyncIterator[Part], lease: Lease, ranks: Sequence[Worker]
    ) -> UpdateWeightsResponse:
        if not self._members.workers:
            raise errors.error("NO_WORKER", "the fleet has no worker to take the weights")
        with closing(Transaction(self._members, source, self._shared.state.update, ranks)) as transaction:
            try:
                await transaction.stage(self._checked(source, parts, lease, broadcasting=bool(ranks)))
                await finish_backlog(self._recorder, self._shared)
                if source.HasField("check"):
                    await transaction.check()
                await run_to_end(self._commit(transaction, source.adapter, source.version, lease))
            except errors.RolltapError as failure:
                version = read_stamp(source.version)
                log.warning("the update to %s failed, and the fleet keeps its weights: %s", version, failure)
                raise
        log.info("the fleet has the weights %s", version := read_stamp(source.version))
        if source.adapter:
            version = read_stamp(adapted_stamp(source.version, self._shared.state.weight_version))
        return UpdateWeightsResponse(
            results=transaction.results, update_id=version.update_id, update_order=version.update_order
        )

    async def _commit(self, transaction: Transaction, adapter: str, stamp: str, lease: Lease) -> None:
        """It runs to its end even if the caller leaves, because some workers may already serve the new weights."""

        def prepare(state: StoredFleet) -> None:
            if not lease.is_held(state):
                raise errors.error("UPDATE_UNDER_WAY", "this update stalled for too long, and another has begun")
            state.pending.folder_fingerprints[:] = sorted(transaction.folder_fingerprints)

        def end(state: StoredFleet) -> None:
            if lease.is_held(state) and stamp in (state.weight_version, last_stamp(by_name(state).get(adapter))):
                state.ClearField("pending")
            elif lease.is_held(state):  # the stamp stays, because a worker whose answer was lost may have committed it
                state.pending.ClearField("folder_fingerprints")

        await self._shared.change(prepare)
        try:
            async with resuming_if_lost(self._shared, transaction.workers):
                await transaction.commit()
            if adapter:
                self._shared.note_adapters({adapter: stamp})
            else:
                self._shared.note_weights(stamp)
            for worker in transaction.workers:
                worker.forgive()
        finally:
            with suppress(errors.RolltapError):  # this replica stores the new weights once the store is back
                await self._shared.change(end)


def check_version(version: str) -> None:
    if not 1 <= len(version.encode()) <= MAX_VERSION_BYTES:
        raise errors.invalid("version", f"must be 1 to {MAX_VERSION_BYTES} bytes")


def _name_pending(state: StoredFleet, version: Version) -> None:
    state.pending.source.version = version.stamp
    if version.name == read_stamp(state.weight_version).name and not state.pending.source.adapter:
        _note_launch_versions(state, [version.name])


def _note_launch_versions(state: StoredFleet, names: Sequence[str]) -> None:
    state.launch_versions[:] = list(dict.fromkeys([*names, *state.launch_versions]))[:_MAX_LAUNCH_VERSIONS]
