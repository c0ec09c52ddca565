"""The RPCs of TelemetryService."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from rolltap._wire.errors import error, invalid
from rolltap.serving.rpc import Context
from rolltap.telemetry import checks, drops, records
from rolltap.telemetry.arrivals import Arrivals
from rolltap.telemetry.commits import Committer
from rolltap.telemetry.reads import SeriesRead, no_record
from rolltap.telemetry.store import Store
from rolltap.v1.telemetry_pb2 import (
    GetRequestRequest,
    GetRequestResponse,
    ReadRequest,
    ReadResponse,
    RequestRecord,
    WriteRequest,
    WriteResponse,
)

MAX_WAIT_SECONDS = 3600


class TelemetryService:
    def __init__(self, store: Store, committer: Committer, arrivals: Arrivals, max_reads: int) -> None:
        self._store = store
        self._committer = committer
        self._arrivals = arrivals
        self._max_reads = max_reads
        self._reads = 0

    async def write(self, request: WriteRequest, context: Context) -> WriteResponse:
        await self._committer.commit(request)
        return WriteResponse()

    async def read(self, request: ReadRequest, context: Context) -> AsyncIterator[ReadResponse]:
        _check_lookup(request)
        checks.check_name(request.hook, "hook")
        checks.check_layer(request.layer, "layer")
        checks.check_range(request.start, request.end if request.HasField("end") else request.start, "")
        with self._reading():
            async for reply in SeriesRead(self._store, request).replies(self._arrivals):
                yield reply

    async def get_request(self, request: GetRequestRequest, context: Context) -> AsyncIterator[GetRequestResponse]:
        async def look() -> list[bytes]:
            stored = await self._store.record(request.request_id)
            if stored is None:
                raise no_record(request.request_id)
            return stored

        _check_lookup(request)
        with self._reading():
            header, token_ids, logprobs = await self._arrivals.wait_for(
                look, {request.request_id}, request.wait_seconds
            )
            dropped = await drops.of_record(self._store, RequestRecord.FromString(header))
            for record in records.in_replies(header, token_ids, logprobs, dropped):
                yield GetRequestResponse(record=record)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        if self._reads >= self._max_reads:
            message = f"the reads under way have reached --max-reads ({self._max_reads})"
            raise error("OVERLOADED", message, retry_after=0.1)
        self._reads += 1
        try:
            yield
        finally:
            self._reads -= 1


def _check_lookup(request: ReadRequest | GetRequestRequest) -> None:
    checks.check_name(request.request_id, "request_id")
    if not 0 <= request.wait_seconds <= MAX_WAIT_SECONDS:
        raise invalid("wait_seconds", f"must be from 0 to {MAX_WAIT_SECONDS}, not {request.wait_seconds}")
