"""Reads a record's series for the page: whatever is there, and the ranges that are not."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from rolltap._wire.errors import RolltapError
from rolltap._wire.stamps import WeightSpan
from rolltap._wire.tensors import Array
from rolltap.client import RequestRecord, TelemetryClient
from rolltap.client._ranges import overlap

# Each gap costs another read. After this many gaps, the rest of a series is left unread.
MAX_GAPS = 64
# Wide rows are reduced piece by piece, so that a series is never in memory whole.
_PIECE = 1024
WINDOW_FLAGS = "--start and --end"


@dataclass
class Rows:
    pieces: list[tuple[range, Array]] = field(default_factory=list)
    marks: list[tuple[int, int, str]] = field(default_factory=list)
    """Start, end, and "missing", "dropped" or "recomputed". Where two overlap, the later holds."""


class Source:
    def __init__(
        self, store: TelemetryClient, window: range, deadline: float, window_options: str = WINDOW_FLAGS
    ) -> None:
        """Rows that have not arrived are waited for until `deadline`, on the monotonic clock.

        `window_options` names what chooses the window, for the notes.
        """
        self.window_options = window_options
        self.store = store
        self.window = window
        self.notes: list[str] = []
        # For each hook read so far, the versions of the weights that made its rows, by position.
        self.row_versions: defaultdict[str, set[WeightSpan]] = defaultdict(set)
        self._deadline = deadline

    def note(self, text: str) -> None:
        """Tells the reader about something that the page leaves out."""
        if text not in self.notes:
            self.notes.append(text)

    def rows(
        self,
        record: RequestRecord,
        hook: str,
        layer: int | None = None,
        reduce: Callable[[Array], Array] = lambda array: array,
        window: range | None = None,
    ) -> Rows:
        rows, gaps = Rows(), 0
        wanted = overlap(record.series[hook, layer], self.window if window is None else window)
        unread = [wanted[offset : offset + _PIECE] for offset in reversed(range(0, len(wanted), _PIECE))]
        while unread:
            part = unread.pop()
            if gaps == MAX_GAPS:
                self.note(f"{hook} has {MAX_GAPS} gaps or more. Its rows after those were not read, and look missing.")
                rows.marks.append((part.start, part.stop, "missing"))
                continue
            site, start, end = (record.request_id, hook, layer), part.start, part.stop
            try:
                wait = max(0, self._deadline - time.monotonic())
                array, versions = self.store.read_with_versions(*site, start=start, end=end, wait=wait)
                recomputed = self.store.recomputed(*site, start=start, end=end)
            except RolltapError as failure:
                if failure.reason not in ("MISSING_ROWS", "CORRUPT_ROWS"):
                    raise
                gap, gaps = _gap(failure, part), gaps + 1
                self._mark_gap(rows, gap, record, hook, failure)
                unread += filter(None, [range(gap.stop, end), range(start, gap.start)])
            else:
                rows.pieces.append((part, reduce(array)))
                self.row_versions[hook].update(versions)
                rows.marks += [(each.start, each.stop, "recomputed") for each in recomputed]
                if recomputed:
                    self.note("Some rows were recomputed, after the pass that sampled, and can differ by rounding.")
        return rows

    def _mark_gap(self, rows: Rows, gap: range, record: RequestRecord, hook: str, failure: RolltapError) -> None:
        dropped = [both for each in record.dropped if (both := overlap(each, gap))]
        rows.marks.append((gap.start, gap.stop, "missing"))
        rows.marks += [(each.start, each.stop, "dropped") for each in dropped]
        if dropped:
            self.note("The producer dropped some rows, because its queue was full.")
        if failure.reason == "CORRUPT_ROWS":
            self.note(f"Rows of {hook} are corrupt, and are shown as missing: {failure}")
        elif sum(map(len, dropped)) < len(gap):
            self.note(f"Some rows of {hook} are missing from the store.")


def _gap(failure: RolltapError, part: range) -> range:
    named = range(int(failure.metadata.get("start", part.start)), int(failure.metadata.get("end", part.stop)))
    return overlap(named, part) or part
