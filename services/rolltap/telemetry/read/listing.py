"""Lists request records, newest first.

A page token is the sort key of the page's last request, so writes and deletions between calls do not shift the pages.
"""

import base64
import struct
from itertools import islice
from typing import Any, NamedTuple, Self

from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire import hooks
from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.errors import invalid
from rolltap._wire.ids import MAX_NAME_BYTES, YEAR_2100
from rolltap._wire.labels import check_labels
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.tables import field_checks, rollouts
from rolltap.telemetry.tables.schema import NO_LAYER
from rolltap.v1.telemetry_pb2 import ListRequestsRequest, ListRequestsResponse, RequestRecord, RequestSummary

DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE = 100, 1000
# A header may take 1 MiB, so only this many are loaded at once.
_HEADERS_PER_QUERY = 100
_MAX_NANOSECONDS = 2**63 - 1

# The SQL condition for each filter. Each compares the bare column, so that ClickHouse can skip whole parts.
_CONDITIONS = {
    "model": "model = {model:String}",
    "session_id": "session_id = {session_id:String}",
    "since": "request_time >= fromUnixTimestamp64Nano({since:Int64}, 'UTC')",
    "until": "request_time < fromUnixTimestamp64Nano({until:Int64}, 'UTC')",
    "weight_version": "arrayExists(span -> span.version = {weight_version:String}, weight_versions)",
    "scored": "scored = {scored:Bool}",
    "sites": """arrayExists(
        one -> hasAny({sites:Array(Tuple(String, Int32))}, arrayMap(
            layer -> (one.hook, layer), arrayPushBack(one.layers, {no_layer:Int32})
        )), series)""",
    "last_time": """request_time <= fromUnixTimestamp64Nano({last_time:Int64}, 'UTC')
        AND (toUnixTimestamp64Nano(request_time) < {last_time:Int64} OR request_id < {last_id:String})""",
}
# A map gives an empty value for a name that it lacks.
_LABEL = """labels[{name_%(n)d:String}] = {value_%(n)d:String}
    AND ({value_%(n)d:String} != '' OR mapContains(labels, {name_%(n)d:String}))"""
_KEYS_QUERY = """
SELECT toUnixTimestamp64Nano(request_time), request_id FROM requests FINAL WHERE %s
ORDER BY request_time DESC, request_id DESC LIMIT {limit:UInt64}
"""
_HEADERS_QUERY = "SELECT request_id, header FROM requests FINAL WHERE request_id IN {request_ids:Array(String)}"


class _Key(NamedTuple):
    nanoseconds: int
    request_id: str

    def token(self) -> str:
        return base64.urlsafe_b64encode(struct.pack(">q", self.nanoseconds) + self.request_id.encode()).decode()

    @classmethod
    def parse(cls, token: str) -> Self:
        try:
            data = base64.b64decode(token, "-_", validate=True)
            key = cls(struct.unpack(">q", data[:8])[0], data[8:].decode())
        except (ValueError, struct.error):
            key = None
        if key is None or key.nanoseconds < 0 or not 0 < len(key.request_id) <= MAX_NAME_BYTES:
            raise invalid("page_token", "give the next_page_token of the last reply, or none")
        return key


async def page(store: Store, request: ListRequestsRequest) -> ListRequestsResponse:
    if request.page_size > MAX_PAGE_SIZE:
        raise invalid("page_size", f"must be at most {MAX_PAGE_SIZE}, not {request.page_size}")
    size, parameters = request.page_size or DEFAULT_PAGE_SIZE, _parameters(request)
    conditions = [condition for name, condition in _CONDITIONS.items() if name in parameters]
    where = " AND ".join([*conditions, *(_LABEL % {"n": n} for n in range(len(request.labels)))]) or "1"
    rows = await store.query(_KEYS_QUERY % where, {**parameters, "limit": size + 1})
    keys = (_Key(*row) for row in rows[:size])

    reply, room = ListRequestsResponse(), MAX_REPLY_BYTES
    while group := list(islice(keys, _HEADERS_PER_QUERY)):
        request_ids = [key.request_id for key in group]
        found = await store.query(_HEADERS_QUERY, {"request_ids": request_ids}, raw=["header"])
        headers, scores = {row[0]: row[1] for row in found}, await store.scores(request_ids)
        for key in group:
            if key.request_id in headers:  # absent if the request has just been deleted
                summary = _summary(RequestRecord.FromString(headers[key.request_id]), scores.get(key.request_id, {}))
                # The first summary always fits: see MAX_HEADER_BYTES in tables/requests.py.
                if (room := room - summary.ByteSize()) < 0:
                    return reply
                reply.requests.append(summary)
            reply.next_page_token = key.token()
    if len(rows) <= size:
        reply.ClearField("next_page_token")
    return reply


def _parameters(request: ListRequestsRequest) -> dict[str, Any]:
    """Checks the request's filters, and returns the parameters of the conditions that apply."""
    parameters: dict[str, Any] = {}
    for name in ("model", "session_id", "weight_version"):
        if request.HasField(name):
            field_checks.check_model(getattr(request, name), name)
            parameters[name] = getattr(request, name)
    if request.HasField("weight_version") and not request.include_scored:
        parameters["scored"] = False
    for name in ("since", "until"):
        if request.HasField(name):
            parameters[name] = _nanoseconds(getattr(request, name), name)
    if parameters.get("since", 0) > parameters.get("until", _MAX_NANOSECONDS):
        raise invalid("since", "is later than until")
    if request.HasField("hook"):
        field_checks.check_name(request.hook, "hook")
        sites = [(hook, NO_LAYER if layer is None else layer) for hook, layer in hooks.spellings(request.hook)]
        parameters |= {"sites": sites, "no_layer": NO_LAYER}
    check_labels(request.labels)
    for n, (name, value) in enumerate(request.labels.items()):
        parameters |= {f"name_{n}": name, f"value_{n}": value}
    if request.page_token:
        parameters["last_time"], parameters["last_id"] = _Key.parse(request.page_token)
    return parameters


def _nanoseconds(time: Timestamp, field: str) -> int:
    """Converts a filter's time, and clamps it to the range of times that a record can have."""
    if not 0 <= time.nanos < 10**9:
        raise invalid(field, "is not a valid time")
    return min(max(time.seconds * 10**9 + time.nanos, 0), YEAR_2100 * 10**9)


def _summary(record: RequestRecord, scores: dict[str, float]) -> RequestSummary:
    for series in record.series:
        series.ClearField("shared")
    return RequestSummary(
        request_id=record.request_id,
        model=record.model,
        request_time=record.request_time,
        session_id=record.session_id,
        turn=record.turn,
        parent_request_id=record.parent_request_id,
        prompt_length=record.prompt_length,
        output_length=record.token_ids.shape[0] - record.prompt_length,
        finish_reason=record.finish_reason,
        weight_versions=record.weight_versions,
        series=record.series,
        scored=record.scored,
        adapter=record.adapter,
        labels=record.labels,
        group_id=rollouts.group_id(record),
        scores=scores,
    )
