"""One worker, as this replica sees it."""

import asyncio
import copy
import math
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Protocol

from rolltap._wire import edits, errors, readouts
from rolltap._wire.stamps import adapted_stamp, read_stamp
from rolltap.router.engines.base import DAMAGED, Engine, Job
from rolltap.router.engines.options.translation import without_idle
from rolltap.router.fleet.shared import SharedState
from rolltap.router.request import Request
from rolltap.serving.options.fields import check_honoured
from rolltap.serving.options.validation import check_supported
from rolltap.v1 import fleet_pb2
from rolltap.v1.fleet_pb2 import WorkerState, WorkerStatus
from rolltap.v1.worker_pb2 import DescribeResponse

SERVING = fleet_pb2.WORKER_STATE_SERVING
PAUSED = fleet_pb2.WORKER_STATE_PAUSED
UPDATING = fleet_pb2.WORKER_STATE_UPDATING
DRAINING = fleet_pb2.WORKER_STATE_DRAINING
STALE = fleet_pb2.WORKER_STATE_STALE
DOWN = fleet_pb2.WORKER_STATE_DOWN

# A worker is sent up to this many times the rollouts that it can run at once. The surplus keeps it busy between
# messages. Further rollouts wait in the router for whichever worker has room first.
OVERFILL = 2
# A worker that passes its health checks but fails this many calls in a row gets no work for this many seconds.
_FAILED_CALLS, _BENCH_SECONDS = 3, 30
_MAX_UNSTORED = 16_384
# A worker whose rows have gone unstored for this many seconds may be holding its captured rollouts back.
_STALL_SECONDS = 2


class Unstored(Protocol):
    """A captured rollout whose worker may still hold its rows. Exactly one of these methods is called, once."""

    def rows_stored(self) -> None: ...

    def rows_lost(self) -> None: ...


@dataclass(frozen=True)
class CatchUpFailure:
    stamp: str  # of the weights that the worker could not get
    problem: str
    wait: float  # the seconds until the next attempt
    retry_at: float


