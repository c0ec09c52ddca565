"""The router's metrics for rollouts and workers."""

from collections import Counter

from rolltap.router.engines.base import MOVABLE
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.placement import Placement
from rolltap.serving.monitoring.metrics import Metrics
from rolltap.serving.monitoring.outcomes import OUTCOMES
from rolltap.v1.fleet_pb2 import WorkerState

_STATES = {number: name.removeprefix("WORKER_STATE_").lower() for name, number in WorkerState.items() if number}


class RolloutMetrics:
    def __init__(self, metrics: Metrics) -> None:
        self.output_tokens = self.prompt_tokens = self.cached_tokens = 0
        metrics.read_counter("output_tokens", "Tokens delivered.", lambda: self.output_tokens)
        metrics.read_counter("prompt_tokens", "Prompt tokens of each finished rollout.", lambda: self.prompt_tokens)
        metrics.read_counter("cached_tokens", "Those that came from a prefix cache.", lambda: self.cached_tokens)
        ended = metrics.counter("rollouts", "Rollouts that have ended.", "outcome")
        self.ended = {outcome: ended.labels(outcome) for outcome in OUTCOMES}
        self.failovers = metrics.counter("failovers", "Rollouts that went on with another attempt.", "reason")
        # Start each series at 0, or Prometheus's rate() would miss its first increase.
        for reason in (*MOVABLE, "DRAINED"):
            self.failovers.labels(reason)
        self.queue_seconds = metrics.seconds("queue", "How long a prompt waited for a worker.").labels()
        first = metrics.seconds("time_to_first_token", "From a call's start to a rollout's first chunk.", "stream")
        self.first_token_seconds = {True: first.labels("true"), False: first.labels("false")}
        self.rollout_seconds = metrics.seconds("rollout", "From a call's start to a finished rollout's end.").labels()


def read_fleet(metrics: Metrics, members: Members, placement: Placement) -> None:
    def states() -> dict[str, int]:
        counts: Counter[int] = Counter(worker.condition()[0] for worker in list(members.workers.values()))
        return {name: counts[state] for state, name in _STATES.items()}

    def load() -> int:
        return sum(worker.load for worker in list(members.workers.values()))

    metrics.read_gauges("workers", "Workers, as this replica sees them.", "state", states)
    metrics.read_gauge("running_rollouts", "Rollouts that are on a worker.", load)
    metrics.read_gauge("queued_calls", "Calls that wait for room on a worker.", lambda: placement.queued_calls)
    pause = placement.pause
    metrics.read_gauge("pause_seconds", "How long the fleet has been paused, or 0.", lambda: pause.seconds)
    metrics.read_gauge("pause_overdue", "1 while a pause is past --pause-alarm-seconds.", lambda: int(pause.overdue))
