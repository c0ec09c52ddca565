"""Lists and removes a model's adapters. `WeightUpdates` loads them."""

import asyncio
from functools import partial

from rolltap._wire import errors
from rolltap._wire.stamps import adapted_stamp, read_stamp
from rolltap.router.control.worker_calls import call_workers, finish_backlog, resuming_if_lost, some_succeeded
from rolltap.router.fleet.fleet_adapters import by_name, set_adapter, set_removed
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation.recorder import Recorder
from rolltap.serving.model.lora import MAX_ADAPTERS, NAME_FIELD
from rolltap.v1.fleet_pb2 import AdapterStatus, WeightsSource, WorkerResult
from rolltap.v1.fleet_store_pb2 import StoredFleet


class Adapters:
    def __init__(self, members: Members, shared: SharedState, recorder: Recorder | None) -> None:
        self._members = members
        self._shared = shared
        self._recorder = recorder

    async def statuses(self) -> list[AdapterStatus]:
        await self._shared.refresh()
        healthy = [worker for worker in self._members.workers.values() if not worker.problem]
        return [
            AdapterStatus(
                name=name,
                workers=sorted(worker.url for worker in healthy if not worker.lacks(name)),
                **read_stamp(adapted_stamp(stamp, self._shared.state.weight_version)).fields(),
            )
            for name in sorted(self._shared.adapters)
            if (stamp := self._shared.stamp(name))
        ]

    async def folders(self) -> dict[str, str]:
        """The folder that each adapter came from, or "" for one whose tensors were streamed."""
        await self._shared.refresh()
        return {name: each.update.source.folder for name, each in self._shared.adapters.items() if not each.removed}

    async def remove(self, name: str) -> list[WorkerResult]:
        """The removal counts once it is stored. A worker that misses it gets no requests for the adapter."""

        def remove(state: StoredFleet) -> None:
            if name not in by_name(state):
                raise errors.error("NOT_FOUND", f"the router has no adapter {name[:128]!r}", field="adapter")
            if state.pending.source.adapter == name:
                if self._shared.is_leased(state) and not state.catching_up:
                    raise errors.error("UPDATE_UNDER_WAY", f"the update of the adapter {name!r} has not ended")
                set_adapter(state, name, state.pending.source.version)  # a worker that is down may have committed it
            set_removed(state, name)

        await finish_backlog(self._recorder, self._shared)
        await self._shared.change(remove)
        workers = [worker for worker in self._members.workers.values() if not worker.problem]
        await asyncio.gather(*map(self._members.check, workers))
        holders = [worker for worker in workers if worker.loaded(name) and not self._shared.stamp(name)]
        async with resuming_if_lost(self._shared, holders):
            return some_succeeded(await call_workers(self._members, holders, partial(unload, name)))


async def unload(adapter: str, worker: Worker) -> None:
    await worker.engine.remove_adapter(adapter, worker.loaded(adapter))


def check_adapter_room(source: WeightsSource, shared: SharedState) -> None:
    if not shared.stamp(source.adapter) and sum(not each.removed for each in shared.adapters.values()) >= MAX_ADAPTERS:
        raise errors.invalid(NAME_FIELD, f"the model has {MAX_ADAPTERS} adapters already: remove one")
