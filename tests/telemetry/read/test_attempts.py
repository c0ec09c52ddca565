"""What a request that moved between workers reads as."""

import numpy as np
import pytest

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap.client import InvalidRequestError, NotFoundError
from rolltap.telemetry.read import series
from rolltap.v1.telemetry_pb2 import ReadRequest, ReadResponse
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, values

A, B, C = (values(10, 6, seed=seed) for seed in range(3))


def again(name, array, start=0, attempt=1, **fields):
    message = batch(name, array, start, attempt=attempt, **fields)
    message.segments[0].recomputed = True
    return message


def test_rows_past_their_attempts_end_are_passed_over(write, store, name):
    write(batch(name, A[:6]), batch(name, A[6:], 6), batch(name, B, attempt=1))
    write(records=[record(name, 10, attempt_ends=[4, 7])])
    with pytest.raises(NotFoundError, match=r"\[7, 10\) are missing \(the tail\)"):
        store.read(name, HOOK, 0)
    write(batch(name, C, attempt=2))
    expected = np.concatenate([A[:4], B[4:7], C[7:]])
    for start, end in [(None, None), (3, 5), (4, 7), (5, 9), (7, 8)]:
        assert_same_bits(store.read(name, HOOK, 0, start=start, end=end), expected[start:end])


def test_shared_rows_are_bounded_by_their_owners_record(write, store, name):
    owner = f"{name}p"
    write(batch(owner, A), again(owner, B), batch(name, C, attempt=1))
    write(records=[record(name, 10, shared=[{"request_id": owner, "end": 8}], attempt_ends=[0])])
    assert_same_bits(store.read(name, HOOK, 0), np.concatenate([A[:8], C[8:]]))
    write(records=[record(owner, 10, attempt_ends=[5])])
    assert_same_bits(store.read(name, HOOK, 0), np.concatenate([A[:5], B[5:8], C[8:]]))
    assert store.recomputed(name, HOOK, 0) == [range(5, 8)]


@pytest.mark.parametrize("calls", [[[0], [1], [0]], [[1, 0]]])
@pytest.mark.one_server
def test_the_record_with_more_attempts_wins(write, store, sql, name, calls):
    records = [record(name, 10, workers=["a"]), record(name, 10, workers=["a", "b"], attempt_ends=[4])]
    write(batch(name, A), batch(name, B, attempt=1))
    for call in calls:
        write(records=[records[index] for index in call])
    assert store.request(name).workers == ["a", "b"]
    assert_same_bits(store.read(name, HOOK, 0), np.concatenate([A[:4], B[4:]]))
    sql.command("OPTIMIZE TABLE requests FINAL")
    stored = sql.query("SELECT attempts, attempt_ends FROM requests WHERE request_id = {id:String}", {"id": name})
    assert stored.result_rows == [(2, [4])]


@pytest.mark.parametrize(
    ("fields", "field", "problem"),
    [
        ({"attempt_ends": [-1]}, "attempt_ends[0]", "from 0 to 11, not -1"),
        ({"attempt_ends": [11, 12]}, "attempt_ends[1]", "from 0 to 11, not 12"),
        ({"attempt_ends": [1, 2], "workers": ["a", "b"]}, "attempt_ends", "the last attempt has no end"),
    ],
)
def test_bad_attempt_ends_are_refused(write, name, fields, field, problem):
    with pytest.raises(InvalidRequestError, match=problem) as failure:
        write(records=[record(name, 10, **fields)])
    assert failure.value.field == f"records[0].{field}"


def test_only_recomputed_rows_that_are_read_are_listed(write, store, stub, name):
    write(batch(name, A[:2]), batch(name, A[6:7], 6), batch(name, B[9:], 9, attempt=1), records=[record(name, 10)])
    with pytest.raises(NotFoundError, match="missing"):
        store.recomputed(name, HOOK, 0)
    write(again(name, B[:4]), again(name, B[4:9], 4))
    assert store.recomputed(name, HOOK, 0) == [range(2, 6), range(7, 9)]
    for start, end, expected in [(3, 8, [(3, 6), (7, 8)]), (4, 4, [])]:
        first, *rest = stub.Read(ReadRequest(request_id=name, hook=HOOK, layer=0, start=start, end=end))
        assert [(positions.start, positions.end) for positions in first.recomputed] == expected
        assert not any(reply.recomputed for reply in rest)
    write(batch(name, A))
    assert store.recomputed(name, HOOK, 0) == []


def test_past_the_limit_the_last_range_spans_the_rest(write, store, name, monkeypatch):
    largest = [{"start": 2**63 - 2, "end": 2**63 - 1}] * series.MAX_RECOMPUTED_RANGES
    assert ReadResponse(recomputed=largest).ByteSize() < MAX_REPLY_BYTES
    monkeypatch.setattr(series, "MAX_RECOMPUTED_RANGES", 2)
    write(again(name, B), *(batch(name, A[at : at + 1], at) for at in range(1, 10, 2)), records=[record(name, 10)])
    assert store.recomputed(name, HOOK, 0) == [range(1), range(2, 9)]


def test_asking_for_ranges_leaves_no_read_under_way(write, store, name, config):
    write(again(name, values(3000, 1024)), records=[record(name, 3000)])
    for _ in range(3 * config.max_reads):
        assert store.recomputed(name, HOOK, 0) == [range(3000)]
