"""The worker's metrics, and each rollout's log line and span."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping

from rolltap._wire.sender import Sender
from rolltap.serving.monitoring.metrics import Metrics
from rolltap.serving.monitoring.monitor import Monitor
from rolltap.serving.monitoring.outcomes import OUTCOMES, log_rollout
from rolltap.serving.monitoring.traces import NO_SPAN, Span
from rolltap.worker.backends.torch.decode_loop import Engine
from rolltap.worker.backends.torch.sequences import Request, Rollout, Sequence

log = logging.getLogger(__name__)


class Watch:
    def __init__(self, monitor: Monitor, engine: Engine, sender: Sender | None) -> None:
        metrics = monitor.metrics
        self._tracer = monitor.tracer
        self._spans: dict[Rollout, Span] = {}
        ended = metrics.counter("rollouts", "Rollouts that have ended.", "outcome")
        self._ended = {outcome: ended.labels(outcome) for outcome in OUTCOMES}
        first = metrics.seconds("time_to_first_token", "From a rollout's arrival to its first token.")
        engine.on_first_token = lambda request: first.observe(time.monotonic() - request.arrived)
        _read_engine(metrics, engine)
        if sender:
            metrics.read_sender(sender)
            metrics.read_counter("dropped_bytes", "Activations that were dropped.", lambda: sender.dropped_bytes)

    def begin(self, request: Request, trace_context: Mapping[str, str]) -> None:
        if trace_context:
            for rollout in request.rollouts:
                self._spans[rollout] = self._tracer.serve("rollout", dict(trace_context), {})

    def end(self, rollout: Rollout, outcome: str, reason: str | None) -> None:
        self._ended[outcome].inc()
        span = self._spans.pop(rollout, NO_SPAN)
        if reason or span is not NO_SPAN or log.isEnabledFor(logging.DEBUG):
            counts = {
                "prompt_tokens": len(rollout.request.prompt),
                "cached_tokens": rollout.request.cached_tokens or 0,
                "output_tokens": rollout.token_count,
            }
            log_rollout(log, rollout.request_id, outcome, reason, {**counts, "trace_id": span.trace_id})
            named: dict[str, str | int] = {"request_id": rollout.request_id, "outcome": outcome, **counts}
            span.end({f"rolltap.{name}": value for name, value in named.items()}, reason)


def _read_engine(metrics: Metrics, engine: Engine) -> None:
    scheduler, memory = engine.scheduler, engine.scheduler.memory

    def rollouts(sequences: Iterable[Sequence]) -> int:
        return sum(len(sequence.rollouts) for sequence in list(sequences))

    counters: list[tuple[str, str, Callable[[], int]]] = [
        ("steps", "Forward passes.", lambda: engine.steps),
        ("output_tokens", "Tokens sampled or scored.", lambda: engine.output_tokens),
        ("prompt_tokens", "Tokens of admitted prompts.", lambda: scheduler.prompt_tokens),
        ("cached_tokens", "Those that came from the prefix cache.", lambda: scheduler.cached_tokens),
        ("preemptions", "Sequences that had to give up their pages.", lambda: scheduler.preemptions),
    ]
    for counter in counters:
        metrics.read_counter(*counter)
    metrics.read_gauge("running_rollouts", "Rollouts that hold KV pages.", lambda: rollouts(scheduler.running))
    metrics.read_gauge("waiting_rollouts", "Rollouts that wait for them.", lambda: rollouts(scheduler.waiting))
    metrics.read_gauge(
        "kv_cache_usage_ratio", "The share of KV pages that are held.", lambda: 1 - memory.available / memory.page_count
    )
