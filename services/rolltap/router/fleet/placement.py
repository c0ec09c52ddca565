"""The queue of jobs that wait for a worker."""

import asyncio
import copy
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from rolltap._wire import errors
from rolltap._wire.stamps import read_stamp
from rolltap.router.config import RouterConfig
from rolltap.router.fleet.adapter_names import AdapterNames
from rolltap.router.fleet.load_order import LoadOrder
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.pause_status import PauseStatus
from rolltap.router.fleet.policies import Candidates, new_policy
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

    @property
    def avoided(self) -> Worker | None:
        return self.left if self.left and self.left.checked_at < self.since else None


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
        self._sizes: Counter[int] = Counter()  # how many waiting jobs have each number of rollouts
        self._order = LoadOrder(members.workers)
        self._review_due = False
        self._swept_at = 0.0  # when every waiting job was last tried
        self._jobs = itertools.count()
        members.on_change = self.note_change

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

    def first_able(self, request: Request) -> Worker | None:
        """Returns a worker that can honour a request, healthy or not. If all refuse it, raises a refusal.

        Returns None if no worker has answered yet.
        """
        if request.adapter:
            self.adapters.require(request.adapter)
        if (found := next(self.able(request), None)) is None:
            # Prefer the refusal of a worker that has the hooks, which says what is wrong with the request.
            ranked = sorted(self._known(), key=lambda worker: worker.lacks_hooks_for(request))
            if refusal := next((worker.refusal(request) for worker in ranked), None):
                raise copy.copy(refusal)
        elif request.may_recompute:
            if not any(worker.captures for worker in self._known()):
                problem = "no worker can capture; add one of rolltap's own, started with --telemetry"
                raise errors.unsupported("capture.allow_recompute", problem)
            self.first_able(request.rescoring)
        return found

    def able(self, request: Request) -> Iterator[Worker]:
        """Yields the workers that can honour a request, healthy or not."""
        return (worker for worker in self._known() if worker.refusal(request) is None)

    def has_destination(self, request: Request) -> bool:
        """Whether some worker could take over a rollout. An updating worker does not count: its update may fail."""
        workers = self._members.workers.values()
        able = (worker for worker in workers if not worker.refusal(request) and _has(worker, request))
        return any(self._condition(worker, request)[0] in (SERVING, PAUSED) for worker in able)

    def admit(self, request: Request) -> None:
        """Refuses a new call that no worker can take, or that finds the queue full."""
        self._require_hope(request)
        limit = self._config.max_queued_calls
        with_room = (worker for worker in self.able(request) if worker.has_room(request, request.n))
        states = (self._condition(worker, request)[0] for worker in with_room)
        if len(self._new) >= limit and (self._new or SERVING not in states):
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
        self._sizes[job.rollouts] += 1
        if len(self._moving) + len(self._new) == 1:
            self._place_all()
        else:
            self._review()
        try:
            await placed
        finally:
            self._sizes[job.rollouts] -= 1
            if not self._sizes[job.rollouts]:
                del self._sizes[job.rollouts]
            if queue.remove((job, placed)):  # the job was cancelled, and may have been holding later jobs back
                self._review()

    def note_change(self, worker: Worker | None = None) -> None:
        """Call it when a worker's load or condition changes, or with no worker when any may have changed."""
        self._order.note_change(worker)
        self._review()

    def _review(self) -> None:
        """Schedules another attempt to place the waiting jobs."""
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
            states = set()
            for scorer in scorers:
                states.add(self._condition(scorer, request.rescoring, own)[0])
                if states & {SERVING, PAUSED}:
                    return state, detail
            problem = f"no worker that captures serves its weights {read_stamp(own)}"
            return UPDATING if UPDATING in states else STALE, problem
        return state, detail

    def _require_hope(self, request: Request, left: Worker | None = None, version: str | None = None) -> None:
        """Raises unless some worker can take the request now, or will once a pause or an update has ended."""
        self.first_able(request)
        problems = []
        for worker in self.able(request):
            if worker is not left:
                state, detail = self._condition(worker, request, version)
                if state in (SERVING, PAUSED, UPDATING):
                    return
                problems.append(f"{worker.url}: {detail}")
        message = f"no worker can take this request ({'; '.join(problems) or 'none has answered'})"
        raise errors.error("NO_WORKER", message, retry_after=1)

    def _require_pinned(self, job: WaitingJob, pin: WeightPin) -> None:
        """Raises if workers serve the job's request, and none that has the pinned weights is worth waiting for.

        Workers can serve different weights only before the fleet's first update.
        """
        request, holders = job.request, []
        for worker in self.able(request):
            if _has(worker, request) and not worker.behind:
                if worker.condition()[0] in (SERVING, PAUSED):
                    return
                holders.append(worker)
        if (serving := next((worker for worker in self.able(request) if self._serves(job, worker)), None)) is None:
            return
        if not holders:
            raise pin.refusal(f"the fleet has {read_stamp(serving.stamp(request.adapter))}")
        problem = f"no worker that has its weight_version is serving ({holders[0].url}: {holders[0].condition()[1]})"
        raise errors.error("NO_WORKER", f"no worker can take this request: {problem}", retry_after=1)

    def _serves(self, job: WaitingJob, worker: Worker) -> bool:
        """Whether the worker serves the job's request now, whatever its load and the request's pin."""
        if worker is job.avoided or not worker.description.model.name or worker.refusal(job.request):
            return False
        return self._condition(worker, job.request, job.weight_version)[0] == SERVING

    def _with_room(self, rollouts: int) -> Iterator[Worker]:
        return iter(()) if self._shared.state.paused else self._order.with_room(rollouts)

    def _place_all(self) -> None:
        """Places the waiting jobs in order, and stops when no worker is left that a later job could have.

        Once in each health interval it goes on to the end, to fail the jobs that have lost all their workers.
        """
        self._review_due = False
        # Once a job has to wait, later jobs get only the workers that it cannot use, so small jobs cannot starve it.
        spare: set[Worker] | None = None
        for queue in (self._moving, self._new):
            for job, placed in queue:
                try:
                    if not placed.done() and self._try(job, spare):
                        placed.set_result(None)
                except Exception as failure:
                    placed.set_exception(failure)
                if placed.done():
                    queue.remove((job, placed))
                    continue
                if spare is None:
                    spare = {each for each in self._with_room(min(self._sizes)) if each.condition()[0] == SERVING}
                spare = {worker for worker in spare if not self._waits_for(job, worker)}
                if not spare and time.monotonic() < self._swept_at + self._config.health_interval:
                    return
        self._swept_at = time.monotonic()

    def _waits_for(self, job: WaitingJob, worker: Worker) -> bool:
        stalled = job.request.capture is not None and worker.stalled
        return not stalled and self._serves(job, worker) and _has(worker, job.request)

    def _try(self, job: WaitingJob, spare: set[Worker] | None) -> bool:
        """Starts the job if a worker can take it. Raises if the job should not wait."""
        request = job.request

        def can_take(worker: Worker) -> bool:
            free = (spare is None or worker in spare) and worker.has_room(request, job.rollouts)
            return free and self._serves(job, worker) and _has(worker, request)

        self.first_able(request)
        by_load = iter(()) if spare == set() else self._with_room(job.rollouts)
        worker = self._policy(Candidates(by_load, self._members.workers, can_take), job.prompt, job.rollouts)
        if worker is None:
            self._require_hope(request, job.avoided, job.weight_version)
            if request.weight_pin:
                self._require_pinned(job, request.weight_pin)
            return False
        worker.last_job = next(self._jobs)
        self._order.note_change(worker)
        job.start(worker)
        return True

    def _known(self) -> Iterator[Worker]:
        return (worker for worker in self._members.workers.values() if worker.description.model.name)


def _has(worker: Worker, request: Request) -> bool:
    """Whether the worker has the weights that the request is pinned to, if it is."""
    pin, adapter = request.weight_pin, request.adapter
    return pin is None or (pin.accepts(worker.stamp(adapter)) and not (adapter and worker.lacks(adapter)))
