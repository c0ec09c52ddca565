"""Decides, from rows' metadata alone, which stored rows make up a range of a series."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

from rolltap._wire.errors import RolltapError, error
from rolltap._wire.tensors import DATA_TYPES
from rolltap.telemetry.schema import NO_LAYER

DTYPES_BY_NAME = {dtype.name: dtype for dtype in DATA_TYPES}


class SeriesKey(NamedTuple):
    request_id: str
    hook: str
    layer: int

    def __str__(self) -> str:
        layer = "" if self.layer == NO_LAYER else f" layer {self.layer}"
        return f"{self.hook!r}{layer} of request {self.request_id!r}"


class RowKey(NamedTuple):
    """Names a row within its series."""

    start: int
    end: int
    attempt: int
    shard_rank: int


class Row(NamedTuple):
    key: RowKey
    shard_count: int
    shard_axis: int
    request_time: int  # nanoseconds
    dtype: str
    shape: Sequence[int]
    checksum: int
    recomputed: bool
    attention: int  # if set, the last axis is the keys [key_start, key.end)
    key_start: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES_BY_NAME[self.dtype].itemsize


class Layout(NamedTuple):
    """The dtype and shape of one position."""

    dtype: str
    shape: list[int]

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


@dataclass(slots=True)
class Piece:
    """Positions [start, end), all of which come from the same rows."""

    series: SeriesKey
    start: int
    end: int
    rows: list[Row]  # one for each shard, by rank

    def layout(self) -> Layout:
        first = self.rows[0]
        shape = list(first.shape)
        if len(self.rows) > 1:
            if any(_across_shards(row) != _across_shards(first) for row in self.rows):
                shards = ", ".join(f"{row.dtype} {row.shape[1:]} on axis {row.shard_axis}" for row in self.rows)
                raise corrupt(self.series, self.start, self.end, f"have shards that do not fit together: {shards}")
            shape[first.shard_axis] = sum(row.shape[first.shard_axis] for row in self.rows)
        return Layout(first.dtype, shape[1:])


@dataclass(slots=True)
class Plan:
    pieces: list[Piece] = field(default_factory=list)
    # Here `rows` are two or more that one attempt wrote for the same shard. They must hold the same values.
    overlaps: list[Piece] = field(default_factory=list)

    def add(self, series: SeriesKey, start: int, end: int, rows: Sequence[Row], attempt_ends: Sequence[int]) -> None:
        """Covers [start, end) with `rows`, each up to its attempt's end, or raises for the first range they lack."""
        if len({row.request_time for row in rows}) > 1:
            raise corrupt(series, start, end, "have rows with different request times; was the id used twice?")
        stretches = _stretches(start, end, rows, attempt_ends)
        for low, high, covering in stretches:
            shards = _earliest_complete(series, low, high, covering)
            if shards is None:
                for _, further, others in stretches:
                    if _earliest_complete(series, high, further, others):
                        break
                    high = further
                raise missing(series, low, high, _absent_shards(covering) if covering else _gap_or_tail(high, end))
            self.overlaps += [Piece(series, low, high, copies) for copies in shards if len(copies) > 1]
            chosen = [copies[0] for copies in shards]
            if low > start and self.pieces[-1].rows == chosen:
                self.pieces[-1].end = high
            else:
                self.pieces.append(Piece(series, low, high, chosen))

    def layout(self) -> Layout:
        first = self.pieces[0].layout()
        for piece in self.pieces:
            if (layout := piece.layout()) != first:
                raise corrupt(piece.series, piece.start, piece.end, f"are {layout}, but earlier ones are {first}")
        return first

    def recomputed(self, most: int) -> list[tuple[int, int]]:
        """The ranges in which any shard was recomputed. Of more than `most`, the last given spans all the rest."""
        ranges: list[tuple[int, int]] = []
        for piece in self.pieces:
            if any(row.recomputed for row in piece.rows):
                joins = ranges and (ranges[-1][1] == piece.start or len(ranges) == most)
                ranges.append((ranges.pop()[0] if joins else piece.start, piece.end))
        return ranges


def missing(series: SeriesKey, start: int, end: int, why: str) -> RolltapError:
    return error("MISSING_ROWS", f"positions [{start}, {end}) are missing ({why}) from {series}", start=start, end=end)


def corrupt(series: SeriesKey, start: int, end: int, problem: str) -> RolltapError:
    return error("CORRUPT_ROWS", f"positions [{start}, {end}) {problem}, in {series}", start=start, end=end)


def _stretches(
    start: int, end: int, rows: Sequence[Row], attempt_ends: Sequence[int]
) -> Iterator[tuple[int, int, list[Row]]]:
    """Cuts [start, end) wherever a row begins or ends. Yields each stretch with the rows that cover it."""

    def reach(row: Row) -> int:
        return min(row.key.end, attempt_ends[row.key.attempt]) if row.key.attempt < len(attempt_ends) else row.key.end

    ahead = sorted(rows, reverse=True)
    edges = {start, end} | {edge for row in rows for edge in (row.key.start, reach(row)) if start < edge < end}
    covering: list[Row] = []
    for low, high in pairwise(sorted(edges)):
        while ahead and ahead[-1].key.start <= low:
            covering.append(ahead.pop())
        covering = [row for row in covering if reach(row) > low]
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


def _gap_or_tail(missing_end: int, end: int) -> str:
    return "a gap" if missing_end < end else "the tail"


def _across_shards(row: Row) -> tuple[object, ...]:
    """What the shards of a position must agree on."""
    other_axes = [size for axis, size in enumerate(row.shape) if axis not in (0, row.shard_axis)]
    return row.dtype, row.shard_axis, other_axes
