"""Reads a series. A plan first proves that no position is missing, and the payloads then follow a page at a time."""

import asyncio
from collections.abc import AsyncIterator, Sequence

import numpy as np

from rolltap._wire import hooks
from rolltap._wire.channels import MIB
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap._wire.tensors import DATA_TYPES
from rolltap.serving.process.memory_budget import Account
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.read import dropped_ranges, payloads, versions
from rolltap.telemetry.read.row_selection import Plan, corrupt, missing
from rolltap.telemetry.tables import requests
from rolltap.telemetry.tables.schema import NO_LAYER
from rolltap.telemetry.tables.stored_rows import DTYPES_BY_NAME, Row, SeriesKey
from rolltap.telemetry.tracking import sharing
from rolltap.telemetry.tracking.arrivals import Arrivals, NotCapturedError
from rolltap.v1.telemetry_pb2 import PositionRange, ReadRequest, ReadResponse, RequestRecord, Series

# The most stored rows in one plan.
MAX_ROWS_PER_READ = 250_000
# A range takes at most 22 bytes of the first reply.
MAX_RECOMPUTED_RANGES = 100_000
# The bytes of values in one reply. gRPC holds two copies of a reply until its caller reads it or leaves.
REPLY_BYTES = MIB // 2
# The memory that a stored row takes in a plan, and the most rows that are planned before any memory is reserved.
_ROW_BYTES, _UNRESERVED_ROWS = 800, 1000
# What a large read is expected to need for its values, before its plan is known.
_USUAL_WORKING_BYTES = 4 * payloads.PAGE_BYTES


class _TooManyRowsError(Exception):
    """A plan would have more stored rows than it was given room for."""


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
        self._request_ids = {request.request_id}  # the requests whose rows this read needs
        self._record: RequestRecord | None = None

    async def replies(self, arrivals: Arrivals, account: Account) -> AsyncIterator[bytes]:
        plan = await arrivals.wait_for(lambda: self._reserved_plan(account), self._request_ids, self._wait_seconds)
        layout, length = plan.layout(), plan.end - plan.start
        await payloads.check_overlaps(self._store, plan)

        ranges = plan.recomputed(MAX_RECOMPUTED_RANGES) if length else []
        yield ReadResponse(
            dtype=DATA_TYPES[DTYPES_BY_NAME[layout.dtype]],
            shape=[length, *layout.shape, length] if layout.attention else [length, *layout.shape],
            start=plan.start,
            recomputed=[PositionRange(start=low, end=high) for low, high in ranges],
            attention=layout.attention,
            weight_versions=await versions.spans(self._store, plan, self._record) if length else [],
        ).SerializeToString()
        ready = bytearray()
        async for block in payloads.blocks(self._store, plan):
            data = np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
            while data:
                room = REPLY_BYTES - len(ready)
                ready += data[:room]
                data = data[room:]
                if len(ready) == REPLY_BYTES:
                    yield _take_reply(ready)
        if ready:
            yield _take_reply(ready)

    async def _reserved_plan(self, account: Account) -> Plan:
        """Makes the plan, and reserves all the memory of the read in one step.

        Reads that each held a part of their memory while they waited for the rest could fill the budget and never end.
        """
        try:
            plan = await self._plan(min(_UNRESERVED_ROWS, MAX_ROWS_PER_READ))
        except _TooManyRowsError:
            pass
        else:
            await account.reserve(_needed_bytes(plan))
            return plan
        reserved = await account.reserve(MAX_ROWS_PER_READ * _ROW_BYTES + _USUAL_WORKING_BYTES)
        needed = 0
        try:
            plan = await self._plan(MAX_ROWS_PER_READ)
            needed = await asyncio.to_thread(_needed_bytes, plan)
        except _TooManyRowsError:
            raise invalid("end", f"the window spans over {MAX_ROWS_PER_READ} stored rows; read a smaller one") from None
        finally:
            account.release(max(0, reserved - needed))
        return plan

    async def _plan(self, room: int) -> Plan:
        record = self._record = await self._store.header(self._key.request_id)
        if record is not None:
            self._key = _as_stored(record, self._key)
            series = _find_series(record, self._key)
        elif await self._store.deleted(self._key.request_id) is not None:
            raise NotCapturedError(error("NOT_FOUND", f"request {self._key.request_id!r} was deleted"))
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

        links = await sharing.links_of(self._store, record)
        sources = list(sharing.sources(self._key.request_id, series, low, high, links))
        self._request_ids.update(owner for owner, _, _ in sources)
        plan = Plan(start, end)
        attempt_ends = {self._key: requests.attempt_ends(record)}
        for owner, low, high in sources:
            key = self._key._replace(request_id=owner)
            rows = await self._store.rows(key, low, high, room + 1)
            if (room := room - len(rows)) < 0:
                raise _TooManyRowsError
            if record is not None and key == self._key:
                _check_times(record, key, rows)
            if key not in attempt_ends:
                attempt_ends[key] = await self._store.attempt_ends(owner)
            await asyncio.to_thread(plan.add, key, low, high, rows, attempt_ends[key])
        if plan.gaps:
            dropped = await dropped_ranges.first_in(self._store, plan.gaps)
            if dropped and (lost := await dropped_ranges.first_in(self._store, plan.gaps, for_good=True)):
                raise NotCapturedError(missing(*lost))
            raise missing(*(dropped or plan.gaps[0]))
        return plan

    def _window(self, series: Series) -> tuple[int, int]:
        start = series.start if self._start is None else self._start
        end = series.end if self._end is None else self._end
        bounds = f"the series covers [{series.start}, {series.end})"
        if (low := min(start, end)) < series.start:
            raise NotCapturedError(missing(self._key, low, end if low < end < series.start else series.start, bounds))
        if (high := max(start, end)) > series.end:
            raise NotCapturedError(missing(self._key, start if series.end < start < high else series.end, high, bounds))
        return start, end


