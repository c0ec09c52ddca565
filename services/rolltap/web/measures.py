"""The numbers that a table shows, sorts by and filters by: scores, readouts, and a few that every rollout has."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from rolltap._wire.scores import REWARD
from rolltap.web.problems import bad_address
from rolltap.web.store import Row

MAX_COLUMNS = 10

MAPS = {"score": "scores", "mean": "readout_means", "max": "readout_maxima"}


@dataclass(frozen=True)
class Measure:
    """Spelled as score:NAME, mean:READOUT or max:READOUT, or as the name of a column."""

    kind: str
    name: str = ""

    @classmethod
    def parse(cls, key: str, columns: Iterable[str]) -> Self:
        kind, _, name = key.partition(":")
        if not (kind in MAPS and name) and key not in columns:
            raise bad_address(f"{key!r} is none of score:NAME, mean:READOUT, max:READOUT, {', '.join(columns)}.")
        return cls(kind, name)

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.name}" if self.name else self.kind

    @property
    def title(self) -> str:
        return self.name if self.kind == "score" else f"{self.name} {self.kind}".strip().replace("mean_", "mean ")

    def sql(self, parameters: dict[str, Any]) -> str:
        """An expression that is NULL where a row lacks the measure. It adds its own parameter."""
        if not self.name:
            return self.kind
        parameters[parameter := f"name{len(parameters)}"] = self.name
        values, name = MAPS[self.kind], f"{{{parameter}:String}}"
        return f"if(mapContains({values}, {name}), {values}[{name}], NULL)"

    def of(self, row: Row) -> Any:
        return row[MAPS[self.kind]].get(self.name) if self.name else row[self.kind]


def measures_in(rows: Iterable[Mapping[str, Any]]) -> list[Measure]:
    """Every score, the reward first, and then each readout's mean and maximum."""
    scores: set[str] = set()
    readouts: set[str] = set()
    for row in rows:
        scores.update(row["scores"])
        readouts.update(row["readout_means"])
    found = [Measure("score", name) for name in sorted(scores, key=lambda name: (name != REWARD, name))]
    return found + [Measure(kind, name) for name in sorted(readouts, key=readout_order) for kind in ("mean", "max")]


def readout_order(key: str) -> tuple[int, str]:
    """Puts every readout's first output before any second one, so that a wide probe does not crowd out the others."""
    name, output = split_output(key)
    return output or 0, name


def split_output(key: str) -> tuple[str, int | None]:
    """The readout and the output that NAME or NAME[i] stands for."""
    name, _, index = key.removesuffix("]").partition("[")
    return (name, int(index)) if index.isdecimal() and len(index) < 9 else (key, None)


def columns(known: list[Measure], chosen: Iterable[Measure]) -> list[Measure]:
    """The first MAX_COLUMNS of `known`, and the scores and readouts that the page sorts or filters by."""
    return list(dict.fromkeys([*known[:MAX_COLUMNS], *(each for each in chosen if each.name)]))
