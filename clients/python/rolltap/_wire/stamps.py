"""Which weights made an output: a version's name, and the id and order of the update that loaded it.

Workers and engines carry the three as one opaque string, the stamp NAME@ORDER.ID. Weights that no router loaded have
only a name, which is then their stamp. Public messages have a field for each part.
"""

import hashlib
import re
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

_STAMP = re.compile(r"(.*)@([1-9][0-9]{0,17})\.([0-9a-f]{16})", re.DOTALL)


class Version(NamedTuple):
    name: str
    update_id: str = ""
    update_order: int = 0

    @property
    def stamp(self) -> str:
        return f"{self.name}@{self.update_order}.{self.update_id}" if self.update_id else self.name

    def fields(self, name_field: str = "weight_version") -> dict[str, Any]:
        """The three parts, as a message's fields."""
        return {name_field: self.name, "update_id": self.update_id, "update_order": self.update_order}

    def __str__(self) -> str:
        return f"{self.name!r} (update {self.update_order})" if self.update_id else repr(self.name)


@lru_cache(maxsize=1024)
def read_stamp(stamp: str) -> Version:
    found = _STAMP.fullmatch(stamp)
    return Version(found[1], found[3], int(found[2])) if found else Version(stamp)


@lru_cache(maxsize=1024)
def adapted_stamp(adapter: str, base: str) -> str:
    """The stamp of the outputs of an adapter on these base weights. An update of either gives it another id."""
    version, base_id = read_stamp(adapter), read_stamp(base).update_id
    if not (version.update_id and base_id):
        return adapter
    return version._replace(update_id=hashlib.sha256((version.update_id + base_id).encode()).hexdigest()[:16]).stamp


class _SpanMessage(Protocol):
    version: str
    start: int
    end: int
    update_id: str
    update_order: int


class _Span(NamedTuple):
    version: str
    start: int
    end: int


class WeightSpan(_Span):
    """Output tokens [start, end) were sampled by this version of the weights.

    It unpacks and compares as (version, start, end). Names may repeat, so use `update_id` to tell weights apart.
    """

    update_id: str = ""
    """Names one call of `update_weights`. Empty for the weights that a worker started with."""
    update_order: int = 0
    """1 for the fleet's first update, and 1 more for each later one. 0 for the weights that a worker started with."""


def stamped_span(stamp: str, start: int, end: int) -> WeightSpan:
    version = read_stamp(stamp)
    span = WeightSpan(version.name, start, end)
    span.update_id, span.update_order = version.update_id, version.update_order
    return span


def span_stamp(span: WeightSpan | _SpanMessage) -> str:
    return Version(span.version, span.update_id, span.update_order).stamp


def read_span(message: _SpanMessage) -> WeightSpan:
    return stamped_span(span_stamp(message), message.start, message.end)


def span_fields(span: WeightSpan) -> dict[str, Any]:
    """The fields of the WeightSpan message."""
    return {**span._asdict(), "update_id": span.update_id, "update_order": span.update_order}
