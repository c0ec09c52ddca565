"""Reports one call's rollouts to the metrics, the log and the call's trace."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rolltap._wire.chunks import Chunk
from rolltap._wire.errors import RolltapError
from rolltap.router.engines.base import Job
from rolltap.router.generation.metrics import RolloutMetrics
from rolltap.router.generation.rollout import RoutedRollout
from rolltap.router.request import Prompt
from rolltap.serving.monitoring.outcomes import CANCELLED, FAILED, FINISHED, log_rollout
from rolltap.serving.monitoring.traces import NO_SPAN, Span, call_span

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Attempt:
    """The span of a traced job. It ends when the job's last rollout leaves the worker."""

    span: Span
    rollouts: int
    output_tokens: int = 0
    error: str | None = None


@dataclass(slots=True)
class _Progress:
    prompt: Prompt
    earlier_tokens: int = 0  # how many of its output tokens came from earlier attempts
    worker: str = ""
    attempt: _Attempt | None = None


class CallMonitor:
    def __init__(self, metrics: RolloutMetrics, stream: bool) -> None:
        self.metrics = metrics
        self._first_token_seconds = metrics.first_token_seconds[stream]
        self._span = call_span.get()
        self._began = time.monotonic()
        self._rollouts: dict[RoutedRollout, _Progress] = {}

    def expect(self, rollouts: Sequence[RoutedRollout], prompt: Prompt) -> None:
        self._rollouts |= {rollout: _Progress(prompt) for rollout in rollouts}

    @contextmanager
    def queued(self, rollouts: Sequence[RoutedRollout]) -> Iterator[None]:
        began, span = time.monotonic(), self._span.child("queue", {})
        try:
            yield
        finally:
            self.metrics.queue_seconds.observe(time.monotonic() - began)
            if span is not NO_SPAN:
                span.end({"rolltap.request_ids": [rollout.request_id for rollout in rollouts]})

    def attempt(self, job: Job, rollouts: Sequence[RoutedRollout], worker: str) -> Job:
        """Notes that a job's rollouts start on `worker`. Returns the job, with its trace context if it is traced."""
        attempt = None
        live = {rollout: self._rollouts[rollout] for rollout in rollouts if rollout in self._rollouts}
        if live and self._span is not NO_SPAN:
            attributes: dict[str, str | int | list[str]] = {
                "rolltap.request_ids": [rollout.request_id for rollout in job.rollouts],
                "rolltap.attempt": job.attempt,
                "rolltap.worker": worker,
                "rolltap.prompt_tokens": len(job.prompt.token_ids),
            }
            attempt = _Attempt(self._span.child("attempt", attributes, remote=True), len(live))
            job = replace(job, trace_context=attempt.span.headers)
        for rollout, progress in live.items():
            progress.worker, progress.attempt, progress.earlier_tokens = worker, attempt, rollout.output_tokens
        return job

    def add(self, rollout: RoutedRollout, chunk: Chunk) -> None:
        """Counts a chunk's tokens. `Dispatch.deliver_usual` counts those from the middle of a stream itself."""
        if count := chunk.token_count:
            if not rollout.output_tokens:
                self._first_token_seconds.observe(time.monotonic() - self._began)
            rollout.output_tokens += count
            self.metrics.output_tokens += count

    def leave(self, rollout: RoutedRollout, failure: Exception | None) -> None:
        """Notes that a rollout has left its worker."""
        progress = self._rollouts[rollout]
        if attempt := progress.attempt:
            progress.attempt = None
            attempt.output_tokens += rollout.output_tokens - progress.earlier_tokens
            attempt.error = attempt.error or _reason(failure)
            attempt.rollouts -= 1
            if not attempt.rollouts:
                attempt.span.end({"rolltap.output_tokens": attempt.output_tokens}, attempt.error)

    def move(self, rollout: RoutedRollout, worker: str, cause: RolltapError | None) -> None:
        """Counts and logs a rollout's move to `worker`.

        Call it before `attempt`, which replaces the old worker's name.
        """
        name, reason = rollout.request_id, _reason(cause) or "DRAINED"
        self.metrics.failovers.labels(reason).inc()
        fields = {"request_id": name, "worker": worker, "reason": reason, "trace_id": self._span.trace_id}
        log.info("%s moves from %s to %s: %s", name, self._rollouts[rollout].worker, worker, reason, extra=fields)

    def end(self, rollout: RoutedRollout, last: Chunk | None, failure: Exception | None) -> None:
        """Notes a rollout's end. With neither a last chunk nor a failure, the rollout counts as cancelled."""
        self.leave(rollout, failure)
        progress, metrics = self._rollouts.pop(rollout), self.metrics
        outcome = FINISHED[last.finish_reason] if last else FAILED if failure else CANCELLED
        metrics.ended[outcome].inc()
        if last and rollout.output_tokens:
            metrics.prompt_tokens += len(progress.prompt.token_ids)
            metrics.cached_tokens += last.cached_tokens
            metrics.rollout_seconds.observe(time.monotonic() - self._began)
        if failure or log.isEnabledFor(logging.DEBUG):
            fields: dict[str, str | int] = {
                "prompt_tokens": len(progress.prompt.token_ids),
                "output_tokens": rollout.output_tokens,
                "worker": progress.worker,
                "session_id": progress.prompt.lineage.session_id,
                "trace_id": self._span.trace_id,
            }
            log_rollout(log, rollout.request_id, outcome, _reason(failure), fields)


def _reason(failure: Exception | None) -> str | None:
    return failure.reason if isinstance(failure, RolltapError) else "INTERNAL" if failure else None