class Worker:
    def __init__(self, engine: Engine, shared: SharedState) -> None:
        self.engine = engine
        self.url = engine.url
        self.description = DescribeResponse()
        self.problem: str | None = "it has not been checked yet"  # from its last health check
        # If doubted_at is the later, the fleet's state has changed since `description` was read.
        self.checked_at = self.doubted_at = 0.0
        self.check_now = asyncio.Event()
        self.wake_failure: str | None = None  # from this replica's last attempt to wake it
        self.last_job = -1
        # Captured rollouts that ended on this worker, whose rows may be only in its memory. Each comes with the time
        # that it ended.
        self.unstored: deque[tuple[float, Unstored]] = deque()
        self._shared = shared
        self._failed_calls: set[object] = set()
        self._failed_at = self._benched_until = 0.0
        self._catch_up_failures: dict[str, CatchUpFailure] = {}  # by adapter, with "" for the base weights

    @property
    def behind(self) -> bool:
        """Whether the worker lacks the fleet's weights. Before the first update, any whole weights will do."""
        own = self.description.weight_version
        return self._shared.state.weight_version not in ("", own) or (own == DAMAGED and not self.engine.stages)

    @property
    def adapters_behind(self) -> list[str]:
        """The adapters that the worker must unload, followed by those that it must load or replace."""
        if not self.description.capabilities.max_adapters:
            return []
        names = filter(self.lacks, dict.fromkeys([*self.description.adapters, *self._shared.adapters]))
        return sorted(names, key=lambda name: bool(self._shared.stamp(name)))

    def lacks(self, adapter: str) -> bool:
        """Whether the worker's version of an adapter differs from the fleet's, if either has one."""
        return self.description.adapters.get(adapter, "") != self._shared.stamp(adapter)

    def loaded(self, adapter: str) -> str:
        """The stamp of the update that gave the worker this adapter, or its base weights. Empty if it has none."""
        return self.description.adapters.get(adapter, "") if adapter else self.description.weight_version

    def stamp(self, adapter: str) -> str:
        """The stamp of the worker's outputs with this adapter, or on its base weights."""
        return adapted_stamp(self.loaded(adapter), self.loaded("")) if adapter else self.loaded("")

    def catch_up_failure(self, adapter: str = "") -> CatchUpFailure | None:
        """The last failure to give the worker the fleet's present version of an adapter, or of the base weights."""
        failure = self._catch_up_failures.get(adapter)
        return failure if failure and failure.stamp == self._shared.stamp(adapter) else None

    @property
    def load(self) -> int:
        return len(self.engine.rollouts)

    @property
    def capacity(self) -> int:
        return max(self.description.capabilities.max_running, 1)

    @property
    def captures(self) -> bool:
        return bool(self.description.capabilities.hooks)

    @property
    def stalled(self) -> bool:
        return self.description.unstored_seconds > _STALL_SECONDS

    def has_room(self, request: Request, rollouts: int) -> bool:
        """Whether the worker can take `rollouts` more.

        While telemetry stalls the worker's captured rollouts, they do not count against a request that captures
        nothing.
        """
        load = self.load
        if self.stalled and request.capture is None:
            load = sum(not rollout.captured for rollout in self.engine.rollouts)
        return not load or load + rollouts <= OVERFILL * self.capacity

    def submit(self, job: Job) -> None:
        self.engine.submit(replace(job, request=self._own_part(job.request)))

    def condition(self, adapter: str = "") -> tuple[WorkerState, str]:
        """With an `adapter`, it is the condition for that adapter's requests."""
        fleet = self._shared.state
        if self.problem or not self.engine.connected:
            return DOWN, self.problem or "its connection broke"
        if time.monotonic() < self._benched_until:
            return DOWN, f"it failed {_FAILED_CALLS} calls in a row"
        if self.description.stopping:
            return DRAINING, "it is stopping"
        if self.url in fleet.draining:
            return DRAINING, "it was drained"
        if self.behind:
            own, wanted = read_stamp(self.description.weight_version), read_stamp(fleet.weight_version)
            if not (failure := self.catch_up_failure()):
                return UPDATING, f"it is loading the weights {wanted}"
            return STALE, f"it has the weights {own}, and cannot get the fleet's {wanted}: {failure.problem}"
        if self._shared.asleep:
            return PAUSED, "the fleet is asleep"
        if self.url in fleet.sleepers or self.description.asleep:
            return (STALE, f"it cannot wake: {self.wake_failure}") if self.wake_failure else (PAUSED, "it is asleep")
        if adapter and self.lacks(adapter):
            if not (failure := self.catch_up_failure(adapter)):
                return UPDATING, f"it is loading the adapter {adapter!r}"
            return STALE, f"it cannot get the adapter {adapter!r}: {failure.problem}"
        if fleet.paused or self.description.paused:
            return PAUSED, "the fleet is paused" if fleet.paused else "the engine is paused"
        return SERVING, ""

    def status(self) -> WorkerStatus:
        state, detail = self.condition()
        return WorkerStatus(
            url=self.url,
            engine=self.engine.kind,
            state=state,
            detail=detail,
            load=self.load,
            capacity=self.description.capabilities.max_running,
            model=self.description.model.name,
            **read_stamp(self.description.weight_version).fields(),
        )

    def refusal(self, request: Request) -> errors.RolltapError | None:
        described, refusal = request.refusals.get(self.url, (None, None))
        if described is not self.description:
            refusal = self._refusal(self._own_part(request))
            request.refusals[self.url] = self.description, refusal
        return refusal

    def lacks_hooks_for(self, request: Request) -> bool:
        """Whether the request captures, probes or edits, and the worker does that on no hook at all."""
        capabilities = self.description.capabilities
        return bool(
            (request.capture is not None and not self.captures)
            or (request.outputs.readouts and not capabilities.probe_hooks)
            or (request.edits and not capabilities.edit_hooks)
        )

    def _own_part(self, request: Request) -> Request:
        return request.uncaptured if request.may_recompute and not self.captures else request

    def _refusal(self, request: Request) -> errors.RolltapError | None:
        capabilities = self.description.capabilities
        try:
            self.engine.check_request(request)
            check_supported(capabilities, request.outputs, request.capture, without_idle(request.engine_options))
            check_honoured(request, capabilities)
            readouts.sites(request.outputs.readouts, capabilities.probe_hooks)
            edits.sites(request.edits, capabilities.edit_hooks)
        except errors.RolltapError as refusal:
            return copy.copy(refusal)  # a copy has no traceback, which would form a cycle with the request's cache
        if request.adapter and not capabilities.max_adapters:
            return errors.unsupported("model", f"{self.url} was started without room for adapters")
        if request.grammar and not capabilities.grammar:
            problem = f"{self.url} cannot apply a constraint: it has no tokenizer"
            return errors.unsupported(request.grammar.field, problem)
        if request.scoring and not capabilities.score:
            return errors.unsupported("items", "the worker cannot score")
        return None

    def note_failure(self, call: object, attempt_began: float) -> None:
        """Counts a failed call, unless it was on the worker at the last counted failure, as in the same failed step."""
        if attempt_began < self._failed_at:
            return
        self._failed_at = time.monotonic()
        self._failed_calls.add(call)
        if len(self._failed_calls) >= _FAILED_CALLS:
            self._failed_calls.clear()
            self._benched_until = time.monotonic() + _BENCH_SECONDS

    def note_stopping(self) -> None:
        """Notes that the worker reported it is stopping, and asks for the health check that moves its rollouts."""
        if not self.description.stopping:
            self.description.stopping = True
            self.check_now.set()

    def note_catch_up_failure(self, adapter: str, stamp: str, problem: str, wait: float) -> None:
        self._catch_up_failures[adapter] = CatchUpFailure(stamp, problem, wait, time.monotonic() + wait)

    def forget_catch_up_failures(self, adapter: str | None = None) -> None:
        """Forgets the failure for one adapter, or for the base weights if that is "". By default it forgets all."""
        failures = self._catch_up_failures.items() if adapter is not None else ()
        self._catch_up_failures = {
            name: each for name, each in failures if name != adapter and self._shared.stamp(name)
        }

    def forgive(self) -> None:
        self._failed_calls.clear()
        self._benched_until = 0.0

    def expect_rows(self, rollout: Unstored) -> None:
        if len(self.unstored) >= _MAX_UNSTORED:  # the oldest is left to the worker
            self.unstored.popleft()[1].rows_stored()
        self.unstored.append((time.monotonic(), rollout))

    def note_stored(self, ended_before: float) -> None:
        while self.unstored and self.unstored[0][0] < ended_before:
            self.unstored.popleft()[1].rows_stored()

    def recompute_unstored(self) -> None:
        if self.engine.flushed:
            self.note_stored(math.inf)
        while self.unstored:
            self.unstored.popleft()[1].rows_lost()
