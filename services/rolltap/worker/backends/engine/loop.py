"""The loop over an engine's results. Each step starts and stops runs, and takes in one forward pass."""

import queue
import time
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from rolltap._wire.errors import error
from rolltap._wire.tensors import Array
from rolltap.v1.worker_pb2 import DescribeResponse
from rolltap.worker.backends.engine.captured_rows import CapturedRows, lacking_error
from rolltap.worker.backends.engine.channel import Channel
from rolltap.worker.backends.engine.interface import Engine
from rolltap.worker.backends.engine.messages import Captured, Experts, PassResult, RowResults, Span, Tokens
from rolltap.worker.backends.engine.pass_readouts import PassReadouts
from rolltap.worker.backends.engine.runs import LiveRun
from rolltap.worker.backends.engine.scheduler import EngineScheduler
from rolltap.worker.backends.shared.queues import Gate
from rolltap.worker.backends.shared.residency import Resident
from rolltap.worker.backends.shared.rollout_loop import EngineLostError, RolloutLoop
from rolltap.worker.backends.shared.sampling.sampler import read_token
from rolltap.worker.backends.shared.sequences import DecodeRollout
from rolltap.worker.capture.recorder import CaptureRecorder

# Each run that the engine refused or ended early, with the cause.
RunFailures: TypeAlias = queue.SimpleQueue[tuple[str, str]]


class EngineLoop(RolloutLoop):
    scheduler: EngineScheduler
    _splits_lone_rollouts = False

    def __init__(
        self,
        description: DescribeResponse,
        scheduler: EngineScheduler,
        recorder: CaptureRecorder | None,
        engine: Engine,
        channel: Channel,
        failures: RunFailures,
    ) -> None:
        super().__init__(description, scheduler, recorder)
        self._engine = engine
        self._channel = channel
        self._failures = failures

    @property
    def waited_seconds(self) -> float:
        return time.monotonic() - self.scheduler.heard if self.scheduler.runs else 0.0

    def wake_with(self, wake: Callable[[], None]) -> None:
        self._channel.on_change = wake

    def problem(self) -> str | None:
        return self._loss() or super().problem()

    def _loss(self) -> str | None:
        cause = self._engine.problem() or ("a process of the engine has ended" if self._channel.lost else None)
        return cause and f"{cause}; restart the worker"

    def _advance(self, gate: Gate | None) -> bool:
        if loss := self._loss():
            raise EngineLostError(loss)
        self.scheduler.plan(gate)
        while self.scheduler.refused:
            sequence, refusal = self.scheduler.refused.pop()
            self._fail([*sequence.rollouts], refusal, keep_cached=True)
        if result := self._channel.take():
            self.scheduler.heard = time.monotonic()
            self._take_in(result)
        while not self._failures.empty():
            run_id, cause = self._failures.get()
            if live := self.scheduler.runs.get(run_id):
                self._fail(live.rollouts, error("INTERNAL", f"the engine ended the rollout: {cause}"), keep_cached=True)
        if self.idle:  # no step may follow, and the last rollouts may have been stopped
            self.scheduler.plan(gate)
        return result is not None

    def _move_memory(self, resident: Resident) -> None:
        self._engine.move_memory(resident)

    def _take_in(self, result: PassResult) -> None:
        runs = self.scheduler.runs
        prefilled = [live for span in result.spans if (live := runs.get(span.run_id)) and self._follow(live, span)]
        readouts = self._take_rows(result.rows, result.spans) if result.rows else None
        if result.experts:
            self._add_experts(result.experts)
        for tokens in result.tokens:
            self._add_tokens(tokens, readouts)
        for live in prefilled:
            if live.run.id in runs and live.over:  # it ran only the first part of its sequence
                self.scheduler.requeue(live.sequence)
        self.scheduler.files.sweep(result.spans[-1].run_id)
        if result.rows and result.rows.unedited:  # the prefix cache has unedited keys and values under the edits' key
            self.scheduler.flush_cache()

    def _take_rows(self, rows: RowResults, spans: list[Span]) -> PassReadouts:
        readouts = PassReadouts(rows.probed)
        failures = readouts.failures | {run_id: lacking_error("edits", site) for run_id, site in rows.unedited}
        for run_id, failure in failures.items():
            if live := self.scheduler.runs.get(run_id):
                self._fail(live.rollouts, failure, keep_cached=True)
        if rows.captured:
            self._record(rows.captured, spans)
        return readouts

    def _record(self, captured: list[Captured], spans: list[Span]) -> None:
        assert self._recorder
        runs = self.scheduler.runs
        rows = CapturedRows(captured, runs)
        self._recorder.add(rows.taken, rows)
        for live, failure in rows.failures.items():
            self._fail(live.rollouts, failure, keep_cached=True)
        for span in spans:
            if (own := runs.get(span.run_id)) and own.sequence.cursor and own.sequence.cursor.done:
                own.sequence.cursor = None

    def _follow(self, live: LiveRun, span: Span) -> bool:
        """Notes how far the engine has come with a run. Returns whether this pass ended its first prefill."""
        scheduler, request = self.scheduler, live.sequence.request
        scheduler.count_prompt(request, span.start)
        scheduler.preemptions += span.start < live.computed
        prefilled = live.computed < len(live.run.token_ids) <= span.end
        live.computed = span.end
        if prefilled:
            scheduler.prefilled(live)
            live.over = live.run.max_tokens == 1
        return prefilled

    def _add_experts(self, experts: Experts) -> None:
        row = 0
        for run_id, start, end in experts.spans:
            own, row = experts.ids[row : row + end - start], row + end - start
            if not (live := self.scheduler.runs.get(run_id)):
                continue
            if experts.complete:
                live.experts.append(own.astype(np.int32))
            else:
                failure = error("INTERNAL", "the engine's kernel for this batch did not give its routed experts")
                self._fail(live.rollouts, failure, keep_cached=True)

    def _add_tokens(self, tokens: Tokens, readouts: PassReadouts | None) -> None:
        for (run_id, index), ids, logprobs in zip(tokens.owners, tokens.ids, tokens.logprobs, strict=True):
            if not (live := self.scheduler.runs.get(run_id)):
                continue
            sequence, run, rollout = live.sequence, live.run, live.rollouts[index]
            if rollout.sequence is not sequence:
                continue
            position = len(sequence.request.prompt) + rollout.token_count
            if (token := read_token(sequence.request.sampling, ids, logprobs, tokens.mask_start)) is None:
                self._fail_logits(rollout, position)
                continue
            if run.max_tokens > 1:
                live.over = token.id in run.stop_token_ids or position + 1 == len(run.token_ids) + run.max_tokens
            passes = self._experts_for(live, rollout, position)
            if sequence.request.probes:
                assert readouts
                passes |= readouts.of_token(run_id, position)
            self._accept(sequence, rollout, token, passes)

    def _experts_for(self, live: LiveRun, rollout: DecodeRollout, position: int) -> dict[str, Array]:
        """Returns the rows to send with the rollout's token at `position`."""
        if "routed_experts" not in rollout.request.arrays:
            return {}
        rows, start = live.experts[0] if len(live.experts) == 1 else np.concatenate(live.experts), live.experts_start
        if rollout.next_pass == start:
            self._chunks.share_prompt_rows([*live.sequence.rollouts], start, {"routed_experts": rows})
        own = rows[rollout.next_pass - start : position - start]
        rollout.next_pass = position
        if len(live.sequence.rollouts) == 1:
            rows, live.experts_start = rows[position - start :], position
        live.experts = [rows]
        return {"routed_experts": own}
