"""Chooses the rows that a pass edits, captures and probes, and gathers what came of it."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from torch import Tensor

from rolltap._wire.hooks import Site
from rolltap.tap._device_arrays import DeviceArrays
from rolltap.tap._host_copy import to_numpy
from rolltap.tap._probes import RowProbe, probe_values
from rolltap.worker.backends.engine.inside.draws import RunProbes, Seat
from rolltap.worker.backends.engine.inside.edits import EditedSpan, RunEdits
from rolltap.worker.backends.engine.inside.outbox import HostCopies
from rolltap.worker.backends.engine.inside.rows import RowTap
from rolltap.worker.backends.engine.messages import Captured, Probed, RowResults, Span

_T = TypeVar("_T")


class _Shared(Generic[_T]):
    """Gives runs with equal pickles one object. It keeps the latest, so that the next run finds its arrays loaded."""

    def __init__(self, make: Callable[..., _T]) -> None:
        self._make = make
        self._made: WeakValueDictionary[bytes, _T] = WeakValueDictionary()

    def get(self, pickled: bytes) -> _T | None:
        if not pickled:
            return None
        self._latest = self._made[pickled] = self._made.get(pickled) or self._make(pickle.loads(pickled))
        return self._latest


@dataclass(slots=True)
class _Group:
    """The rows that are copied at the same sites."""

    rows: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)

    def add(self, seat: Seat, start: int, end: int) -> None:
        shift = seat.row - seat.span.start
        self.rows += range(start + shift, end + shift)
        self.spans.append(Span(seat.span.run_id, start, end))


class PassRows:
    """Every rank edits and copies the same rows. Only the rank that `reports` computes the probes."""

    def __init__(self, tap: RowTap, *, reports: bool) -> None:
        self.edits = _Shared(lambda edits: RunEdits(edits, tap.index))
        self.probes = _Shared(RunProbes)
        self._tap, self._reports = tap, reports
        self._arrays = DeviceArrays()
        self._edited: list[EditedSpan] = []
        self._captured: dict[tuple[Site, ...], _Group] = {}
        self._probed: dict[RunProbes, _Group] = {}
        self._places: list[Tensor] = []  # in the buffer: of each captured group, and then of each probed one

    def before(self, seats: Sequence[Seat]) -> None:
        self._edited, self._captured, self._probed = [], defaultdict(_Group), defaultdict(_Group)
        for seat in seats:
            _, row, span, state = seat
            if (start := state.next_captured) < (end := min(span.end, state.plan.captured.stop)):
                self._captured[state.plan.sites].add(seat, start, end)
                state.next_captured = end
            # A token's probes read the position before it.
            if state.probes and (start := state.next_draw) < (end := min(span.end + 1, state.plan.draws.stop)):
                self._probed[state.probes].add(seat, start - 1, end - 1)
            if state.edits and (sites := state.edits.sites_in(span)):
                self._edited.append(EditedSpan(state.edits, row, span, sites))
        groups = [(sites, group.rows) for sites, group in self._captured.items()]
        groups += [(probes.sites, group.rows) for probes, group in self._probed.items()]
        self._places = self._tap.want(groups) if groups else []
        if self._edited:
            self._tap.edits.want(self._edited)

    def after(self, tokens: int, copies: HostCopies) -> Callable[[], RowResults | None]:
        """Returns the function that gives the results, once the copies have arrived."""
        if not (self._places or self._edited):
            return lambda: None
        tap, edited, marks = self._tap, self._edited, self._tap.finish()
        if not self._reports:
            return lambda: None
        marks, values = copies.add(marks), (tap.buffer[places] for places in self._places)
        captured = [(sites, group.spans, copies.add(next(values))) for sites, group in self._captured.items()]
        probed = [
            (probes.sites, group.spans, {each.name: copies.add(self._probe(each, probes, rows)) for each in probes.all})
            for (probes, group), rows in zip(self._probed.items(), values, strict=True)
        ]

        def land() -> RowResults:
            is_copied, is_edited = ((marks[:, 0::2] == 1) & (marks[:, 1::2] >= tokens)).T.tolist()

            def lacking(sites: Sequence[Site]) -> list[Site]:
                return [site for site in sites if not is_copied[tap.index(*site)]]

            return RowResults(
                [Captured(sites, spans, to_numpy(rows), lacking(sites)) for sites, spans, rows in captured],
                [
                    Probed(spans, {name: each.numpy() for name, each in outputs.items()}, lacking(sites))
                    for sites, spans, outputs in probed
                ],
                [(each.span.run_id, site) for each in edited for at, site in each.sites.items() if not is_edited[at]],
            )

        return land

    def _probe(self, probe: RowProbe, probes: RunProbes, rows: Tensor) -> Tensor:
        return probe_values(rows[probes.sites.index(probe.site)], probe, self._arrays)
