"""The worker's metrics, and each rollout's log line and span."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from rolltap._wire.sender import Sender
from rolltap.serving.monitoring.monitor import Monitor
from rolltap.serving.monitoring.outcomes import OUTCOMES, log_rollout
from rolltap.serving.monitoring.traces import NO_SPAN, Span
from rolltap.v1.worker_pb2 import Submission
from rolltap.worker.backend import Statistics, TokenCounts

log = logging.getLogger(__name__)


class LiveRollout(NamedTuple):
    """What the gRPC side keeps of a rollout until it ends."""

    request_id: str
    span: Span


class WorkerMonitor:
    def __init__(self, monitor: Monitor, sender: Sender | None) -> None:
        self._metrics = metrics = monitor.metrics
        self._tracer = monitor.tracer
        ended = metrics.counter("rollouts", "Rollouts that have ended.", "outcome")
        self._ended = {outcome: ended.labels(outcome) for outcome in OUTCOMES}
        self._first_token = metrics.seconds(
            "time_to_first_token", "From a rollout's arrival to its first token."
        ).labels()
        if sender:
            metrics.read_sender(sender)
            metrics.read_counter("dropped_bytes", "Activations that were dropped.", lambda: sender.dropped_bytes)

    def export(self, statistics: Statistics) -> None:
        """Publishes a backend's statistics, under names that are the same for every backend."""
        counter, gauge = self._metrics.read_counter, self._metrics.read_gauge
        counter("steps", "Forward passes.", statistics.steps)
        counter("output_tokens", "Tokens sampled or scored.", statistics.output_tokens)
        counter("prompt_tokens", "Tokens of admitted prompts.", statistics.prompt_tokens)
        counter("cached_tokens", "Prompt tokens that came from the prefix cache.", statistics.cached_tokens)
        counter("preemptions", "Sequences that had to give up their pages.", statistics.preemptions)
        gauge("running_rollouts", "Rollouts that hold KV pages.", statistics.running_rollouts)
        gauge("waiting_rollouts", "Rollouts that wait for KV pages.", statistics.waiting_rollouts)
        gauge("kv_cache_usage_ratio", "The share of KV pages that are held.", statistics.kv_cache_usage_ratio)

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def begin(self, submission: Submission) -> Iterator[tuple[int, LiveRollout]]:
        """Yields each rollout with its key, and starts its span if the call is traced."""
        context = dict(submission.trace_context)
        for rollout in submission.rollouts:
            span = self._tracer.serve("rollout", context, {}) if context else NO_SPAN
            yield rollout.key, LiveRollout(rollout.request_id, span)

    def end(self, rollout: LiveRollout, token_counts: TokenCounts, outcome: str, reason: str | None) -> None:
        self._ended[outcome].inc()
        span = rollout.span
        if reason or span is not NO_SPAN or log.isEnabledFor(logging.DEBUG):
            counts = token_counts._asdict()
            log_rollout(log, rollout.request_id, outcome, reason, {**counts, "trace_id": span.trace_id})
            named: dict[str, str | int] = {"request_id": rollout.request_id, "outcome": outcome, **counts}
            span.end({f"rolltap.{name}": value for name, value in named.items()}, reason)
