"""Reads stored activations and request records, and gives requests scores."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from datetime import datetime
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np
from google.protobuf.message import Message

from rolltap._wire import errors
from rolltap._wire.credentials import Credentials
from rolltap._wire.labels import Labels, label_texts
from rolltap._wire.stamps import WeightSpan, read_span
from rolltap._wire.tensors import DTYPES, Array
from rolltap._wire.tls import Tls
from rolltap.client._blocking import finish, iterate
from rolltap.client._listing import RequestSummary, list_requests
from rolltap.client._options import set_fields
from rolltap.client._records import RequestRecord, read_record
from rolltap.client._sample_rows import SampleRead
from rolltap.client._samples import Sample
from rolltap.client._scores import write_scores
from rolltap.client._sql import QueryResult, query_request, query_result
from rolltap.client._transport import RETRY_SECONDS, BlockingTransport
from rolltap.v1.query_pb2 import QueryResponse
from rolltap.v1.telemetry_pb2 import (
    DeleteRequest,
    DeleteResponse,
    GetRequestRequest,
    GetRequestResponse,
    ListRequestsRequest,
    ReadRequest,
    ReadResponse,
)

M = TypeVar("M", bound=Message)
R = TypeVar("R")


class TelemetryClient:
    """A blocking client of the telemetry service. Threads may share one. The arguments are as in `Client`."""

    def __init__(
        self,
        address: str = "127.0.0.1:7401",
        *,
        token: str | None = None,
        tls: Tls | bool | None = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        self._transport = BlockingTransport(address, Credentials.of(token, tls), retry_seconds)

    def __reduce__(self) -> tuple[functools.partial[Self], tuple[str]]:
        """A pickled client opens a connection of its own. The pickle holds the token."""
        token, tls = self._transport.credentials.token, self._transport.credentials.tls
        settings: dict[str, Any] = {"token": token or "", "tls": tls or False}
        return functools.partial(type(self), **settings, retry_seconds=self._transport.retry_seconds), (
            self._transport.address,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        finish(self._transport.close())

    def read(
        self,
        request_id: str,
        hook: str,
        layer: int | None = None,
        *,
        start: int | None = None,
        end: int | None = None,
        wait: float = 0,
        timeout: float | None = None,
    ) -> Array:
        """Returns one request's tensor, with a row per position. It is never shorter than asked for.

        Attention is [heads, queries, keys] instead, and both of those axes span the window.

        Args:
            hook: Once the request has a record, in any spelling that `Capture` takes.
            layer: None for a hook that belongs to no layer, or whose name holds it.
            start, end: A window of positions. Each defaults to the series' own bound.
            wait: Seconds to wait for what has not arrived. Rows are stored a moment after their rollout ends.
            timeout: Seconds for the whole call, waiting included.

        Raises:
            NotFoundError: The request is unknown, the hook or layer was not captured, or positions are missing.
        """
        return self.read_with_versions(request_id, hook, layer, start=start, end=end, wait=wait, timeout=timeout)[0]

    def read_with_versions(
        self,
        request_id: str,
        hook: str,
        layer: int | None = None,
        *,
        start: int | None = None,
        end: int | None = None,
        wait: float = 0,
        timeout: float | None = None,
    ) -> tuple[Array, list[WeightSpan]]:
        """Returns the results of `read` and `weight_versions`, from one call."""
        request = _read_request(request_id, hook, layer, start, end, wait)
        return self._call("Read", request, ReadResponse, self._tensor, timeout)

    def weight_versions(
        self,
        request_id: str,
        hook: str,
        layer: int | None = None,
        *,
        start: int | None = None,
        end: int | None = None,
        wait: float = 0,
        timeout: float | None = None,
    ) -> list[WeightSpan]:
        """Returns the version of the weights that made each row of a series, as spans of positions, in order.

        The version is "" where it is unknown. No rows are fetched. The arguments and errors are as in `read`.
        """
        request = _read_request(request_id, hook, layer, start, end, wait)
        return self._call("Read", request, ReadResponse, lambda replies: _versions(next(replies)), timeout)

    def read_sample(
        self,
        sample: Sample,
        hook: str,
        layer: int | None = None,
        *,
        start: int | None = None,
        end: int | None = None,
        wait: float = 0,
        timeout: float | None = None,
    ) -> Array:
        """Returns a session sample's tensor, joined from its turns. Row r belongs to `sample.token_ids[start + r]`.

        A sample of N tokens has N - 1 rows, and the window defaults to all of them. A position comes from the earliest
        turn that captured it, and attention from the earliest that captured the whole window. The rest is as in `read`.

        Raises:
            NotFoundError: No turn captured some of the positions. It names them.
        """
        return SampleRead(self, sample, hook, layer, wait, timeout).rows(start, end)

    def sample_weight_versions(
        self,
        sample: Sample,
        hook: str,
        layer: int | None = None,
        *,
        start: int | None = None,
        end: int | None = None,
        wait: float = 0,
        timeout: float | None = None,
    ) -> list[WeightSpan]:
        """As `weight_versions`, for the rows that `read_sample` returns."""
        return SampleRead(self, sample, hook, layer, wait, timeout).weight_versions(start, end)

    def recomputed(
        self,
        request_id: str,
        hook: str,
        layer: int | None = None,
        *,
        start: int | None = None,
        end: int | None = None,
        wait: float = 0,
        timeout: float | None = None,
    ) -> list[range]:
        """Returns the positions of a series whose rows come from a later pass than the one that sampled, in order.

        That happens when a worker is lost before it has stored them. The arguments and errors are as in `read`.
        """
        request = _read_request(request_id, hook, layer, start, end, wait)
        first = self._call("Read", request, ReadResponse, lambda replies: next(replies), timeout)
        return [range(positions.start, positions.end) for positions in first.recomputed]

    def request(self, request_id: str, *, wait: float = 0, timeout: float | None = None) -> RequestRecord:
        """Returns a request's record. `wait` and `timeout` are as in `read`."""
        request = set_fields(GetRequestRequest(), request_id=request_id, wait_seconds=wait)
        return read_record(self._call("GetRequest", request, GetRequestResponse, list, timeout))

    def requests(
        self,
        *,
        model: str | None = None,
        session_id: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        weight_version: str | None = None,
        include_scored: bool = False,
        hook: str | None = None,
        labels: Labels | None = None,
        limit: int | None = None,
        timeout: float | None = None,
    ) -> Iterator[RequestSummary]:
        """Yields the recorded requests that meet every filter, newest first.

        Concurrent writes neither repeat nor hide a request.

        Args:
            since, until: The request began in [since, until). A time without a zone is local.
            weight_version: These weights sampled at least one of its tokens.
            include_scored: Lets `weight_version` also choose the requests that those weights scored.
            hook: It has a series of this hook, in any spelling that `Capture` takes.
            labels: It has all of these labels. A number stands for its text, as in `generate`.
            timeout: Seconds for each page of up to 1,000.
        """
        request = set_fields(
            ListRequestsRequest(), model=model, session_id=session_id, weight_version=weight_version, hook=hook
        )
        set_fields(request, include_scored=include_scored)
        if labels is not None:
            request.labels.update(label_texts(labels))
        return list_requests(self._transport, request, since, until, limit, timeout)

    def annotate(
        self, request_ids: Iterable[str] | str, /, *, wait: float = 2, timeout: float | None = None, **scores: Any
    ) -> list[str]:
        """Gives requests named scores, as in `annotate(ids, reward=rewards)`. For each name, the latest value wins.

        Returns the ids that still have no record after `wait`, and logs a warning if there are any. Such an id is
        mistyped, deleted, of a rollout that is not recorded, or of a record that is late. Its scores are kept for that
        record.

        Args:
            request_ids: Distinct ids, or one id as a string.
            wait: Seconds to wait for records that have not arrived. The scores are stored before the wait.
            timeout: Seconds for each 10,000 ids, waiting included.
            scores: For each name, a finite number or a bool for each id, as a list, NumPy or torch.
        """
        return write_scores(self._transport, request_ids, scores, wait, timeout)

    def sql(
        self,
        query: str,
        parameters: Mapping[str, Any] | None = None,
        *,
        binary: bool = False,
        timeout: float | None = None,
    ) -> QueryResult:
        """Runs one read-only SELECT on the store's tables and views, and returns its whole result.

        Args:
            parameters: A value for each placeholder `{name:Type}`.
            binary: Return every String as bytes. Otherwise only those that are not UTF-8, `payload` and `header`.

        Raises:
            InvalidRequestError: The query is wrong or not allowed, or went over a limit (the reason QUERY_LIMIT).
        """
        return self._call("Query", query_request(query, parameters, binary), QueryResponse, query_result, timeout)

    def delete(
        self, request_ids: Iterable[str] = (), *, session_id: str | None = None, timeout: float | None = None
    ) -> int:
        """Deletes up to 1,000 requests, every turn of a session, or both. Returns the number of records deleted.

        Rows that other requests share stay until those are deleted too. It is safe to repeat.
        Rows and records that are still on their way are not stored, and are not counted.
        """
        if isinstance(request_ids, str):
            raise errors.invalid("request_ids", "give a list of ids, not a string")
        request = set_fields(DeleteRequest(), session_id=session_id)
        with errors.converting("request_ids"):
            request.request_ids.extend(request_ids)
        call = self._transport.call_retrying("TelemetryService/Delete", request, DeleteResponse, timeout)
        return finish(call).deleted_records

    def _call(
        self, rpc: str, request: Any, reply: type[M], read: Callable[[Iterator[M]], R], timeout: float | None
    ) -> R:
        """Makes a streaming call and reads its replies.

        A retry starts over, with what is left of the request's wait.
        """
        wait_until = time.monotonic() + getattr(request, "wait_seconds", 0)

        async def attempt(left: float | None) -> R:
            try:
                with closing(
                    iterate(self._transport.stream(f"TelemetryService/{rpc}", request, reply.FromString, left))
                ) as replies:
                    return read(replies)
            finally:
                if hasattr(request, "wait_seconds"):
                    request.wait_seconds = max(0, wait_until - time.monotonic())

        return finish(self._transport.retrying(attempt, timeout))

    def _tensor(self, replies: Iterator[ReadResponse]) -> tuple[Array, list[WeightSpan]]:
        first = next(replies)
        if first.dtype not in DTYPES:
            raise errors.error("UNSUPPORTED_FIELD", f"the tensor has unknown dtype {first.dtype}; upgrade rolltap")
        array = np.empty(first.shape, DTYPES[first.dtype])
        unfilled = array.reshape(-1).view(np.uint8)
        for reply in chain([first], replies):
            data = np.frombuffer(reply.data, np.uint8)
            if len(data) > len(unfilled):
                raise errors.error("INTERNAL", f"{self._transport.address} sent more bytes than the tensor has")
            unfilled[: len(data)] = data
            unfilled = unfilled[len(data) :]
        if len(unfilled):
            raise errors.error(
                "INTERNAL", f"{self._transport.address} left out the tensor's last {len(unfilled)} bytes"
            )
        return array.swapaxes(0, 1) if first.attention else array, _versions(first)


def _read_request(
    request_id: str, hook: str, layer: int | None, start: int | None, end: int | None, wait: float
) -> ReadRequest:
    return set_fields(
        ReadRequest(), request_id=request_id, hook=hook, layer=layer, start=start, end=end, wait_seconds=wait
    )


def _versions(first: ReadResponse) -> list[WeightSpan]:
    return [read_span(span) for span in first.weight_versions]
