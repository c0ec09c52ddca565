"""ListRequests, against the same filters and order in Python."""

from datetime import UTC, datetime, timedelta, timezone

import grpc
import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap.client import InvalidRequestError, RequestSummary, WeightSpan, _listing
from rolltap.v1 import telemetry_pb2 as pb
from tests.telemetry.messages import record

MIDNIGHT = datetime(2027, 3, 1, tzinfo=UTC)
ODD = "it's \\ \\N \"%s\" {model:String} \t\n\0 é🙂') OR 1 --"


def at(seconds, nanos=0):
    return Timestamp(seconds=int(MIDNIGHT.timestamp()) + seconds, nanos=nanos)


def ids(summaries):
    return [summary.request_id for summary in summaries]


def test_a_summary_has_the_records_fields(write, store, name):
    fields = {"session_id": name, "turn": 2, "parent_request_id": "up", "finish_reason": "FINISH_REASON_STOP"}
    spans = [pb.WeightSpan(version="v1", end=1), pb.WeightSpan(version="v2", start=1, end=3)]
    write(
        records=[record(name, 5, layers=[1, 3], prompt_length=3, request_time=at(0), weight_versions=spans, **fields)]
    )
    versions = [WeightSpan("v1", 0, 1), WeightSpan("v2", 1, 3)]
    series = {("resid_post", 1): range(5), ("resid_post", 3): range(5)}
    expected = RequestSummary(name, "m", MIDNIGHT, name, 2, "up", 3, 3, "stop", versions, series, False, group_id=name)
    assert list(store.requests(session_id=name)) == [expected]
    assert list(store.requests(session_id=name, weight_version="v2")) == [expected]
    assert store.request(name).parent_request_id == "up"


def test_each_filter_chooses_its_requests_and_text_stays_text(write, store, name):
    model, (a, b, c) = name + ODD, (name + letter + ODD for letter in "abc")
    spans = [pb.WeightSpan(version=ODD, end=1)]
    write(
        records=[
            record(a, 2, model=model, request_time=at(-1), session_id=ODD, layers=[4]),
            record(b, 2, model=model, request_time=at(0), weight_versions=spans, hook="embed", layers=[]),
            record(c, 2, model=model, request_time=at(1), hook=ODD),
            record(name, 2, model=name),
        ]
    )
    for filters, expected in [
        ({}, [c, b, a]),
        ({"session_id": ODD}, [a]),
        ({"session_id": ""}, [c, b]),
        ({"since": MIDNIGHT}, [c, b]),
        ({"until": MIDNIGHT.astimezone(timezone(timedelta(hours=9)))}, [a]),
        ({"since": MIDNIGHT, "until": MIDNIGHT + timedelta(seconds=1)}, [b]),
        ({"since": datetime.min.replace(tzinfo=UTC), "until": datetime.max.replace(tzinfo=UTC)}, [c, b, a]),
        ({"weight_version": ODD}, [b]),
        ({"hook": ODD}, [c]),
        ({"hook": "embed"}, [b]),
        ({"hook": "resid_post"}, [a]),
        ({"hook": "blocks.4.hook_resid_post"}, [a]),
        ({"hook": "blocks.5.hook_resid_post"}, []),
        ({"hook": "embed", "session_id": ODD}, []),
        ({"limit": 2}, [c, b]),
        ({"limit": 0}, []),
    ]:
        assert ids(store.requests(model=model, **filters)) == expected, filters


def test_pages_neither_repeat_nor_skip_while_rows_come_and_go(write, store, name, monkeypatch):
    monkeypatch.setattr(_listing, "PAGE_SIZE", 4)
    keys = sorted(((index % 3, f"{name}{ODD}{index}") for index in range(14)), reverse=True)
    records = [record(request_id, 1, model=name, request_time=at(0, nanos)) for nanos, request_id in keys]
    write(records=records)
    listing = store.requests(model=name)
    seen = [next(listing) for _ in range(4)]
    write(records=[*records, record(name, 1, model=name, request_time=at(5))])
    store.delete([seen[-1].request_id])
    assert ids([*seen, *listing]) == [request_id for _, request_id in keys]
    assert len(list(store.requests(model=name, limit=9))) == 9


def test_large_summaries_are_cut_into_replies_that_any_stub_takes(write, store, stub, name):
    spans = [pb.WeightSpan(version="v" * 900_000, end=1)]
    write(records=[record(f"{name}{index}", 1, model=name, weight_versions=spans) for index in range(7)])
    first = stub.ListRequests(pb.ListRequestsRequest(model=name))
    assert (len(first.requests), bool(first.next_page_token)) == (3, True)
    assert ids(store.requests(model=name)) == [f"{name}{index}" for index in reversed(range(7))]


@pytest.mark.parametrize(
    "arguments",
    [
        {"since": "2h"},
        {"since": MIDNIGHT, "until": MIDNIGHT - timedelta(1)},
        {"limit": -1},
        {"limit": 1.5},
        {"model": 3},
        {"session_id": "s" * 5000},
        {"hook": ""},
    ],
)
def test_a_bad_argument_is_named(store, arguments):
    with pytest.raises(InvalidRequestError) as caught:
        list(store.requests(**arguments))
    assert caught.value.field == next(iter(arguments))


@pytest.mark.parametrize("fields", [{"page_size": 1001}, *({"page_token": token} for token in ("é", "?", "AAAA"))])
def test_a_bad_page_is_refused(stub, fields):
    with pytest.raises(grpc.RpcError, match=next(iter(fields))) as caught:
        stub.ListRequests(pb.ListRequestsRequest(**fields))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
