"""The RPCs of TelemetryService."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from rolltap._wire.errors import RolltapError, error, invalid
from rolltap._wire.ids import new_id
from rolltap.serving.process.call_memory import call_account
from rolltap.serving.process.callers import caller
from rolltap.serving.rpc.handlers import Context
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.read import dropped_ranges, listing
from rolltap.telemetry.read.series import SeriesRead, no_record
from rolltap.telemetry.sql.queries import Queries
from rolltap.telemetry.tables import field_checks, requests, rollouts, scores
from rolltap.telemetry.tracking import sharing
from rolltap.telemetry.tracking.arrivals import Arrivals
from rolltap.telemetry.write import deletion
from rolltap.telemetry.write.commits import Committer
from rolltap.telemetry.write.parsing import parse_write
from rolltap.v1.query_pb2 import QueryRequest
from rolltap.v1.telemetry_pb2 import (
    CheckSharingRequest,
    CheckSharingResponse,
    DeleteRequest,
    DeleteResponse,
    GetRequestRequest,
    GetRequestResponse,
    ListRequestsRequest,
    ListRequestsResponse,
    PositionRange,
    ReadRequest,
    RequestRecord,
    WriteResponse,
    WriteScoresRequest,
    WriteScoresResponse,
)

MAX_WAIT_SECONDS = 3600
MAX_IDS_PER_CALL = 1000
MAX_DELETES = 16


class TelemetryService:
    def __init__(
        self, store: Store, committer: Committer, arrivals: Arrivals, max_reads: int, queries: Queries
    ) -> None:
        self._store = store
        self._committer = committer
        self._arrivals = arrivals
        self._max_reads = max_reads
        self._queries = queries
        self._reads: Counter[str] = Counter()  # by caller
        self._deletes = asyncio.Semaphore(MAX_DELETES)

    async def write(self, request: bytes, context: Context) -> WriteResponse:
        await self._committer.commit(parse_write(request))
        return WriteResponse()

    async def write_scores(self, request: WriteScoresRequest, context: Context) -> WriteScoresResponse:
        async def look() -> None:
            unrecorded.difference_update(await self._store.recorded(unrecorded))
            if unrecorded:
                raise no_record(min(unrecorded))

        _check_wait(request.wait_seconds)
        entries = await asyncio.to_thread(scores.of_call, request, request.idempotency_key or new_id())
        unrecorded = await self._committer.scores.write(entries)
        del entries
        # The scores are stored, so nothing that ends the wait fails the call.
        if unrecorded:
            with suppress(RolltapError), self._reading():
                await self._arrivals.wait_for(look, unrecorded, request.wait_seconds)
        return WriteScoresResponse(unrecorded=[at for at, each in enumerate(request.request_ids) if each in unrecorded])

    async def read(self, request: ReadRequest, context: Context) -> AsyncIterator[bytes]:
        _check_lookup(request)
        field_checks.check_name(request.hook, "hook")
        field_checks.check_layer(request.layer, "layer")
        field_checks.check_range(request.start, request.end if request.HasField("end") else request.start, "")
        with self._reading():
            async for reply in SeriesRead(self._store, request).replies(self._arrivals, call_account.get()):
                yield reply

    async def get_request(self, request: GetRequestRequest, context: Context) -> AsyncIterator[GetRequestResponse]:
        async def look() -> list[bytes]:
            stored = await self._store.record(request.request_id)
            if stored is None:
                raise no_record(request.request_id)
            return stored

        _check_lookup(request)
        with self._reading():
            header, *columns = await self._arrivals.wait_for(look, {request.request_id}, request.wait_seconds)
            call_account.get().charge(2 * sum(map(len, (header, *columns))))  # the replies copy them
            record = RequestRecord.FromString(header)
            record.group_id = rollouts.group_id(record)
            dropped = await dropped_ranges.of_record(self._store, record)
            record.dropped.extend(PositionRange(start=start, end=end) for start, end in dropped)
            record.scores.update((await self._store.scores([record.request_id])).get(record.request_id, {}))
            for reply in requests.in_replies(record, *columns):
                yield reply

    async def list_requests(self, request: ListRequestsRequest, context: Context) -> ListRequestsResponse:
        with self._reading():
            return await listing.page(self._store, request)

    async def query(self, request: QueryRequest, context: Context) -> AsyncIterator[bytes]:
        with self._reading():
            replies = await self._queries.replies(request)
            call_account.get().charge(sum(map(len, replies)))
            for reply in replies:
                yield reply

    async def delete(self, request: DeleteRequest, context: Context) -> DeleteResponse:
        _check_delete(request)
        if self._deletes.locked():
            raise error("OVERLOADED", f"{MAX_DELETES} deletions are under way, which is the most", retry_after=1.0)
        async with self._deletes:
            count = await deletion.delete(self._store, request.request_ids, request.session_id)
        return DeleteResponse(deleted_records=count)

    async def check_sharing(self, request: CheckSharingRequest, context: Context) -> CheckSharingResponse:
        if not request.request_ids:
            raise invalid("request_ids", "give at least one")
        _check_ids(request)
        field_checks.check_time(request, "request_time")
        return CheckSharingResponse(shareable=await sharing.is_shareable(self._store, request))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Counts a read. A caller that has none under way may go past the limit, so others cannot lock it out."""
        name = caller.get()
        if self._reads.total() >= self._max_reads * (1 if name in self._reads else 2):
            message = f"the reads under way have reached --max-reads ({self._max_reads})"
            raise error("OVERLOADED", message, retry_after=0.1)
        self._reads[name] += 1
        try:
            yield
        finally:
            self._reads -= Counter([name])


def _check_delete(request: DeleteRequest) -> None:
    if not request.request_ids and not request.session_id:
        raise invalid("request_ids", "give at least one, or a session_id")
    _check_ids(request)


def _check_ids(request: DeleteRequest | CheckSharingRequest) -> None:
    if len(request.request_ids) > MAX_IDS_PER_CALL:
        raise invalid("request_ids", f"has {len(request.request_ids)}; the most in one call is {MAX_IDS_PER_CALL}")
    for index, request_id in enumerate(request.request_ids):
        field_checks.check_name(request_id, f"request_ids[{index}]")
    if request.session_id:
        field_checks.check_name(request.session_id, "session_id")


def _check_lookup(request: ReadRequest | GetRequestRequest) -> None:
    field_checks.check_name(request.request_id, "request_id")
    _check_wait(request.wait_seconds)


def _check_wait(seconds: float) -> None:
    if not 0 <= seconds <= MAX_WAIT_SECONDS:
        raise invalid("wait_seconds", f"must be from 0 to {MAX_WAIT_SECONDS}, not {seconds}")
