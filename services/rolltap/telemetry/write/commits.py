"""Group commit: the Write calls that arrive during one commit are stored together by the next."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.channels import MIB
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.tables import activations, drops, links, requests, rollouts, scores
from rolltap.telemetry.tracking.arrivals import Arrivals
from rolltap.telemetry.write.admission import Admission, PendingWrite
from rolltap.telemetry.write.metrics import IngestMetrics
from rolltap.telemetry.write.parsing import Write
from rolltap.telemetry.write.scores import ScoreWriter, apply_early_scores
from rolltap.v1.telemetry_pb2 import Link, RequestRecord, Segment

Item = TypeVar("Item", Segment, RequestRecord, Link)

# The most bytes in a commit, for each shard. A commit runs about ten statements whatever its size, so larger commits
# cost less. The merge settings in tables/schema.py assume this size.
GROUP_BYTES = 64 * MIB
# After a write of 2 MiB or more, wait up to 30 ms for more writes to commit with it.
_LARGE_CALL_BYTES, _LINGER_SECONDS = 2 * MIB, 0.03
# Routers and workers do not wait for their writes, which come in bursts of many calls. Such a write waits the first of
# these times for the rest of its burst, and until the second has passed since the last commit began.
_BURST_SECONDS, _PACE_SECONDS = 0.05, 0.25
# The most segments times tensors in one call. Without a limit, a small message could expand to millions of rows.
MAX_ROWS_PER_CALL = 100_000
# Each date is a partition, for which ClickHouse writes and syncs a separate part.
MAX_DATES_PER_CALL = 32


@dataclass(frozen=True, slots=True)
class _Insert:
    """One call, checked and encoded."""

    pending: PendingWrite
    activations: Sequence[activations.EncodedRow]
    drops: bytes
    links: bytes
    requests: bytes
    rollouts: bytes
    session_scores: Sequence[scores.Entry]
    request_ids: frozenset[str]
    nbytes: int


class _Outcome(Enum):
    STORED = auto()
    STORED_UNSETTLED = auto()  # `Admission.settle` must run before the call is answered
    HELD_BACK = auto()  # the call must run `Admission.settle`, and then queue again


class Committer:
    def __init__(self, store: Store, arrivals: Arrivals, max_queued_mb: int, ingest: IngestMetrics) -> None:
        self._store = store
        self._admission = Admission(store)
        self.scores = ScoreWriter(store)
        self._arrivals = arrivals
        self._ingest = ingest
        self._max_queued_mb = max_queued_mb
        self._queue: deque[tuple[_Insert, asyncio.Future[_Outcome]]] = deque()
        self._queued_bytes = 0  # of the calls that are being encoded, waiting or being committed
        self._waiting_bytes = 0
        self._group_bytes = GROUP_BYTES * store.shard_count
        # Lingering must not fill the queue.
        self._enough_bytes = min(self._group_bytes, max_queued_mb * MIB // (4 if store.shard_count == 1 else 2))
        self._more_until = 0.0
        self._due = math.inf  # the earliest time at which a queued write wants its commit
        self._began = 0.0  # when the last commit began
        self._work = asyncio.Event()
        self._unanswered: set[asyncio.Future[_Outcome]] = set()  # of the calls in the queue or in a commit
        self._settles = Tasks(stops_service("a task that settles a stored write"))
        self._stopped = False

    async def commit(self, write: Write) -> None:
        """Returns once all of the call is on disk."""
        size = write.nbytes
        # An empty queue accepts a call of any size. Otherwise a call larger than the limit could never be stored.
        if self._queued_bytes and self._queued_bytes + size > self._max_queued_mb * MIB:
            message = f"the writes that wait for their commit have reached --max-queued-mb ({self._max_queued_mb})"
            raise error("OVERLOADED", message, retry_after=0.1)
        with self._ingest.committing(write.request, size):
            pending = None
            while True:
                with self._holding(write):
                    insert = await asyncio.to_thread(_encode, write, pending)
                    await self.scores.check_names(insert.session_scores)
                pending, outcome = insert.pending, await self._enqueue(write, insert)
                if outcome == _Outcome.STORED:
                    break
                with self._holding(write):
                    await self._admission.settle(pending, inserted=False)
            if insert.session_scores:
                with self._holding(write):
                    await self.scores.write(insert.session_scores)

    @contextmanager
    def _holding(self, write: Write | _Insert) -> Iterator[None]:
        """Counts a call toward --max-queued-mb while it is being encoded or settled, outside the queue."""
        self._queued_bytes += write.nbytes
        try:
            yield
        finally:
            self._queued_bytes -= write.nbytes

    async def _enqueue(self, write: Write, insert: _Insert) -> _Outcome:
        if self._stopped:
            raise _not_committing()
        now = time.monotonic()
        if write.nbytes >= _LARGE_CALL_BYTES:
            self._more_until = now + _LINGER_SECONDS
        due = max(now + _BURST_SECONDS, self._began + _PACE_SECONDS) if insert.pending.is_routed else now
        self._due = min(self._due, due)
        self._queued_bytes += insert.nbytes
        self._waiting_bytes += insert.nbytes
        committed: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        self._queue.append((insert, committed))
        self._work.set()
        self._unanswered.add(committed)
        try:
            return await committed
        finally:
            self._unanswered.remove(committed)

    async def run(self) -> None:
        """Commits the queued writes. Once it ends, for any reason, waiting and later writes fail with STOPPING."""
        try:
            async with asyncio.TaskGroup() as loops:
                loops.create_task(self.scores.run())
                loops.create_task(self._keep_committing(0))
                # The second loop commits while the first waits for the disk. It runs only under load, because it
                # would otherwise just make both commits smaller.
                loops.create_task(self._keep_committing(GROUP_BYTES // 2))
        finally:
            self._stopped = True
            for committed in self._unanswered:
                _answer(committed, _not_committing())
            await self._settles.close()

    async def _keep_committing(self, least_bytes: int) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            while self._queue and self._waiting_bytes >= least_bytes:
                if self._waiting_bytes < self._enough_bytes and time.monotonic() < max(self._more_until, self._due):
                    await asyncio.sleep(_LINGER_SECONDS / 5)
                else:
                    await self._commit_group()

    async def _commit_group(self) -> None:
        group: list[tuple[_Insert, asyncio.Future[_Outcome]]] = []
        size = 0
        while self._queue and (not group or size + self._queue[0][0].nbytes <= self._group_bytes):
            group.append(self._queue.popleft())
            size += group[-1][0].nbytes
        self._waiting_bytes -= size
        self._began = time.monotonic()
        self._due = self._due if self._queue else math.inf
        inserts = [insert for insert, _ in group]
        outcomes: Sequence[_Outcome | Exception]
        try:
            outcomes = await self._store_group(inserts)
        except Exception as failure:
            outcomes = [failure] * len(inserts)
        self._queued_bytes -= size
        self._arrivals.announce({request_id for insert in inserts for request_id in insert.request_ids})
        for (insert, committed), outcome in zip(group, outcomes, strict=True):
            if outcome == _Outcome.STORED_UNSETTLED:
                self._settles.start(self._settle_stored(insert, committed))
            else:
                _answer(committed, outcome)

    async def _settle_stored(self, insert: _Insert, committed: asyncio.Future[_Outcome]) -> None:
        """Runs apart from the call, whose caller may be gone: the inserts may have brought a deleted request back."""
        try:
            with self._holding(insert):
                await self._admission.settle(insert.pending, inserted=True)
        except Exception as failure:
            _answer(committed, failure)
        else:
            _answer(committed, _Outcome.STORED)

    async def _store_group(self, group: Sequence[_Insert]) -> list[_Outcome | Exception]:
        verdicts = await self._admission.admit([insert.pending for insert in group])
        inserts = [insert for insert, verdict in zip(group, verdicts, strict=True) if verdict is True]
        # Records are inserted last, so that whoever reads a record also finds its scores, and its call's rows.
        await self._store.insert("links", links.COLUMNS, [insert.links for insert in inserts])
        await self._store.insert_activations([row for insert in inserts for row in insert.activations])
        await self._store.insert("drops", drops.COLUMNS, [insert.drops for insert in inserts])
        await self._store.insert(rollouts.TABLE, rollouts.COLUMNS, [insert.rollouts for insert in inserts])
        records = (record for insert in inserts for record in insert.pending.request.records)
        await apply_early_scores(self._store, {record.request_id: record.session_id for record in records})
        await self._store.insert("requests", requests.COLUMNS, [insert.requests for insert in inserts])
        settled = await self._admission.confirm([insert.pending for insert in inserts])
        stored = (_Outcome.STORED if is_settled else _Outcome.STORED_UNSETTLED for is_settled in settled)
        return [next(stored) if verdict is True else verdict or _Outcome.HELD_BACK for verdict in verdicts]


def _answer(committed: asyncio.Future[_Outcome], outcome: _Outcome | Exception) -> None:
    if committed.done():
        return
    if isinstance(outcome, Exception):
        committed.set_exception(outcome)
    else:
        committed.set_result(outcome)


def _not_committing() -> RolltapError:
    return error("STOPPING", "the telemetry service has stopped committing; write again", retry_after=1.0)


def _encode(write: Write, pending: PendingWrite | None) -> _Insert:
    """Checks a call and encodes its rows. For a call that was held back, `pending` says what to leave out."""
    request = write.request
    deleted, discarded = (pending.deleted, pending.discarded) if pending else (set(), set())
    rows = sum(len(batch.segments) * len(batch.tensors) for batch in request.batches)
    if rows > MAX_ROWS_PER_CALL:
        raise invalid("batches", f"segments times tensors come to {rows}; the most in one call is {MAX_ROWS_PER_CALL}")
    for name in ("drops", "links", "stored_turns", "session_scores"):
        if (count := len(getattr(request, name))) > MAX_ROWS_PER_CALL:
            raise invalid(name, f"has {count} items; the most in one call is {MAX_ROWS_PER_CALL}")
    encoded = [
        row
        for index, batch in enumerate(request.batches)
        for row in activations.encode(batch, f"batches[{index}]", write.data.get(index, {}), discarded)
    ]
    dropped = _rows(request.drops, drops.encode, "drops", discarded)
    linked = _rows(request.links, links.encode, "links", discarded)
    recorded = _rows(request.records, requests.encode, "records", deleted)
    summarized = _rows(request.records, rollouts.encode, "records", deleted)
    given = list(scores.of_sessions(request.session_scores))

    segments = [segment for batch in request.batches for segment in batch.segments]
    _check_dates((segment.request_time for segment in segments), "batches")
    for name in ("records", "drops", "links"):
        _check_dates((item.request_time for item in getattr(request, name)), name)
    _check_dates((origin.call_time for origin in request.stored_turns), "stored_turns")
    items: list[Segment | RequestRecord | Link] = [*segments, *request.drops, *request.records, *request.links]
    request_ids = frozenset(item.request_id for item in items)
    row_bytes = sum(len(row.head) + len(row.payload) for row in encoded)
    # The payloads are views of the received message, so all of it stays in memory.
    nbytes = max(write.nbytes, row_bytes + sum(map(len, (dropped, linked, recorded, summarized))))
    pending = pending or PendingWrite.of(request)
    return _Insert(pending, encoded, dropped, linked, recorded, summarized, given, request_ids, nbytes)


def _rows(items: Iterable[Item], encode: Callable[[Item, str], bytes], field: str, skipped: Container[str]) -> bytes:
    numbered = ((index, item) for index, item in enumerate(items) if item.request_id not in skipped)
    return b"".join(encode(item, f"{field}[{index}]") for index, item in numbered)


def _check_dates(times: Iterable[Timestamp], field: str) -> None:
    dates = len({moment.seconds // 86_400 for moment in times})
    if dates > MAX_DATES_PER_CALL:
        raise invalid(field, f"the request times fall on {dates} dates; the most in one call is {MAX_DATES_PER_CALL}")
