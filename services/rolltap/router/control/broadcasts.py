"""A weight update that a trainer drives through several calls, as vLLM's and SGLang's routes have it.

The calls become the parts of one ordinary update. Its state is this replica's, so all the calls must come here.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rolltap._wire import errors
from rolltap._wire.codec.weight_data import Part
from rolltap.router.control.transaction import broadcast_failure
from rolltap.router.control.weight_updates import WeightUpdates
from rolltap.router.control.worker_calls import call_worker, call_workers
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.worker import Worker
from rolltap.serving.options.broadcasts import MAX_GROUPS, check_group
from rolltap.v1.fleet_pb2 import (
    UpdateWeightsResponse,
    WeightsBroadcast,
    WeightsGroup,
    WeightsPart,
    WeightsSource,
    WeightsTensor,
)

log = logging.getLogger(__name__)


@dataclass
class JoinedGroup:
    senders: int  # the trainer's ranks
    packing: WeightsBroadcast  # the group's name, and the layout that its broadcasts have unless they say otherwise
    last_tensors: dict[int, Sequence[WeightsTensor]] = field(default_factory=dict)  # by the rank that sent them


class Broadcasts:
    def __init__(self, members: Members, weights: WeightUpdates, idle_seconds: float) -> None:
        self._members = members
        self._weights = weights
        self._idle_seconds = idle_seconds
        self._groups: dict[str, JoinedGroup] = {}
        self._ranks: list[Worker] = []  # the workers in each of the groups
        self._update: _OpenUpdate | None = None

    @property
    def begun(self) -> bool:
        """Whether an update has begun and has not been finished, even if it has failed."""
        return self._update is not None

    @property
    def ends_at_resume(self) -> bool:
        return self._update is not None and self._update.ends_at_resume

    async def join(self, group: WeightsGroup, packing: WeightsBroadcast) -> None:
        """Has the workers join as the ranks from `group.rank` on. It drops an update that was left unfinished."""
        check_group(group)
        ranks = self._weights.receivers()
        if group.size - group.rank != len(ranks):
            problem = f"the fleet has {len(ranks)} healthy workers, each of which is one rank, so it must be"
            raise errors.invalid("world_size", f"{problem} {group.rank + len(ranks)}, not {group.size}")
        await self.close()
        if ranks != self._ranks:
            self._groups, self._ranks = {}, ranks
        self._groups.pop(group.name, None)
        if len(self._groups) >= MAX_GROUPS:
            raise errors.invalid("group_name", f"the workers are in {MAX_GROUPS} groups, which is the limit")

        async def join(worker: Worker) -> None:
            own = WeightsGroup()
            own.CopyFrom(group)
            own.rank += ranks.index(worker)
            result = await call_worker(self._members, worker, lambda _: worker.engine.join_group(own))
            if result.HasField("error"):
                raise broadcast_failure(result)

        joining = [asyncio.create_task(join(worker)) for worker in ranks]
        try:
            await asyncio.gather(*joining)
        finally:
            for task in joining:
                task.cancel()
            await asyncio.gather(*joining, return_exceptions=True)
        packing.group = group.name
        self._groups[group.name] = JoinedGroup(group.rank, packing)

    async def leave(self, name: str) -> None:
        """Leaving a group that is not there does nothing."""
        self._groups.pop(name, None)
        workers = [worker for worker in self._members.workers.values() if not worker.problem]
        await call_workers(self._members, workers, lambda each: each.engine.leave_group(name))

    def group(self, name: str) -> JoinedGroup:
        if name not in self._groups:
            problem = f"this router has no group {name[:255]!r}: initialize it, and send all of an update's calls here"
            raise errors.error("NOT_FOUND", problem)
        return self._groups[name]

    async def begin(self, *, ends_at_resume: bool = False) -> None:
        """Returns once every worker is ready for the first broadcast."""
        if self._update and not self._update.task.done():
            raise errors.error("UPDATE_UNDER_WAY", "an update has begun and has not been finished")
        if not self._groups:
            raise errors.error("NOT_FOUND", "this router has no group: initialize one, and send an update's calls here")
        if gone := [worker.url for worker in self._ranks if self._members.workers.get(worker.url) is not worker]:
            raise errors.error("WORKER_FAILED", f"{gone[0]} has left the fleet: initialize the group again")
        # Trainers send their parameters alone, since the engines keep whatever an update leaves out.
        run = partial(self._weights.update, WeightsSource(keep_buffers=True), ranks=self._ranks, numbered=True)
        update = self._update = _OpenUpdate(run, self._idle_seconds, ends_at_resume)
        try:
            for name in list(self._groups):
                await update.send(WeightsPart(broadcast=WeightsBroadcast(group=name)))
        except errors.RolltapError:
            self._forget(update)
            raise

    async def receive(self, broadcast: WeightsBroadcast) -> None:
        """Returns once every worker has staged the tensors that the trainer is broadcasting."""
        await self._open().send(WeightsPart(broadcast=broadcast))

    async def amend(self, amendment: WeightsSource) -> None:
        if amendment.ListFields():
            await self._open().send(WeightsPart(amendment=amendment))

    async def finish(self, amendment: WeightsSource) -> UpdateWeightsResponse:
        update = self._open()
        try:
            await self.amend(amendment)
            await update.send(WeightsPart(end=True))
        finally:
            self._forget(update)
        return update.task.result()

    async def close(self) -> None:
        if update := self._update:
            self._update = None
            update.task.cancel()
            await asyncio.wait([update.task])

    def _forget(self, update: "_OpenUpdate") -> None:
        if self._update is update:
            self._update = None

    def _open(self) -> "_OpenUpdate":
        if self._update is None:
            raise errors.error("NOT_FOUND", "no update has begun on this router: send all of an update's calls here")
        return self._update


class _OpenUpdate:
    """Runs an update in a task of its own. Once that has failed, each later call gets its error."""

    def __init__(
        self,
        run: Callable[[AsyncIterator[Part]], Coroutine[Any, Any, UpdateWeightsResponse]],
        idle_seconds: float,
        ends_at_resume: bool,
    ) -> None:
        self.ends_at_resume = ends_at_resume
        self._idle_seconds = idle_seconds
        self._parts: asyncio.Queue[tuple[WeightsPart, asyncio.Future[None]]] = asyncio.Queue()
        self.task = asyncio.create_task(run(self._read()), context=Context())  # it outlives the call that began it
        self.task.add_done_callback(_log_fault)

    async def send(self, part: WeightsPart) -> None:
        """Returns when the update asks for the next part, or has ended. A caller that leaves drops the update."""
        taken: asyncio.Future[Any] = asyncio.Future()
        self._parts.put_nowait((part, taken))
        try:
            await asyncio.wait([taken, self.task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        if self.task.cancelled():
            raise errors.error("WORKER_FAILED", "the update was dropped, since one of its calls was cut off")
        if self.task.done():
            self.task.result()

    async def _read(self) -> AsyncIterator[Part]:
        while True:
            try:
                async with asyncio.timeout(self._idle_seconds):
                    part, taken = await self._parts.get()
            except TimeoutError:
                raise idle_error(self._idle_seconds) from None
            yield part
            taken.set_result(None)


def idle_error(seconds: float) -> errors.RolltapError:
    problem = f"the update was dropped, since nothing came for {seconds:g} seconds"
    return errors.error("DEADLINE_EXCEEDED", f"{problem} (--update-idle-seconds)")


def _log_fault(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (failure := task.exception()) and not isinstance(failure, errors.RolltapError):
        log.error("a weight update failed", exc_info=failure)
