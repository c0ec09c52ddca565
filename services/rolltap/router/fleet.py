"""The workers: which are healthy, and which one gets the next job."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rolltap._wire import errors
from rolltap.router.config import RouterConfig
from rolltap.router.engines.base import Engine
from rolltap.router.request import Request
from rolltap.serving.validation import check_supported
from rolltap.v1.worker_pb2 import DescribeResponse, ModelInfo

log = logging.getLogger(__name__)

# A worker gets up to this many times what it can run. The surplus keeps it busy between messages, and the rest waits
# in the router for whichever worker frees up first.
_OVERFILL = 2


@dataclass(eq=False)
class Worker:
    engine: Engine
    description: DescribeResponse = field(default_factory=DescribeResponse)
    problem: str | None = "it has not been checked yet"
    last_job: int = -1

    @property
    def healthy(self) -> bool:
        return self.problem is None and self.engine.connected

    @property
    def capacity(self) -> int:
        return max(self.description.capabilities.max_running, 1)

    def has_room(self, rollouts: int) -> bool:
        return not self.engine.load or self.engine.load + rollouts <= _OVERFILL * self.capacity

    def refusal(self, request: Request) -> errors.RolltapError | None:
        try:
            check_supported(self.description.capabilities, request.outputs, request.capture, request.engine_options)
        except errors.RolltapError as refusal:
            return refusal
        if request.scoring and not self.description.capabilities.score:
            return errors.unsupported("items", "the worker cannot score")
        return None


@dataclass(eq=False)
class _Waiter:
    request: Request
    rollouts: int
    start: Callable[[Worker], None]
    placed: asyncio.Future[None]


class Fleet:
    def __init__(self, engines: Sequence[Engine], config: RouterConfig) -> None:
        self._workers = [Worker(engine) for engine in engines]
        self._config = config
        self._waiters: list[_Waiter] = []  # at most one for each call, first come first served
        self._placing = False
        self._jobs = itertools.count()
        self._monitors: list[asyncio.Task[None]] = []
        # The first healthy worker's, with the shortest context of any, so that every worker can take every request.
        self.model = ModelInfo()

    async def start(self) -> None:
        """Returns once a worker is healthy."""
        await asyncio.gather(*map(self._check, self._workers))
        self._monitors = [asyncio.create_task(self._monitor(worker)) for worker in self._workers]
        if not self.model.name:
            log.warning("waiting for a healthy worker before opening the port")
        while not self.model.name:
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        for monitor in self._monitors:
            monitor.cancel()
        await asyncio.gather(*(worker.engine.close() for worker in self._workers))

    def able(self, request: Request) -> list[Worker]:
        """The workers that can honour a request, healthy or not. If there is none, it is refused by field."""
        refusals = {worker: worker.refusal(request) for worker in self._workers if worker.description.model.name}
        able = [worker for worker, refusal in refusals.items() if refusal is None]
        if not able:
            raise next(filter(None, refusals.values()))
        return able

    def admit(self, request: Request) -> None:
        """Refuses a new call that no worker can honour, or that finds the queue full."""
        has_room = any(worker.has_room(request.n) for worker in self._candidates(request))
        limit = self._config.max_queued_calls
        if len(self._waiters) >= limit and (self._waiters or not has_room):
            message = f"the workers are full, and {limit} calls wait for them (--max-queued-calls)"
            raise errors.error("OVERLOADED", message, retry_after=1)

    async def place(self, request: Request, rollouts: int, start: Callable[[Worker], None]) -> None:
        """Waits for room, then has `start` submit the rollouts to the least loaded worker that can honour them."""
        waiter = _Waiter(request, rollouts, start, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self._place_waiters()
        try:
            await waiter.placed
        finally:
            if waiter.placed.cancelled():
                self.review()

    def review(self) -> None:
        """Says that a worker's load or health has changed."""
        if self._waiters and not self._placing:
            self._placing = True
            asyncio.get_running_loop().call_soon(self._place_waiters)

    def _place_waiters(self) -> None:
        self._placing = False
        free = {worker for worker in self._workers if worker.healthy}
        for waiter in self._waiters:
            if waiter.placed.done():
                continue
            try:
                self._try_to_place(waiter, free)
            except Exception as failure:
                waiter.placed.set_exception(failure)
            if not free and not waiter.placed.done():
                break
        self._waiters = [waiter for waiter in self._waiters if not waiter.placed.done()]

    def _try_to_place(self, waiter: _Waiter, free: set[Worker]) -> None:
        candidates = self._candidates(waiter.request)
        choices = [worker for worker in candidates if worker in free and worker.has_room(waiter.rollouts)]
        if not choices:
            free.difference_update(candidates)  # or small jobs would starve a large one
            return
        worker = min(choices, key=lambda worker: (worker.engine.load / worker.capacity, worker.last_job))
        worker.last_job = next(self._jobs)
        waiter.start(worker)
        waiter.placed.set_result(None)

    def _candidates(self, request: Request) -> list[Worker]:
        """The healthy workers that can honour a request. Raises if there is none."""
        able = self.able(request)
        healthy = [worker for worker in able if worker.healthy]
        if not healthy:
            problem = able[0].problem or f"{able[0].engine.url} broke its stream"
            raise errors.error("NO_WORKER", f"no healthy worker can take this request: {problem}", retry_after=1)
        return healthy

    async def _monitor(self, worker: Worker) -> None:
        while True:
            await asyncio.sleep(self._config.health_interval)
            await self._check(worker)

    async def _check(self, worker: Worker) -> None:
        before = worker.problem
        try:
            self._adopt(worker, await worker.engine.check(self._config.health_timeout))
        except errors.RolltapError as failure:
            worker.problem = str(failure)
            worker.engine.disconnect(worker.problem)
        if worker.problem is None and before is not None:
            log.info("%s is in rotation", worker.engine.url)
        elif worker.problem != before:
            log.warning("out of rotation: %s", worker.problem)
        self.review()

    def _adopt(self, worker: Worker, description: DescribeResponse) -> None:
        theirs, ours = description.model, self.model
        if not ours.name:
            ours.CopyFrom(theirs)
        if (theirs.name, theirs.vocab_size, theirs.layer_count) != (ours.name, ours.vocab_size, ours.layer_count):
            raise errors.error(
                "WORKER_LOST", f"{worker.engine.url} serves {theirs.name!r}, and the fleet {ours.name!r}"
            )
        worker.description, worker.problem = description, None
        ours.context_length = min(w.description.model.context_length for w in self._workers if w.description.model.name)
