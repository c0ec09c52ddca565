"""Joins the rows that a session's turns stored along one sample's positions."""

import operator
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from rolltap._wire import hooks
from rolltap._wire.errors import NotFoundError, RolltapError, converting, error, invalid
from rolltap._wire.stamps import WeightSpan, span_stamp, stamped_span
from rolltap._wire.tensors import Array
from rolltap.client._ranges import overlap, without
from rolltap.client._records import RequestRecord
from rolltap.client._samples import Sample

R = TypeVar("R")

_RANGES_NAMED = 8


class _Store(Protocol):
    """The calls of `TelemetryClient` that read one turn."""

    def request(self, request_id: str, *, wait: float, timeout: float | None) -> RequestRecord: ...

    def read(
        self, request_id: str, hook: str, layer: int | None, *, start: int, end: int, wait: float, timeout: float | None
    ) -> Array: ...

    def weight_versions(
        self, request_id: str, hook: str, layer: int | None, *, start: int, end: int, wait: float, timeout: float | None
    ) -> list[WeightSpan]: ...


class _Source(NamedTuple):
    """The positions of a series that one turn has stored."""

    request_id: str
    positions: range
    is_attention: bool


class SampleRead:
    """One call of `TelemetryClient.read_sample` or `sample_weight_versions`."""

    def __init__(
        self, store: _Store, sample: Sample, hook: str, layer: int | None, wait: float, timeout: float | None
    ) -> None:
        if not isinstance(sample, Sample):
            raise invalid("sample", f"give one of session.samples(), not {type(sample).__name__}")
        if not isinstance(hook, str):
            raise invalid("hook", f"give a name, not {type(hook).__name__}")
        with converting("wait"):
            if not wait >= 0:
                raise ValueError(f"must be at least 0, not {wait}")
        self._store = store
        self._sample = sample
        self._hook = hook
        self._layer = layer
        self._wait = wait
        self._timeout = timeout
        self._began = time.monotonic()
        self._unrecorded: list[str] = []

    def rows(self, start: int | None, end: int | None) -> Array:
        window = self._window(start, end)
        pieces = self._pieces(window)
        return self._read(*pieces[0]) if len(pieces) == 1 else self._join(window, pieces)

    def weight_versions(self, start: int | None, end: int | None) -> list[WeightSpan]:
        spans: list[WeightSpan] = []
        for request_id, positions in sorted(self._pieces(self._window(start, end)), key=lambda piece: piece[1].start):
            for span in self._ask(self._store.weight_versions, request_id, positions):
                same = spans and span_stamp(spans[-1]) == span_stamp(span)
                spans.append(stamped_span(span_stamp(span), spans.pop().start, span.end) if same else span)
        return spans

    def _pieces(self, window: range) -> list[tuple[str, range]]:
        """Which turn each of the window's positions is read from."""
        gaps = [window]
        pieces: list[tuple[str, range]] = []
        for request_id, has, is_attention in self._sources():
            if has.start <= window.start and window.stop <= has.stop and (is_attention or not pieces):
                return [(request_id, window)]
            if not is_attention:  # a query needs all its keys, so attention cannot be pieced together
                pieces += [(request_id, both) for gap in gaps if (both := overlap(gap, has))]
            gaps = [rest for gap in gaps for rest in without(gap, has) if rest]
            if pieces and not gaps:
                return pieces
        raise self._missing(gaps or [window], in_one_turn=bool(window) and not gaps)

    def _window(self, start: int | None, end: int | None) -> range:
        count = len(self._sample.token_ids) - 1
        with converting("start"):
            start = 0 if start is None else operator.index(start)
        with converting("end"):
            end = count if end is None else operator.index(end)
        for field, value, least in (("start", start, 0), ("end", end, start)):
            if not least <= value <= count:
                raise invalid(field, f"must be from {least} to {count}, not {value}; the last token has no row")
        return range(start, end)

    def _sources(self) -> Iterator[_Source]:
        """Yields the turns earliest first, so that a position comes from the pass that first consumed it."""
        for request_id in self._sample.captured_request_ids:
            wait, timeout = self._time_left()
            try:
                record = self._store.request(request_id, wait=wait, timeout=timeout)
            except NotFoundError:  # if it was deleted, later turns still have the rows that they shared
                self._unrecorded.append(request_id)
                continue
            self._check_tokens(record)
            if site := hooks.resolve(self._hook, {hook for hook, _ in record.series}):
                layer = self._layer if site.layer is None else site.layer
                if positions := record.series.get((site.hook, layer)):
                    yield _Source(request_id, positions, site.hook in hooks.ATTENTION)

    def _check_tokens(self, record: RequestRecord) -> None:
        recorded, given = record.all_token_ids, self._sample.token_ids
        differing = np.flatnonzero(recorded[: len(given)] != given[: len(recorded)])
        if len(differing):
            raise invalid("sample", f"its token {differing[0]} is not the one that turn {record.request_id} had")

    def _join(self, window: range, pieces: list[tuple[str, range]]) -> Array:
        joined = None
        for request_id, positions in pieces:
            rows = self._read(request_id, positions)
            if joined is None:
                joined = np.empty((len(window), *rows.shape[1:]), rows.dtype)
            elif (rows.dtype, rows.shape[1:]) != (joined.dtype, joined.shape[1:]):
                first, other = (f"{each.dtype} {list(each.shape[1:])}" for each in (joined, rows))
                problem = f"positions {_text(pieces[0][1])} have rows of {first}, but {_text(positions)} of {other}"
                raise invalid("sample", f"{problem}; read them apart, with start and end")
            joined[positions.start - window.start : positions.stop - window.start] = rows
        assert joined is not None
        return joined

    def _read(self, request_id: str, positions: range) -> Array:
        return self._ask(self._store.read, request_id, positions)

    def _ask(self, call: Callable[..., R], request_id: str, positions: range) -> R:
        wait, timeout = self._time_left()
        start, end = positions.start, positions.stop
        return call(request_id, self._hook, self._layer, start=start, end=end, wait=wait, timeout=timeout)

    def _time_left(self) -> tuple[float, float | None]:
        spent = time.monotonic() - self._began
        return max(self._wait - spent, 0), None if self._timeout is None else self._timeout - spent

    def _missing(self, gaps: list[range], *, in_one_turn: bool) -> RolltapError:
        series = repr(self._hook) + (" without a layer" if self._layer is None else f" on layer {self._layer}")
        ranges = ", ".join(map(_text, gaps[:_RANGES_NAMED]))
        if len(gaps) > _RANGES_NAMED:
            ranges += f" and {len(gaps) - _RANGES_NAMED} more ranges"
        message = f"no turn of the sample has {series} at {'all of ' if in_one_turn else ''}positions {ranges}"
        if in_one_turn:
            message += ", and attention must come from one turn"
        if self._unrecorded:
            message += f"; the record of turn {self._unrecorded[0]} was deleted, or has not arrived yet (set wait)"
        elif not self._sample.captured_request_ids:
            message += "; none of its turns was captured"
        return error("MISSING_ROWS", message, start=gaps[0].start, end=gaps[0].stop)


def _text(positions: range) -> str:
    return f"[{positions.start}, {positions.stop})"
