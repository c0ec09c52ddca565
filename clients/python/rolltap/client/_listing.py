"""Lists the requests that the telemetry service has records of."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from rolltap._wire.errors import converting, invalid
from rolltap._wire.stamps import WeightSpan, read_span
from rolltap.client._blocking import finish
from rolltap.client._records import read_series
from rolltap.client._rollout import finish_name
from rolltap.client._transport import Transport
from rolltap.v1 import telemetry_pb2 as pb

PAGE_SIZE = 1000


@dataclass(frozen=True)
class RequestSummary:
    """A request without its tokens. Fields are as in `RequestRecord`."""

    request_id: str
    model: str
    request_time: datetime
    session_id: str | None
    turn: int
    parent_request_id: str | None
    prompt_length: int
    """P, in tokens."""
    output_length: int
    """T, in tokens."""
    finish_reason: str | None
    weight_versions: list[WeightSpan]
    series: dict[tuple[str, int | None], range]
    scored: bool
    adapter: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    group_id: str = ""
    scores: dict[str, float] = field(default_factory=dict)


def list_requests(
    transport: Transport,
    request: pb.ListRequestsRequest,
    since: datetime | None,
    until: datetime | None,
    limit: int | None,
    timeout: float | None,
) -> Iterator[RequestSummary]:
    """Checks the arguments at once, and fetches each page when it is needed."""
    for name, time in (("since", since), ("until", until)):
        if time is not None:
            if not isinstance(time, datetime):
                raise invalid(name, f"give a datetime, not {type(time).__name__}")
            with converting(name):
                getattr(request, name).FromDatetime(time if time.tzinfo else time.astimezone())
    with converting("limit"):
        if limit is not None and operator.index(limit) < 0:
            raise ValueError(f"must be at least 0, not {limit}")
    return _summaries(transport, request, limit, timeout)


def _summaries(
    transport: Transport, request: pb.ListRequestsRequest, limit: int | None, timeout: float | None
) -> Iterator[RequestSummary]:
    count = 0
    while count != limit:
        request.page_size = PAGE_SIZE if limit is None else min(limit - count, PAGE_SIZE)
        page = finish(
            transport.call_retrying("TelemetryService/ListRequests", request, pb.ListRequestsResponse, timeout)
        )
        yield from map(_summary, page.requests)
        if not page.next_page_token:
            return
        count += len(page.requests)
        request.page_token = page.next_page_token


def _summary(summary: pb.RequestSummary) -> RequestSummary:
    return RequestSummary(
        request_id=summary.request_id,
        model=summary.model,
        request_time=summary.request_time.ToDatetime(UTC),
        session_id=summary.session_id or None,
        turn=summary.turn,
        parent_request_id=summary.parent_request_id or None,
        prompt_length=summary.prompt_length,
        output_length=summary.output_length,
        finish_reason=finish_name(summary.finish_reason),
        weight_versions=[read_span(span) for span in summary.weight_versions],
        series=read_series(summary.series),
        scored=summary.scored,
        adapter=summary.adapter or None,
        labels=dict(sorted(summary.labels.items())),
        group_id=summary.group_id,
        scores=dict(sorted(summary.scores.items())),
    )
