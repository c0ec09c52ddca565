"""Reads a series: first a plan that proves it whole, then its payloads a page at a time."""

import asyncio
import zlib
from bisect import bisect_left
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import groupby

import numpy as np

from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap._wire.tensors import DATA_TYPES, Array
from rolltap.telemetry import records
from rolltap.telemetry.arrivals import Arrivals, NotCapturedError
from rolltap.telemetry.plan import DTYPES_BY_NAME, Piece, Plan, Row, SeriesKey, corrupt, missing
from rolltap.telemetry.schema import NO_LAYER
from rolltap.telemetry.store import Store
from rolltap.v1.telemetry_pb2 import PositionRange, ReadRequest, ReadResponse, RequestRecord, Series

# A query holds the GIL while it returns, and its keys must fit in an HTTP parameter.
PAGE_BYTES = 4 * MIB
PAGE_ROWS = 1000
# Stored rows in one plan.
MAX_ROWS_PER_READ = 250_000
# A range takes at most 22 bytes of the first reply.
MAX_RECOMPUTED_RANGES = 100_000


class SeriesRead:
    """One call of Read."""

    def __init__(self, store: Store, request: ReadRequest) -> None:
        self._store = store
        self._key = SeriesKey(
            request.request_id, request.hook, request.layer if request.HasField("layer") else NO_LAYER
        )
        self._start = request.start if request.HasField("start") else None
        self._end = request.end if request.HasField("end") else None
        self._wait_seconds = request.wait_seconds
        self._request_ids = {request.request_id}  # those whose rows it needs

    async def replies(self, arrivals: Arrivals) -> AsyncIterator[ReadResponse]:
        start, end, plan = await arrivals.wait_for(self._plan, self._request_ids, self._wait_seconds)
        layout = plan.layout()
        async for piece, copies in self._load(plan.overlaps):
            if len({(copy.dtype, copy.shape, copy.tobytes()) for copy in copies}) > 1:
                raise corrupt(piece.series, piece.start, piece.end, "were written twice, with different values")

        dtype = DATA_TYPES[DTYPES_BY_NAME[layout.dtype]]
        ranges = plan.recomputed(MAX_RECOMPUTED_RANGES) if start < end else []
        recomputed = [PositionRange(start=low, end=high) for low, high in ranges]
        yield ReadResponse(dtype=dtype, shape=[end - start, *layout.shape], start=start, recomputed=recomputed)
        ready = bytearray()
        async for piece, shards in self._load(plan.pieces if start < end else []):
            ready += (np.concatenate(shards, piece.rows[0].shard_axis) if len(shards) > 1 else shards[0]).tobytes()
            while len(ready) >= MAX_REPLY_BYTES:
                yield ReadResponse(data=bytes(memoryview(ready)[:MAX_REPLY_BYTES]))
                del ready[:MAX_REPLY_BYTES]
        if ready:
            yield ReadResponse(data=bytes(ready))

    async def _plan(self) -> tuple[int, int, Plan]:
        record = await self._store.header(self._key.request_id)
        if record is not None:
            series = _find_series(record, self._key)
        elif self._start is not None and self._end is not None:
            series = Series(start=self._start, end=self._end)
        else:
            raise no_record(self._key.request_id)
        start, end = self._window(series)

        low, high = start, end
        if start == end:  # an empty window takes its dtype and shape from a position next to it
            low = max(series.start, start - 1) if record is not None else max(0, start - 1)
            high = low + 1
            if record is not None and high > series.end:
                raise NotCapturedError(error("NOT_FOUND", f"{self._key} has no positions, and so no dtype or shape"))

        sources = list(_sources(self._key, series, low, high))
        self._request_ids.update(key.request_id for key, _, _ in sources)
        plan, room = Plan(), MAX_ROWS_PER_READ
        attempt_ends = {self._key: _attempt_ends(record)}
        for key, low, high in sources:
            rows = await self._store.rows(key, low, high, room + 1)
            if (room := room - len(rows)) < 0:
                raise invalid("end", f"the window spans over {MAX_ROWS_PER_READ} stored rows; read a smaller one")
            if record is not None and key == self._key:
                _check_times(record, key, rows)
            if key not in attempt_ends:
                attempt_ends[key] = _attempt_ends(await self._store.header(key.request_id))
            await asyncio.to_thread(plan.add, key, low, high, rows, attempt_ends[key])
        return start, end, plan

    def _window(self, series: Series) -> tuple[int, int]:
        start = series.start if self._start is None else self._start
        end = series.end if self._end is None else self._end
        bounds = f"the series covers [{series.start}, {series.end})"
        if (low := min(start, end)) < series.start:
            raise NotCapturedError(missing(self._key, low, end if low < end < series.start else series.start, bounds))
        if (high := max(start, end)) > series.end:
            raise NotCapturedError(missing(self._key, start if series.end < start < high else series.end, high, bounds))
        return start, end

    async def _load(self, pieces: Sequence[Piece]) -> AsyncIterator[tuple[Piece, list[Array]]]:
        """Yields each piece with its positions from each of its rows."""
        for page in _pages(pieces):
            keys = sorted({row.key for piece in page for row in piece.rows})
            payloads = await self._store.payloads(page[0].series, keys)
            for piece in page:
                yield piece, [_values(piece, row, payloads.get(row.key)) for row in piece.rows]


