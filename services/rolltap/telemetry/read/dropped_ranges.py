"""Finds the positions that producers dropped, to list them in a record or to explain a gap in a read."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.read.row_selection import Gap, merged, reach
from rolltap.telemetry.tracking import sharing
from rolltap.v1.telemetry_pb2 import RequestRecord

# The most stored ranges that one call reads.
MAX_ROWS = 250_000
# A range takes at most 23 bytes of the first reply.
MAX_RANGES_PER_RECORD = 10_000
# The ids of one query must fit in an HTTP parameter.
_IDS_PER_QUERY = 100

Ranges = list[tuple[int, int]]


async def of_record(store: Store, record: RequestRecord) -> Ranges:
    """The dropped ranges among the request's own rows, and among the rows that it shares with other requests."""
    links = await sharing.links_of(store, record)
    shared = {
        source
        for series in record.series
        for source in sharing.sources(record.request_id, series, series.start, series.end, links)
        if source[0] != record.request_id
    }
    dropped = await _load(store, {record.request_id, *(owner for owner, _, _ in shared)})
    inherited = [found for owner, start, end in shared for found in _within(dropped.get(owner, []), start, end)]
    return merged([*dropped.get(record.request_id, []), *inherited], MAX_RANGES_PER_RECORD)


async def first_in(store: Store, gaps: Sequence[Gap], *, for_good: bool = False) -> Gap | None:
    """The first part of `gaps` that was dropped.

    With `for_good`, only drops by the request's last attempt count, since no later attempt will fill those.
    """
    dropped = await _load(store, {gap.series.request_id for gap in gaps}, for_good)
    for gap in gaps:
        for start, end in _within(dropped.get(gap.series.request_id, []), gap.start, gap.end):
            return Gap(gap.series, start, end, "the producer dropped them because its queue was full")
    return None


async def _load(store: Store, request_ids: Set[str], for_good: bool = False) -> Mapping[str, Ranges]:
    """Each request's merged ranges, each cut back to the end of its attempt as rows are."""
    stored, ids, room = defaultdict(list), sorted(request_ids), MAX_ROWS
    for at in range(0, len(ids), _IDS_PER_QUERY):
        for request_id, start, end, attempt in await store.drops(ids[at : at + _IDS_PER_QUERY], room):
            stored[request_id].append((start, end, attempt))
            room -= 1
    return {owner: _up_to(await store.attempt_ends(owner), rows, for_good) for owner, rows in stored.items()}


def _up_to(attempt_ends: Sequence[int], rows: Iterable[tuple[int, int, int]], for_good: bool) -> Ranges:
    first = len(attempt_ends) if for_good else 0
    return merged((start, reach(end, attempt, attempt_ends)) for start, end, attempt in rows if attempt >= first)


def _within(ranges: Ranges, start: int, end: int) -> Iterator[tuple[int, int]]:
    for index in range(bisect_right(ranges, start, key=lambda each: each[1]), len(ranges)):
        low, high = ranges[index]
        if low >= end:
            return
        yield max(low, start), min(high, end)
