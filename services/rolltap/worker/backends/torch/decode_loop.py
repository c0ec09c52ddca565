"""The decode loop. Each step schedules tokens, runs the model, samples and reports.

One thread makes every call, except that any thread may call `describe`.
"""

import itertools
import logging
import math
import operator
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from rolltap._wire.chunks import GOES_ON, LENGTH, STOP
from rolltap._wire.errors import RolltapError, error
from rolltap._wire.output_arrays import PASS_ARRAYS
from rolltap._wire.tensors import Array
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PauseMode
from rolltap.v1.worker_pb2 import DescribeResponse
from rolltap.worker.backend import Report
from rolltap.worker.backends.shared.sampling.sampler import Draw, Token, sample
from rolltap.worker.backends.torch.capture import TorchCapture
from rolltap.worker.backends.torch.chunks import ChunkBuilder
from rolltap.worker.backends.torch.model import device_works
from rolltap.worker.backends.torch.runners.base import Runner
from rolltap.worker.backends.torch.scheduler import Scheduler
from rolltap.worker.backends.torch.sequences import DecodeRequest, DecodeRollout, DecodeSequence, TokenSpan
from rolltap.worker.backends.torch.weights.staging import StagedWeights

log = logging.getLogger(__name__)


class DecodeLoop:
    def __init__(
        self,
        model: Any,
        description: DescribeResponse,
        scheduler: Scheduler,
        runner: Runner,
        capture: TorchCapture | None,
    ) -> None:
        self.model = model
        self.description = description
        self.scheduler = scheduler
        self.moved = False  # whether the last step ran the model
        self.broken = False  # whether the device has failed, which only a restart mends
        self.steps = self.output_tokens = 0  # totals since the start, for metrics
        self.on_first_token: Callable[[float], None] = lambda seconds: None
        self._runner = runner
        self._capture = capture
        self._chunks = ChunkBuilder(description.weight_version)
        self._arrivals = itertools.count()
        self._next_deadline = math.inf  # no live request has an earlier deadline
        self._paused_at = math.inf  # requests with this arrival number or a later one wait for a resume
        self._frozen = False  # whether earlier requests wait too, as in the mode KEEP
        self._checker: Hashable | None = None  # while new weights are checked, the one owner whose requests advance
        if capture:
            capture.recorder.set_weight_version(description.weight_version)

    @property
    def idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    @property
    def still(self) -> bool:
        """Whether the requests from before the pause have all ended or been frozen."""
        return self._frozen or not self._under_way()

    def describe(self) -> DescribeResponse:
        reply = DescribeResponse()
        reply.CopyFrom(self.description)
        reply.weight_version = self._chunks.weight_version
        reply.paused = self._paused_at < math.inf
        reply.unstored_seconds = self._capture.recorder.unstored_seconds if self._capture else 0
        return reply

    def submit(self, request: DecodeRequest) -> None:
        sequence = DecodeSequence(request, dict.fromkeys(request.rollouts), (next(self._arrivals), 0))
        if self._capture and request.capture:
            self._capture.open(sequence, request.capture.prompt_request_id, request.capture.start)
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

    def update(self, version: str, weights: StagedWeights, checker: Hashable | None = None) -> None:
        """With a `checker`, `weights` holds the old values afterwards, so a second call goes back to them."""
        self._checker = checker
        self._chunks.flush()  # unsent tokens must carry the version that sampled them
        self.scheduler.flush_cache()
        try:
            weights.swap_in(keep_old=checker is not None)
        except Exception:
            # Copying in place allocates no device memory, so the device has failed. The model may now hold some old
            # weights and some new.
            self.broken = True
            raise
        self._chunks.weight_version = version
        if self._capture:
            self._capture.recorder.set_weight_version(version)
        if checker is None:
            self.end_check()

    def end_check(self) -> None:
        self._checker = None
        for request in self._live_requests():
            self._check_weights(request)

    def step(self) -> dict[Hashable, Report]:
        """Runs one step, and returns each owner's report.

        An exception fails the requests in this step. If it comes before the step is planned, it fails all requests.
        """
        spans: list[TokenSpan] = []
        try:
            self._expire()
            if self._checker is not None:
                spans = self.scheduler.plan(False, arrived_before=math.inf, owner=self._checker)
            elif not self._frozen:
                hold_capture = self._capture is not None and self._capture.recorder.full
                spans = self.scheduler.plan(hold_capture, arrived_before=self._paused_at)
            if spans:
                self._run(spans)
            if self._capture:
                self._capture.recorder.send_due()
        except Exception as fault:
            log.exception("a step failed")
            self.broken |= not device_works(self.model.device)
            failure = error("INTERNAL", f"the worker's step failed with {type(fault).__name__}; see its log")
            for request in {span.sequence.request for span in spans} or self._live_requests():
                self._fail(request.rollouts, failure, keep_cached=False)
        self.moved = bool(spans)
        self.steps += self.moved
        return self._chunks.take()

    def _run(self, spans: list[TokenSpan]) -> None:
        logits = self._runner.run(spans, self._capture.watch if self._capture else lambda *_: operator.call)
        for span in spans:
            self.scheduler.memory.advance(span.sequence, span.end)

        passes = self._passes(spans)
        for sequence, (start, rows) in passes.items():
            self._chunks.share_prompt_rows(list(sequence.rollouts), start, rows)
        takers = [(span.sequence, end) for span in spans for end in range(span.end - span.logits + 1, span.end + 1)]
        draws = [
            (rollout, _draw(row, sequence, rollout, position))
            for row, (sequence, position) in enumerate(takers)
            for rollout in sequence.rollouts
        ]
        for sequence, failure in self._capture.take_failures().items() if self._capture else ():
            self._fail([*sequence.rollouts], failure, keep_cached=True)
        for (rollout, draw), token in zip(draws, list(sample(logits, [draw for _, draw in draws])), strict=True):
            if token is None:
                problem = f"the model's logits for position {draw.position} are NaN or infinite"
                self._fail([rollout], error("INTERNAL", f"{problem}; check its weights and --dtype"), keep_cached=False)
            elif rollout.sequence:
                start, rows = passes.get(rollout.sequence, (0, {}))
                own = {name: array[rollout.next_pass - start : draw.position - start] for name, array in rows.items()}
                rollout.next_pass = draw.position
                self._accept(rollout.sequence, rollout, token, own)

    def _passes(self, spans: list[TokenSpan]) -> dict[DecodeSequence, tuple[int, dict[str, Array]]]:
        """Returns, by sequence, the expert and indexer rows to send with this step's tokens, and where they start."""
        wanted = [
            (span.sequence, next(iter(span.sequence.rollouts)).next_pass, span.end)
            for span in spans
            if span.logits and span.sequence.request.arrays.keys() & PASS_ARRAYS
        ]
        found = self._runner.replay(wanted) if wanted else []
        return {sequence: (start, rows) for (sequence, start, _), rows in zip(wanted, found, strict=True)}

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
        elif sequence.output:
            sequence.output.append(token.id)
        else:
            # After its first token, a rollout moves from the prompt's shared sequence to its own. The new sequence
            # finds the prompt's pages in the prefix cache.
            self._detach(rollout)
            rank = (sequence.rank[0], next(self._arrivals))
            own = DecodeSequence(request, {rollout: None}, rank, [token.id])
            if self._capture:
                self._capture.open(own, rollout.request_id, sequence.length)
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
                if self._capture:
                    self._capture.close(sequence)

    def _fail(self, rollouts: Iterable[DecodeRollout], failure: RolltapError, *, keep_cached: bool) -> None:
        for rollout in rollouts:
            if rollout.sequence is not None:
                self._chunks.fail(rollout, failure)
                self._detach(rollout, keep_cached)

    def _check_weights(self, request: DecodeRequest) -> None:
        version = self._chunks.weight_version
        if self._checker is None and request.weight_version not in (None, version):
            problem = f"the worker has the weights {version!r}, not {request.weight_version!r}"
            self._fail(request.rollouts, error("OTHER_WEIGHTS", problem), keep_cached=True)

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


def _draw(row: int, sequence: DecodeSequence, rollout: DecodeRollout, position: int) -> Draw:
    request = sequence.request
    given = -1 if request.scored is None else int(request.scored[position - len(request.prompt)])
    output = request.resumed + sequence.output if request.resumed and request.sampling.penalties else sequence.output
    return Draw(row, request.sampling, rollout.noise_stream, position, output, given)