def no_record(request_id: str) -> RolltapError:
    return error(
        "NOT_FOUND",
        f"there is no record of request {request_id!r}: it is unknown, was not captured, or has not arrived yet",
    )


def _attempt_ends(record: RequestRecord | None) -> list[int]:
    return [] if record is None else list(record.attempt_ends)


def _find_series(record: RequestRecord, key: SeriesKey) -> Series:
    for series in record.series:
        if series.hook == key.hook and key.layer in records.layers(series):
            return series
    # The hook that was asked for goes first, as a long message is clipped.
    captured = "; ".join(
        f"{series.hook!r} " + (f"on layers {list(series.layers)}" if series.layers else "without a layer")
        for series in sorted(record.series, key=lambda series: series.hook != key.hook)
    )
    raise NotCapturedError(error("NOT_FOUND", f"{key} was not captured; the request has {captured or 'no series'}"))


def _sources(key: SeriesKey, series: Series, start: int, end: int) -> Iterator[tuple[SeriesKey, int, int]]:
    """Cuts [start, end) by the request that its rows are stored under. Where shared ranges overlap, the first wins."""
    inner = {edge for rows in series.shared for edge in (rows.start, rows.end) if start < edge < end}
    edges = [start, *sorted(inner), end]
    owners = [key.request_id] * (len(edges) - 1)  # of each stretch between two edges
    for rows in reversed(series.shared):
        low, high = (bisect_left(edges, edge, hi=len(owners)) for edge in (rows.start, rows.end))
        owners[low:high] = [rows.request_id] * (high - low)
    low = 0
    for request_id, run in groupby(owners):
        high = low + len(list(run))
        yield key._replace(request_id=request_id), edges[low], edges[high]
        low = high


def _check_times(record: RequestRecord, key: SeriesKey, rows: Sequence[Row]) -> None:
    time = record.request_time.ToNanoseconds()
    for row in rows:
        if row.request_time != time:
            problem = "have another request time than the record; was the id used twice?"
            raise corrupt(key, row.key.start, row.key.end, problem)


def _pages(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    page: list[Piece] = []
    size = rows = 0
    for piece in pieces:
        if page and (size >= PAGE_BYTES or rows >= PAGE_ROWS or piece.series != page[0].series):
            yield page
            page, size, rows = [], 0, 0
        page.append(piece)
        size += sum(row.nbytes for row in piece.rows)
        rows += len(piece.rows)
    if page:
        yield page


def _values(piece: Piece, row: Row, payload: bytes | None) -> Array:
    if payload is None or len(payload) != row.nbytes or zlib.crc32(payload) != row.checksum:
        raise corrupt(piece.series, row.key.start, row.key.end, "do not match their checksum")
    values = np.frombuffer(payload, DTYPES_BY_NAME[row.dtype]).reshape(row.shape)
    return values[piece.start - row.key.start : piece.end - row.key.start]
