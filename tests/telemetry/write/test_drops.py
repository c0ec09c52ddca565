"""Ranges that a producer gave up."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire import errors
from rolltap.client import InvalidRequestError, NotFoundError
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.read import dropped_ranges
from rolltap.telemetry.tracking import arrivals
from rolltap.telemetry.write import commits
from rolltap.v1.telemetry_pb2 import WriteRequest
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, segment, values

A = values(10, 6)


@pytest.fixture
def drop(stub, address):
    def send(*segments):
        try:
            stub.Write(WriteRequest(drops=segments))
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, address) from None

    return send


def assert_dropped(store, name, dropped, **window):
    with pytest.raises(NotFoundError, match="dropped them because its queue was full") as failure:
        store.read(name, HOOK, 0, wait=3600, timeout=60, **window)
    assert failure.value.reason == "MISSING_ROWS"
    assert failure.value.metadata == {"start": str(dropped.start), "end": str(dropped.stop)}


def test_ranges_are_stored_once_and_merged_in_the_record(write, drop, store, sql, name):
    write(records=[record(name, 10)])
    assert store.request(name).dropped == []
    for _ in range(2):
        drop(*(segment(name, start, end) for start, end in [(8, 9), (1, 3), (3, 5), (2, 4), (6, 6)]))
    assert store.request(name).dropped == [range(1, 5), range(8, 9)]
    assert sql.command(f"SELECT count() FROM drops FINAL WHERE request_id = '{name}'") == 4


def test_a_read_fails_at_once_even_behind_rows_that_may_still_come(write, drop, store, name):
    write(batch(name, A[1:3], 1), batch(name, A[7:], 7))
    drop(segment(name, 4, 5), segment(name, 5, 7))
    assert_dropped(store, name, range(4, 7), start=0, end=10)
    assert_dropped(store, name, range(5, 6), start=5, end=6)
    assert_same_bits(store.read(name, HOOK, 0, start=7, end=10), A[7:])
    with pytest.raises(NotFoundError, match=r"\[3, 4\) are missing \(the tail\)"):
        store.read(name, HOOK, 0, start=1, end=4)


def test_a_drop_wakes_those_who_wait(drop, store, name, monkeypatch):
    monkeypatch.setattr(arrivals, "POLL_INTERVAL", 3600)
    looked, load = threading.Event(), Store.drops

    async def noted(*arguments):
        found = await load(*arguments)
        looked.set()
        return found

    monkeypatch.setattr(Store, "drops", noted)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(assert_dropped, store, name, range(2, 4), start=0, end=10)
        assert looked.wait(60)
        drop(segment(name, 2, 4))
        waiting.result()


def test_another_attempt_can_fill_a_dropped_range(write, drop, store, name):
    drop(segment(name, 2, 8))
    write(batch(name, A[:2]), batch(name, A[2:4], 2, attempt=1), batch(name, A[8:], 8), records=[record(name, 10)])
    assert_dropped(store, name, range(4, 8))
    write(batch(name, A[4:8], 4, attempt=1))
    assert_same_bits(store.read(name, HOOK, 0), A)


def test_a_read_waits_for_the_next_attempt_to_fill_a_drop(write, drop, store, name, monkeypatch):
    drop(segment(name, 2, 8))
    write(batch(name, A[:2]), batch(name, A[8:], 8, attempt=1), records=[record(name, 10, attempt_ends=[8])])
    with pytest.raises(NotFoundError, match="dropped them"):
        store.read(name, HOOK, 0)

    looked, first_in = threading.Event(), dropped_ranges.first_in
    monkeypatch.setattr(dropped_ranges, "first_in", lambda *args, **options: looked.set() or first_in(*args, **options))
    with ThreadPoolExecutor() as pool:
        read = pool.submit(store.read, name, HOOK, 0, wait=60)
        assert looked.wait(60)
        write(batch(name, A[2:8], 2, attempt=1))
        assert_same_bits(read.result(), A)


def test_the_last_attempts_drop_ends_the_wait(write, drop, store, name):
    drop(segment(name, 2, 8), segment(name, 5, 7, attempt=1))
    write(records=[record(name, 10, attempt_ends=[8])])
    assert_dropped(store, name, range(5, 7))


def test_one_shards_drop_fails_the_read(write, drop, store, name):
    write(batch(name, A, shard_rank=0, shard_count=2, shard_axis=1), records=[record(name, 10)])
    drop(segment(name, 3, 5))
    assert_dropped(store, name, range(3, 5))


def test_a_drop_past_its_attempts_end_is_passed_over(write, drop, store, name):
    write(records=[record(name, 10, attempt_ends=[4])])
    drop(segment(name, 3, 6), segment(name, 7, 8), segment(name, 9, 10, attempt=1))
    assert store.request(name).dropped == [range(3, 4), range(9, 10)]
    with pytest.raises(NotFoundError, match="the tail"):
        store.read(name, HOOK, 0, start=4, end=9)


def test_drops_in_a_shared_prefix_count(write, drop, store, name):
    owner = f"{name}'\\"
    write(
        batch(owner, A[:2]), batch(name, A[4:], 4), records=[record(name, 10, shared=[{"request_id": owner, "end": 4}])]
    )
    drop(segment(owner, 2, 7))
    assert store.request(name).dropped == [range(2, 4)]
    assert_dropped(store, name, range(2, 4))


def test_past_the_limit_the_last_range_spans_the_rest(write, drop, store, name, monkeypatch):
    monkeypatch.setattr(dropped_ranges, "MAX_RANGES_PER_RECORD", 2)
    write(records=[record(name, 10)])
    drop(*(segment(name, at, at + 1) for at in (0, 2, 4, 6)))
    assert store.request(name).dropped == [range(1), range(2, 7)]


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        ([segment("", 0, 1)], "drops[1].request_id"),
        ([segment("bad", 0, 1, time=None)], "drops[1].request_time"),
        ([segment("bad", -1, 1)], "drops[1].start"),
        ([segment("bad", 2, 1)], "drops[1].end"),
        ([segment("bad", 0, 1, time=Timestamp(seconds=86_400 * day)) for day in range(32)], "drops"),
        ([segment("bad", 0, 1)] * 50, "drops"),
    ],
)
def test_a_refusal_names_the_field_and_stores_nothing(drop, sql, name, monkeypatch, bad, field):
    monkeypatch.setattr(commits, "MAX_ROWS_PER_CALL", 50)
    with pytest.raises(InvalidRequestError) as refusal:
        drop(segment(name, 0, 1), *bad)
    assert refusal.value.field == field
    assert sql.command(f"SELECT count() FROM drops WHERE request_id = '{name}'") == 0


def test_a_record_cannot_bring_its_own(write, name):
    with pytest.raises(InvalidRequestError, match=r"records\[0\]\.dropped.*output only"):
        write(records=[record(name, 10, dropped=[{"end": 1}])])