def _needed_bytes(plan: Plan) -> int:
    rows = sum(len(piece.rows) for piece in (*plan.pieces, *plan.overlaps))
    values = payloads.working_bytes(plan)
    return rows * _ROW_BYTES + values + 2 * min(values, REPLY_BYTES)


def _take_reply(ready: bytearray) -> bytes:
    reply = ReadResponse(data=bytes(ready)).SerializeToString()
    ready.clear()
    return reply


def no_record(request_id: str) -> RolltapError:
    return error(
        "NOT_FOUND",
        f"there is no record of request {request_id!r}: it is unknown, was not captured, or has not arrived yet",
    )


def _as_stored(record: RequestRecord, key: SeriesKey) -> SeriesKey:
    """Translates the hook's spelling in `key`, such as a TransformerLens name, to the name in the record."""
    site = hooks.resolve(key.hook, {series.hook for series in record.series})
    if site is None:
        return key
    if site.layer is not None and key.layer not in (NO_LAYER, site.layer):
        raise invalid("layer", f"is {key.layer}, but {key.hook!r} names layer {site.layer}")
    return key._replace(hook=site.hook, layer=key.layer if site.layer is None else site.layer)


def _find_series(record: RequestRecord, key: SeriesKey) -> Series:
    if (found := requests.series_of(record, key.hook, key.layer)) is not None:
        return found
    # The hook that was asked for goes first, as a long message is clipped.
    captured = "; ".join(
        f"{series.hook!r} " + (f"on layers {list(series.layers)}" if series.layers else "without a layer")
        for series in sorted(record.series, key=lambda series: series.hook != key.hook)
    )
    raise NotCapturedError(error("NOT_FOUND", f"{key} was not captured; the request has {captured or 'no series'}"))


def _check_times(record: RequestRecord, key: SeriesKey, rows: Sequence[Row]) -> None:
    time = record.request_time.ToNanoseconds()
    for row in rows:
        if row.request_time != time:
            problem = "have another request time than the record; was the id used twice?"
            raise corrupt(key, row.key.start, row.key.end, problem)
