"""The life of every rollout on a worker: its queueing, its tokens, pauses, deadlines and changes of weights.

One thread makes every call, except that any thread may call `describe` and `problem`, and read `waited_seconds`.
"""

import itertools
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping

from rolltap._wire.chunks import GOES_ON, LENGTH, STOP
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap._wire.stamps import adapted_stamp
from rolltap._wire.tensors import Array
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PauseMode
from rolltap.v1.worker_pb2 import DescribeResponse
from rolltap.worker.backend import Report
from rolltap.worker.backends.shared.adapters import Adapter
from rolltap.worker.backends.shared.chunks import ChunkBuilder
from rolltap.worker.backends.shared.queues import Gate, SequenceQueues
from rolltap.worker.backends.shared.residency import Residency, Resident
from rolltap.worker.backends.shared.sampling.sampler import Token
from rolltap.worker.backends.shared.sequences import DecodeRequest, DecodeRollout, DecodeSequence
from rolltap.worker.backends.shared.weights import NewWeights
from rolltap.worker.capture.recorder import CaptureRecorder

log = logging.getLogger(__name__)


class EngineLostError(Exception):
    """Ends the loop. The worker then fails its streams, and the router moves their rollouts to other workers."""


class RolloutLoop(ABC):
    """A subclass runs the model, and gives each token to `_accept`."""

    # Whether a prompt's only rollout also moves to a new sequence after its first token.
    _splits_lone_rollouts = True

    def __init__(
        self, description: DescribeResponse, scheduler: SequenceQueues, recorder: CaptureRecorder | None
    ) -> None:
        self.description = description
        self.scheduler = scheduler
        self.residency = Residency(self._move_memory, scheduler.flush_cache)
        self.adapters: Mapping[str, Adapter] = {}  # replaced at each change, so that any thread may read it
        self.moved = False  # whether the last step had a forward pass
        self.broken = False  # whether the device has failed, which only a restart mends
        self.steps = self.output_tokens = 0  # totals since the start, for metrics
        self.on_first_token: Callable[[float], None] = lambda seconds: None
        self._recorder = recorder
        self._chunks = ChunkBuilder(description.weight_version)
        self._arrivals = itertools.count()
        self._next_deadline = math.inf  # no live request has an earlier deadline
        self._paused_at = math.inf  # requests with this arrival number or a later one wait for a resume
        self._frozen = False  # whether earlier requests wait too, as in the mode KEEP
        self._checker: Hashable | None = None  # while new weights are checked, the one owner whose requests advance
        self._ending: set[DecodeRequest] = set()  # requests with edits or probes that have lost a sequence in this step
        self._mark_rows()

    @property
    def waited_seconds(self) -> float:
        """How long the loop has waited, over several steps, for a forward pass that runs elsewhere."""
        return 0.0

    @property
    def idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    @property
    def still(self) -> bool:
        """Whether the requests from before the pause have all ended or been frozen."""
        return self._frozen or self.residency.asleep or not self._under_way()

    def wake_with(self, wake: Callable[[], None]) -> None:  # noqa: B027
        """Takes a function that any thread may call to have the next step begin at once."""

    def problem(self) -> str | None:
        return "the device has failed; restart the worker" if self.broken else None

    def describe(self) -> DescribeResponse:
        reply = DescribeResponse()
        reply.CopyFrom(self.description)
        reply.weight_version = self._chunks.weight_version
        reply.adapters.update({name: adapter.version for name, adapter in self.adapters.items()})
        reply.paused, reply.asleep = self._paused_at < math.inf, self.residency.asleep
        reply.unstored_seconds = self._recorder.unstored_seconds if self._recorder else 0
        return reply

    def submit(self, request: DecodeRequest) -> None:
        sequence = DecodeSequence(request, dict.fromkeys(request.rollouts), (next(self._arrivals), 0))
        if request.capture:
            self._open_capture(sequence, request.capture.prompt_request_id, request.capture.start)
        if request.scored is not None:
            sequence.output = request.scored[:-1].tolist()  # the last token is never consumed
        self._start(sequence)
        self._next_deadline = min(self._next_deadline, request.deadline)
        self._check_weights(request)

    def cancel(self, rollouts: Iterable[DecodeRollout]) -> None:
        for rollout in rollouts:
            self._chunks.drop(rollout)
            self._detach(rollout)

    def cancel_all(self) -> None:
        self.cancel(rollout for request in self._live_requests() for rollout in request.rollouts)

    def abort(self, rollouts: Iterable[DecodeRollout]) -> None:
        for rollout in rollouts:
            if rollout.sequence is not None:
                self._chunks.abort(rollout)
                self._detach(rollout)

    def pause(self, mode: PauseMode) -> None:
        """A repeated pause applies its mode only to requests from before the first, so a retry changes nothing."""
        self._paused_at = min(self._paused_at, next(self._arrivals))
        self._frozen = mode == PAUSE_MODE_KEEP
        if mode == PAUSE_MODE_ABORT:
            self.abort([rollout for sequence in self._under_way() for rollout in sequence.rollouts])
        self._chunks.flush()

    def resume(self) -> None:
        self._paused_at, self._frozen = math.inf, False

    def sleep(self) -> None:
        self._chunks.flush()
        self.residency.sleep()

    def update(self, version: str, weights: NewWeights, checker: Hashable | None = None) -> None:
        """With a `checker`, `weights` holds the old values afterwards, so a second call goes back to them."""
        going_back, self._checker = self._checker is not None, checker
        self._chunks.flush()  # unsent tokens must carry the version that sampled them
        try:
            self.scheduler.flush_cache()
            with self.residency.loading():
                weights.swap_in(keep_old=checker is not None)
        except RolltapError:
            self.broken |= going_back  # the weights that failed their check are still loaded
            raise
        except Exception:
            self.broken = True  # the model may hold some old weights and some new
            raise
        self._chunks.weight_version = version
        self._mark_rows()
        if checker is None:
            self.end_check()

    def set_adapter(self, name: str, adapter: Adapter | None, checker: Hashable | None = None) -> None:
        """Gives `name` to a loaded adapter, or to none. Other adapters and the base weights keep their caches."""
        self._checker = checker
        self._chunks.flush()
        for sequence in list(self.scheduler.running):
            if checker is not None or sequence.request.adapter_name == name:
                self.scheduler.requeue(sequence)
        self.adapters = {key: each for key, each in {**self.adapters, name: adapter}.items() if each}
        self._mark_rows()
        if checker is None:
            self.end_check()

    def end_check(self) -> None:
        self._checker = None
        for request in self._live_requests():
            self._check_weights(request)

    def step(self) -> dict[Hashable, Report]:
        """Runs one step, and returns each owner's report. An exception fails the `_requests_hit` by it."""
        self.moved = False
        try:
            self._expire()
            self.moved = self._advance(self._gate())
            if self._recorder:
                self._recorder.send_due()
        except EngineLostError:
            raise
        except Exception as fault:
            log.exception("a step failed")
            self.moved = True
            failure = error("INTERNAL", f"the worker's step failed with {type(fault).__name__}; see its log")
            for request in self._requests_hit():
                self._fail(request.rollouts, failure, keep_cached=False)
        self.steps += self.moved
        while self._ending:
            self._free_arrays(self._ending.pop())
        return self._chunks.take()

    @abstractmethod
    def _advance(self, gate: Gate | None) -> bool:
        """Takes in at most one forward pass, and returns whether it did. Without a gate, no sequence may advance."""

    @abstractmethod
    def _move_memory(self, resident: Resident) -> None:
        """The backend's `MoveMemory`."""

    def _requests_hit(self) -> set[DecodeRequest]:
        """Called when a step has raised."""
        return self._live_requests()

    def _gate(self) -> Gate | None:
        if self._checker is not None:
            return Gate(False, math.inf, self._checker)
        if self._frozen or self.residency.asleep:
            return None
        return Gate(self._recorder is not None and self._recorder.full, self._paused_at)

    def _open_capture(self, sequence: DecodeSequence, request_id: str, start: int) -> None:
        """Captures the sequence's rows from position `start` under `request_id`, if its request wants any of them."""
        if self._recorder and sequence.request.capture:
            sequence.cursor = self._recorder.open(sequence.request.capture, request_id, start)

    def _fail_logits(self, rollout: DecodeRollout, position: int) -> None:
        problem = f"the model's logits for position {position} are NaN or infinite; check its weights and --dtype"
        failure = error("INTERNAL", problem)
        if rollout.request.sampling.grammar:  # probably the request's fault, which must not count against the worker
            causes = "logit_bias bans all that it allows, or it is too complex (see the worker's log)"
            failure = invalid("constraint", f"no token is possible: {causes}, or {problem}")
        elif rollout.request.edits:
            failure = invalid("edits", f"they may make values too large for the model's dtype, or else {problem}")
        self._fail([rollout], failure, keep_cached=False)

    def _accept(self, sequence: DecodeSequence, rollout: DecodeRollout, token: Token, passes: dict[str, Array]) -> None:
        request = sequence.request
        rollout.token_count += 1
        self.output_tokens += 1
        if rollout.token_count == 1:
            self.on_first_token(time.monotonic() - request.arrived)
        full = rollout.token_count == request.max_tokens
        finish_reason = STOP if token.id in request.stop_token_ids else LENGTH if full else GOES_ON
        self._chunks.add(rollout, token, passes, finish_reason)
        if finish_reason != GOES_ON:
            self._detach(rollout)
        elif request.scored is not None:
            pass
        elif sequence.output or not (self._splits_lone_rollouts or len(request.rollouts) > 1):
            sequence.output.append(token.id)
        else:
            # After its first token, a rollout moves from the prompt's shared sequence to its own. The new sequence
            # finds the prompt's pages in the prefix cache.
            self._detach(rollout)
            rank = (sequence.rank[0], next(self._arrivals))
            own = DecodeSequence(request, {rollout: None}, rank, [token.id])
            self._open_capture(own, rollout.request_id, sequence.length)
            self._start(own)

    def _start(self, sequence: DecodeSequence) -> None:
        for rollout in sequence.rollouts:
            rollout.sequence = sequence
        self.scheduler.add(sequence)

    def _detach(self, rollout: DecodeRollout, keep_cached: bool = True) -> None:
        """Takes a rollout off its sequence, and ends the sequence if no other rollout samples from it."""
        sequence, rollout.sequence = rollout.sequence, None
        if sequence is not None:
            del sequence.rollouts[rollout]
            if not sequence.rollouts:
                self.scheduler.remove(sequence, keep_cached=keep_cached)
                if sequence.request.edits or sequence.request.probes:
                    self._ending.add(sequence.request)
                if self._recorder and sequence.cursor:
                    self._recorder.close(sequence.cursor)
                    sequence.cursor = None

    @staticmethod
    def _free_arrays(request: DecodeRequest) -> None:
        """A request and its rollouts refer to each other, so its arrays would stay on the device until a collection."""
        if all(rollout.sequence is None for rollout in request.rollouts):
            request.edits = request.probes = ()

    def _fail(self, rollouts: Iterable[DecodeRollout], failure: RolltapError, *, keep_cached: bool) -> None:
        for rollout in rollouts:
            if rollout.sequence is not None:
                self._chunks.fail(rollout, failure)
                self._detach(rollout, keep_cached)

    def _check_weights(self, request: DecodeRequest) -> None:
        """Gives the request the present version of its adapter, and fails it if it needs other weights."""
        if self._checker not in (None, request.owner):
            return
        adapter = self.adapters.get(request.adapter_name)
        if request.adapter_name and not adapter:
            failure = error("NOT_FOUND", f"the worker has no adapter {request.adapter_name!r}", field="model")
            return self._fail(request.rollouts, failure, keep_cached=True)
        if adapter is not request.adapter:  # none of its sequences is running
            request.adapter = adapter
            for rollout in request.rollouts:
                if rollout.sequence:
                    rollout.sequence.table.digests.clear()
        if request.weight_version not in (None, version := self._chunks.stamp(request)):
            problem = f"the worker has the weights {version!r}, not {request.weight_version!r}"
            self._fail(request.rollouts, error("OTHER_WEIGHTS", problem), keep_cached=True)

    def _mark_rows(self) -> None:
        if self._recorder:
            base = self._chunks.weight_version
            adapted = {name: adapted_stamp(adapter.version, base) for name, adapter in self.adapters.items()}
            self._recorder.set_weight_versions({"": base, **adapted})

    def _expire(self) -> None:
        now = time.monotonic()
        if now >= self._next_deadline:
            requests = self._live_requests()
            failure = error("DEADLINE_EXCEEDED", "the deadline passed before the rollout ended")
            for request in requests:
                if request.deadline <= now:
                    self._fail(request.rollouts, failure, keep_cached=True)
            self._next_deadline = min((r.deadline for r in requests if r.deadline > now), default=math.inf)

    def _under_way(self) -> list[DecodeSequence]:
        """The sequences of requests that arrived before the pause."""
        waiting = itertools.takewhile(lambda sequence: sequence.rank[0] < self._paused_at, self.scheduler.waiting)
        return [each for each in (*self.scheduler.running, *waiting) if each.request.owner is not self._checker]

    def _live_requests(self) -> set[DecodeRequest]:
        return {sequence.request for sequence in (*self.scheduler.running, *self.scheduler.waiting)}
