"""The run and the step that a page is about, and the SQL that makes episodes of their rollouts."""

from dataclasses import dataclass
from typing import Any, Self

from rolltap.web.addresses import Address, link

NO_STEP = "none"


@dataclass(frozen=True)
class Scope:
    run: str
    """Empty for the rollouts that have no run label."""
    step: int | None
    """None for those whose step label is missing or not an integer."""

    @classmethod
    def of(cls, address: Address) -> Self:
        return cls(address.text("run"), None if address.text("step") == NO_STEP else address.integer("step"))

    @property
    def condition(self) -> str:
        return "run = {run:String} AND " + ("step IS NULL" if self.step is None else "step = {step:Int64}")

    @property
    def parameters(self) -> dict[str, Any]:
        return {"run": self.run, "step": self.step}

    @property
    def run_title(self) -> str:
        return run_title(self.run)

    @property
    def step_title(self) -> str:
        return "No step" if self.step is None else f"Step {self.step}"

    def link(self, path: str, **parameters: Any) -> str:
        return link(path, run=self.run, step=NO_STEP if self.step is None else self.step, **parameters)


def run_title(run: str) -> str:
    return run or "No run label"


_ORDER = "(turn, request_time)"
# For each name, the mean over the last turns that have it. The choices of one call share their depth and time.
_LAST_SCORES = f"""mapApply(
    (name, place) -> (name, avgMap(mapApply((k, v) -> (concat(toString(turn), toString(request_time), k), v), scores))[
        concat(toString(place.1), toString(place.2), name)]),
    maxMap(mapApply((k, v) -> (k, {_ORDER}), scores)))"""
# Each column of an episode: its value for a lone rollout, and for a session's turns.
_EPISODE = {
    "step": ("step", "step"),
    "session_id": ("session_id", "session_id"),
    "group_id": ("group_id", f"argMin(group_id, {_ORDER})"),
    "first_id": ("request_id", f"argMin(request_id, {_ORDER})"),
    "last_id": ("request_id", f"argMax(request_id, {_ORDER})"),
    "began": ("request_time", "min(request_time)"),
    "sample_index": ("sample_index", f"argMin(sample_index, {_ORDER})"),
    "turns": ("toUInt64(1)", "count()"),
    "length": ("toInt64(length)", "toInt64(sum(length))"),
    "cut": ("toUInt64(finish_reason = 'length')", "countIf(finish_reason = 'length')"),
    "scores": ("scores", _LAST_SCORES),
    "readout_means": ("readout_means", "avgMap(readout_means)"),
    "readout_maxima": ("readout_maxima", "maxMap(readout_maxima)"),
}


def episodes(condition: str, columns: str) -> str:
    """A subquery with a row for each episode of one run, and these space-separated columns.

    An episode is a sampled rollout, or all the turns that a session took in one step. A session belongs to the group of
    its first turn, and takes each score from the deepest turn that has it, or in a tie from the latest call.
    """
    lone = ", ".join(f"{_EPISODE[name][0]} AS {name}" for name in columns.split())
    folded = ", ".join(_EPISODE[name][1] for name in columns.split())
    sampled = f"FROM rollouts WHERE {condition} AND NOT scored"
    return (
        f"(SELECT {lone} {sampled} AND session_id = '' "
        f"UNION ALL SELECT {folded} {sampled} AND session_id != '' GROUP BY step, session_id)"
    )
