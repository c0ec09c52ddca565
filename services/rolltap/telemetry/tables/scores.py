"""Checks scores, and encodes the entries of the table `score_log`.

An entry is `matched` if it has its request's `request_time`, by which retention drops the two together. An entry that
comes before its record, or is for a whole session, has the time of its arrival there. It gets a matched copy for each
record that it applies to, unless a later entry has replaced it. Only matched entries count toward a request's
scores.
"""

import math
import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rolltap._wire.errors import invalid
from rolltap._wire.scores import check_score_name, check_scores
from rolltap._wire.tensors import from_vector
from rolltap.telemetry.tables import field_checks, rowbinary
from rolltap.v1.telemetry_pb2 import SessionScore, WriteScoresRequest

TABLE = "score_log"
COLUMNS = ("request_id", "session_id", "name", "call_id", "scope", "value", "given_at", "request_time", "matched")

MAX_IDS_PER_CALL = 100_000
MAX_VALUES_PER_CALL = 1_000_000


class Scope(IntEnum):
    """Who gave a score. For one request and name, a higher scope wins whatever the times."""

    SESSION = 0  # a session, to every turn
    TURN = 1  # a session, to one turn
    REQUEST = 2  # a call of WriteScores


class Entry(NamedTuple):
    request_id: str  # empty for a whole session
    session_id: str  # empty in the scope REQUEST
    name: str
    value: float
    given_at: int | None = None  # nanoseconds; None where the service's clock decides
    call_id: str = ""  # the entries of a repeated call count as of the first one's time

    @property
    def scope(self) -> Scope:
        return Scope.REQUEST if not self.session_id else Scope.TURN if self.request_id else Scope.SESSION


def of_call(request: WriteScoresRequest, call_id: str) -> list[Entry]:
    request_ids = list(request.request_ids)
    if len(request_ids) > MAX_IDS_PER_CALL:
        raise invalid("request_ids", f"has {len(request_ids)}; the most in one call is {MAX_IDS_PER_CALL}")
    if (count := len(request_ids) * len(request.scores)) > MAX_VALUES_PER_CALL:
        raise invalid("scores", f"has {count} values; the most in one call is {MAX_VALUES_PER_CALL}")
    field_checks.check_name(call_id, "idempotency_key")
    for name in request.scores:
        check_score_name(name, "scores")
    scores = {name: from_vector(values, np.float64, f"scores[{name!r}]") for name, values in request.scores.items()}
    check_scores(request_ids, scores)
    return [
        Entry(request_id, "", name, value, None, call_id)
        for name, values in scores.items()
        for request_id, value in zip(request_ids, values.tolist(), strict=True)
    ]


def of_sessions(scores: Iterable[SessionScore]) -> Iterator[Entry]:
    for index, score in enumerate(scores):
        path = f"session_scores[{index}]"
        field_checks.check_name(score.session_id, f"{path}.session_id")
        if score.request_id:
            field_checks.check_name(score.request_id, f"{path}.request_id")
        check_score_name(score.name, f"{path}.name")
        field_checks.check_time(score, f"{path}.time")
        if not math.isfinite(score.value):
            raise invalid(f"{path}.value", f"must be finite, not {score.value}")
        yield Entry(score.request_id, score.session_id, score.name, score.value, score.time.ToNanoseconds())


def encode(entry: Entry, now: int, request_time: int | None) -> bytes:
    """The entry as RowBinary. `request_time` is that of its request's record, if that has arrived."""
    texts = map(rowbinary.string, (entry.request_id, entry.session_id, entry.name, entry.call_id))
    times = now if entry.given_at is None else entry.given_at, now if request_time is None else request_time
    return b"".join([*texts, struct.pack("<Bdqq?", entry.scope, entry.value, *times, request_time is not None)])
