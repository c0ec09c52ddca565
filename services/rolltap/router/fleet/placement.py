"""The queue of jobs that wait for a worker."""

import asyncio
import copy
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from rolltap._wire import errors
from rolltap._wire.stamps import read_stamp
from rolltap.router.config import RouterConfig
from rolltap.router.fleet.adapter_names import AdapterNames
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.pause_status import PauseStatus
from rolltap.router.fleet.policies import new_policy
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fleet.worker import PAUSED, SERVING, STALE, UPDATING, Worker
from rolltap.router.request import Prompt, Request
from rolltap.router.weight_pin import WeightPin
from rolltap.serving.process.callers import FairQueue
from rolltap.v1.fleet_pb2 import WorkerState


@dataclass(frozen=True, eq=False)
class WaitingJob:
    request: Request
    prompt: Prompt
    rollouts: int
    start: Callable[[Worker], None]  # submits the job
    left: Worker | None = None  # the worker that the job is leaving, avoided until that worker's next health check
    since: float = field(default_factory=time.monotonic)
    weight_version: str | None = None  # set if the job must run on this version


class Placement:
    def __init__(self, members: Members, shared: SharedState, config: RouterConfig) -> None:
        self.model = members.model
        self.pause = PauseStatus(shared, config.pause_alarm_seconds)
        self.adapters = AdapterNames(shared)
        self._members = members
        self._shared = shared
        self._config = config
        self._policy = new_policy(config.policy)
        # Jobs that move between workers go before new jobs. A call queues one new job at a time.
        self._moving: FairQueue[tuple[WaitingJob, asyncio.Future[None]]] = FairQueue()
        self._new: FairQueue[tuple[WaitingJob, asyncio.Future[None]]] = FairQueue()
        self._review_due = False
        self._jobs = itertools.count()
        members.on_change = self.review

    @property
    def queued_calls(self) -> int:
        return len(self._new)

    @property
    def workers(self) -> list[Worker]:
        return list(self._members.workers.values())

    @property
    def can_serve(self) -> bool:
        """Whether some worker serves, or will once a pause or an update has ended."""
        return any(worker.condition()[0] in (SERVING, PAUSED, UPDATING) for worker in self._members.workers.values())

    def able(self, request: Request) -> list[Worker]:
        """Returns the known workers that can honour a request, healthy or not. If all refuse it, raises a refusal."""
        if request.adapter:
            self.adapters.require(request.adapter)
        refusals = {w: w.refusal(request) for w in self._members.workers.values() if w.description.model.name}
        able = [worker for worker, refusal in refusals.items() if refusal is None]
        if refusals and not able:
            # Prefer the refusal of a worker that has the hooks, which says what is wrong with the request.
            ranked = sorted(refusals, key=lambda worker: worker.lacks_hooks_for(request))
            raise copy.copy(next(filter(None, map(refusals.get, ranked))))
        if refusals and request.may_recompute:
            if not any(worker.captures for worker in refusals):
                problem = "no worker can capture; add one of rolltap's own, started with --telemetry"
                raise errors.unsupported("capture.allow_recompute", problem)
            self.able(request.rescoring)
        return able

    def serving(self, request: Request, left: Worker | None = None, version: str | None = None) -> list[Worker]:
        """Returns the workers that can take a request now.

        The list is empty if the request must wait for a paused or updating worker. Raises NO_WORKER if there is no
        worker to wait for.
        """
        conditions = {
            worker: self._condition(worker, request, version) for worker in self.able(request) if worker is not left
        }
        if not any(state in (SERVING, PAUSED, UPDATING) for state, _ in conditions.values()):
            problems = "; ".join(f"{worker.url}: {detail}" for worker, (_, detail) in conditions.items())
            message = f"no worker can take this request ({problems or 'none has answered'})"
            raise errors.error("NO_WORKER", message, retry_after=1)
        return [worker for worker, (state, _) in conditions.items() if state == SERVING]

    def has_destination(self, request: Request) -> bool:
        """Whether some worker could take over a rollout. An updating worker does not count: its update may fail."""
        workers = self._members.workers.values()
        able = (worker for worker in workers if not worker.refusal(request) and _has(worker, request))
        return any(self._condition(worker, request)[0] in (SERVING, PAUSED) for worker in able)

    def admit(self, request: Request) -> None:
        """Refuses a new call that no worker can take, or that finds the queue full."""
        has_room = any(worker.has_room(request, request.n) for worker in self.serving(request))
        limit = self._config.max_queued_calls
        if len(self._new) >= limit and (self._new or not has_room):
            cause = self.pause if self.pause.paused else "they are full or paused"
            message = f"{limit} calls wait for the workers (--max-queued-calls): {cause}"
            raise errors.error("OVERLOADED", message, retry_after=1)

    async def refresh(self) -> None:
        """Learns of an update that another replica has just ended, without waiting for the next poll of the store."""
        with suppress(errors.RolltapError):
            await self._shared.refresh()

    async def place(self, job: WaitingJob) -> None:
        """Returns once the job has started."""
        queue = self._moving if job.left else self._new
        placed = asyncio.get_running_loop().create_future()
        queue.add((job, placed))
        if len(self._moving) + len(self._new) == 1:
            self._place_all()
        else:
            self.review()
        try:
            await placed
        finally:
            if queue.remove((job, placed)):  # the job was cancelled, and may have been holding later jobs back
                self.review()

    def review(self) -> None:
        """Schedules another attempt to place the waiting jobs. Call it when a worker's load or condition changes."""
        if (self._moving or self._new) and not self._review_due:
            self._review_due = True
            asyncio.get_running_loop().call_soon(self._place_all)

    def _condition(self, worker: Worker, request: Request, version: str | None = None) -> tuple[WorkerState, str]:
        """Returns the worker's state and its reason, taking into account the weights that this request needs."""
        state, detail = worker.condition(request.adapter)
        own = worker.stamp(request.adapter)
        if state not in (SERVING, PAUSED):
            return state, detail
        if version not in (None, own):
            return STALE, f"it has the weights {read_stamp(own)}, not {read_stamp(version or '')}"
        if request.may_recompute and not worker.captures:
            scorers = (other for other in self._members.workers.values() if not other.refusal(request.rescoring))
            states = {self._condition(scorer, request.rescoring, own)[0] for scorer in scorers}
            if not states & {SERVING, PAUSED}:
                problem = f"no worker that captures serves its weights {read_stamp(own)}"
                return UPDATING if UPDATING in states else STALE, problem
        return state, detail

    def _pinned(self, serving: list[Worker], pin: WeightPin, request: Request) -> list[Worker]:
        """Returns those of the serving workers that have the pinned weights. Raises if no worker is worth waiting for.

        Workers can serve different weights only before the fleet's first update.
        """
        holders = [worker for worker in self.able(request) if _has(worker, request) and not worker.behind]
        if not holders:
            raise pin.refusal(f"the fleet has {read_stamp(serving[0].stamp(request.adapter))}")
        if not any(worker.condition()[0] in (SERVING, PAUSED) for worker in holders):
            problem = (
                f"no worker that has its weight_version is serving ({holders[0].url}: {holders[0].condition()[1]})"
            )
            raise errors.error("NO_WORKER", f"no worker can take this request: {problem}", retry_after=1)
        return [worker for worker in serving if worker in holders]

    def _place_all(self) -> None:
        self._review_due = False
        reserved: set[Worker] = set()  # workers that an earlier job waits for, so that small jobs cannot starve it
        serving = {worker for worker in self._members.workers.values() if worker.condition()[0] == SERVING}
        for queue in (self._moving, self._new):
            for job, placed in queue:
                try:
                    if not placed.done() and self._try(job, reserved):
                        placed.set_result(None)
                except Exception as failure:
                    placed.set_exception(failure)
                if placed.done():
                    queue.remove((job, placed))
                elif serving and reserved >= serving:
                    return

    def _try(self, job: WaitingJob, reserved: set[Worker]) -> bool:
        left = job.left if job.left and job.left.checked_at < job.since else None
        workers = self.serving(job.request, left, job.weight_version)
        if workers and (pin := job.request.weight_pin):
            workers = self._pinned(workers, pin, job.request)
        choices = [
            worker for worker in workers if worker not in reserved and worker.has_room(job.request, job.rollouts)
        ]
        if not choices:
            reserved.update(worker for worker in workers if not (job.request.capture and worker.stalled))
            return False
        worker = self._policy(choices, job.prompt, job.rollouts)
        worker.last_job = next(self._jobs)
        job.start(worker)
        return True


def _has(worker: Worker, request: Request) -> bool:
    """Whether the worker has the weights that the request is pinned to, if it is."""
    pin, adapter = request.weight_pin, request.adapter
    return pin is None or (pin.accepts(worker.stamp(adapter)) and not (adapter and worker.lacks(adapter)))
