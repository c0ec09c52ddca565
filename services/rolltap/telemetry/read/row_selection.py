"""Decides, from rows' metadata alone, which stored rows make up a range of a series."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

from rolltap._wire.errors import RolltapError, error
from rolltap.telemetry.tables.stored_rows import PositionLayout, Row, SeriesKey

_NO_ROWS = "a gap"


class Gap(NamedTuple):
    """Positions [start, end), for which no attempt has stored every shard."""

    series: SeriesKey
    start: int
    end: int
    why: str


@dataclass(slots=True)
class Piece:
    """Positions [start, end), all of which come from the same rows."""

    series: SeriesKey
    start: int
    end: int
    rows: list[Row]  # one for each shard, by rank

    def layout(self) -> PositionLayout:
        first = self.rows[0]
        layout = first.layout
        if len(self.rows) > 1:
            if any(_across_shards(row) != _across_shards(first) for row in self.rows):
                shards = ", ".join(f"{row.layout} on axis {row.shard_axis}" for row in self.rows)
                raise corrupt(self.series, self.start, self.end, f"have shards that do not fit together: {shards}")
            layout.shape[first.shard_axis - 1] = sum(row.shape[first.shard_axis] for row in self.rows)
        return layout


@dataclass(slots=True)
class Plan:
    """The stored rows that make up the window [start, end). The window can be read if the plan has no gaps."""

    start: int
    end: int
    gaps: list[Gap] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    # In these pieces, `rows` are copies that one attempt wrote for the same shard. They must hold the same values.
    overlaps: list[Piece] = field(default_factory=list)

    def add(self, series: SeriesKey, start: int, end: int, rows: Sequence[Row], attempt_ends: Sequence[int]) -> None:
        """Covers [start, end) with `rows`, and records the gaps. A row counts only up to the end of its attempt."""
        if len({row.request_time for row in rows}) > 1:
            raise corrupt(series, start, end, "have rows with different request times; was the id used twice?")
        for low, high, covering in _stretches(start, end, rows, attempt_ends):
            # Attention needs every key of the window.
            usable = [row for row in covering if row.key_start <= self.start]
            shards = _earliest_complete(series, low, high, usable)
            if shards is None:
                self._add_gap(series, low, high, covering)
                continue
            self.overlaps += [Piece(series, low, high, copies) for copies in shards if len(copies) > 1]
            chosen = [copies[0] for copies in shards]
            if low > start and self.pieces and self.pieces[-1].rows == chosen:
                self.pieces[-1].end = high
            else:
                self.pieces.append(Piece(series, low, high, chosen))

    def layout(self) -> PositionLayout:
        first = self.pieces[0].layout()
        for piece in self.pieces:
            if (layout := piece.layout()) != first:
                raise corrupt(piece.series, piece.start, piece.end, f"are {layout}, but earlier ones are {first}")
        return first

    def recomputed(self, most: int) -> list[tuple[int, int]]:
        """The ranges in which any shard was recomputed. If there are over `most`, the last one spans the rest."""
        pieces = (piece for piece in self.pieces if any(row.recomputed for row in piece.rows))
        return merged(((piece.start, piece.end) for piece in pieces), most)

    def _add_gap(self, series: SeriesKey, start: int, end: int, covering: Sequence[Row]) -> None:
        if self.gaps and (self.gaps[-1].series, self.gaps[-1].end) == (series, start):
            _, start, _, why = self.gaps.pop()
        elif not covering:
            why = _NO_ROWS
        elif (key_start := max(row.key_start for row in covering)) > self.start:
            why = f"their keys begin at {key_start}, and the window at {self.start}"
        else:
            why = _absent_shards(covering)
        self.gaps.append(Gap(series, start, end, "the tail" if why == _NO_ROWS and end >= self.end else why))


def merged(ranges: Iterable[tuple[int, int]], most: int | None = None) -> list[tuple[int, int]]:
    """Sorts and merges ranges. If over `most` would remain, the last one is widened to span the rest."""
    result: list[tuple[int, int]] = []
    for start, end in sorted((start, end) for start, end in ranges if start < end):
        if result and (start <= result[-1][1] or len(result) == most):
            result[-1] = result[-1][0], max(result[-1][1], end)
        else:
            result.append((start, end))
    return result


def reach(end: int, attempt: int, attempt_ends: Sequence[int]) -> int:
    """Cuts a range's `end` back to the end of its attempt. Later positions are not part of the request."""
    return min(end, attempt_ends[attempt]) if attempt < len(attempt_ends) else end


def missing(series: SeriesKey, start: int, end: int, why: str) -> RolltapError:
    return error("MISSING_ROWS", f"positions [{start}, {end}) are missing ({why}) from {series}", start=start, end=end)


def corrupt(series: SeriesKey, start: int, end: int, problem: str) -> RolltapError:
    return error("CORRUPT_ROWS", f"positions [{start}, {end}) {problem}, in {series}", start=start, end=end)


def _stretches(
    start: int, end: int, rows: Sequence[Row], attempt_ends: Sequence[int]
) -> Iterator[tuple[int, int, list[Row]]]:
    """Cuts [start, end) wherever a row begins or ends. Yields each stretch with the rows that cover it."""

    def stop(row: Row) -> int:
        return reach(row.key.end, row.key.attempt, attempt_ends)

    ahead = sorted(rows, reverse=True)
    edges = {start, end} | {edge for row in rows for edge in (row.key.start, stop(row)) if start < edge < end}
    covering: list[Row] = []
    for low, high in pairwise(sorted(edges)):
        while ahead and ahead[-1].key.start <= low:
            covering.append(ahead.pop())
        covering = [row for row in covering if stop(row) > low]
        yield low, high, covering.copy()


def _earliest_complete(series: SeriesKey, start: int, end: int, rows: Sequence[Row]) -> list[list[Row]] | None:
    """The rows of each rank, from the earliest attempt that has every shard."""
    for attempt in sorted({row.key.attempt for row in rows}):
        own = [row for row in rows if row.key.attempt == attempt]
        counts = {row.shard_count for row in own}
        if len(counts) > 1:
            raise corrupt(series, start, end, f"have rows with different shard counts, {sorted(counts)}")
        by_rank = defaultdict(list)
        for row in own:
            by_rank[row.key.shard_rank].append(row)
        if len(by_rank) == own[0].shard_count:
            return [by_rank[rank] for rank in sorted(by_rank)]
    return None


def _absent_shards(rows: Sequence[Row]) -> str:
    first = min(rows, key=lambda row: row.key.attempt)
    present = {row.key.shard_rank for row in rows if row.key.attempt == first.key.attempt}
    absent = (str(rank) for rank in range(first.shard_count) if rank not in present)
    return f"no shard {', '.join(islice(absent, 16))} of {first.shard_count}"


def _across_shards(row: Row) -> tuple[object, ...]:
    """What the shards of a position must agree on."""
    other_axes = [size for axis, size in enumerate(row.layout.shape, 1) if axis != row.shard_axis]
    return row.dtype, row.attention, row.shard_axis, other_axes
