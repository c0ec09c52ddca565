from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.tensors import to_tensor
from rolltap.client import DeadlineError, InvalidRequestError, NotFoundError, RolltapError
from rolltap.telemetry.clickhouse import store as queries
from rolltap.telemetry.read import series
from rolltap.telemetry.tables import activations
from rolltap.telemetry.tracking import arrivals
from rolltap.v1.telemetry_pb2 import ActivationBatch, GetRequestRequest, HookTensor, Series
from tests.support.services import eventually
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, segment, values

A, B = values(10, 6), values(10, 6, seed=1)


def failure_of(store, name, **window):
    with pytest.raises(RolltapError) as failure:
        store.read(name, HOOK, 0, **window)
    return failure.value


def assert_missing(failure, start, end, why):
    assert (failure.reason, failure.metadata) == ("MISSING_ROWS", {"start": str(start), "end": str(end)})
    assert f"[{start}, {end})" in str(failure)
    assert why in str(failure)


def test_rows_in_any_order_and_windows(write, store, name):
    write(batch(name, A[7:], 7), batch(name, A[:3]))
    write(batch(name, A[3:7], 3), records=[record(name, 9)])
    assert_same_bits(store.read(name, HOOK, 0), A[:9])
    for start, end in [(2, 8), (None, 4), (4, None), (np.int64(4), 5), (0, 0), (9, None)]:
        assert_same_bits(store.read(name, HOOK, 0, start=start, end=end), A[:9][start:end])


def test_many_small_rows_take_several_pages(write, store, name, monkeypatch):
    array = values(2500, 2)
    segments = [segment(name, at, at + 1) for at in range(2500)]
    write(ActivationBatch(segments=segments, tensors=[HookTensor(hook=HOOK, layer=0, tensor=to_tensor(array))]))
    assert_same_bits(store.read(name, HOOK, 0, start=0, end=2500), array)
    monkeypatch.setattr(series, "MAX_ROWS_PER_READ", 2499)
    assert "read a smaller one" in str(failure_of(store, name, start=0, end=2500))


def test_a_gap_and_a_missing_tail_are_named(write, store, name):
    write(batch(name, A[:2]), batch(name, A[3:4], 3), records=[record(name, 7)])
    assert_missing(failure_of(store, name), 2, 3, "a gap")
    write(batch(name, A[2:3], 2))
    assert_missing(failure_of(store, name, wait=0.05), 4, 7, "the tail")


def test_a_gap_is_never_closed_up(write, store, name):
    write(batch(name, A[:2]), batch(name, A[3:4], 3))
    assert_missing(failure_of(store, name, start=0, end=4), 2, 3, "a gap")
    write(records=[record(name, 4)])
    assert_missing(failure_of(store, name), 2, 3, "a gap")


def test_a_tail_is_one_range_despite_rows_past_their_attempts_end(write, store, name):
    write(batch(name, A[:4]), batch(name, A[6:8], 6), records=[record(name, 10, attempt_ends=[4])])
    assert_missing(failure_of(store, name), 4, 10, "the tail")


def test_what_the_record_rules_out_fails_without_waiting(write, store, name):
    listed = [Series(hook=HOOK, layers=[0, 4], start=3, end=6), Series(hook="empty")]
    write(batch(name, A), records=[record(name, 10, series=listed)])
    assert_same_bits(store.read(name, HOOK, 0), A[3:6])
    for start, end, missing in [(1, 5, (1, 3)), (4, 8, (6, 8)), (7, 9, (7, 9)), (0, 2, (0, 2)), (8, None, (6, 8))]:
        assert_missing(failure_of(store, name, start=start, end=end, wait=3600), *missing, "covers [3, 6)")
    for hook, layer in [(HOOK, 1), (HOOK, None), ("mlp_out", 0)]:
        with pytest.raises(NotFoundError, match=r"not captured.*'resid_post' on layers \[0, 4\]; 'empty' without"):
            store.read(name, hook, layer, wait=3600)
    with pytest.raises(NotFoundError, match="has no positions"):
        store.read(name, "empty", wait=3600)


def test_without_a_record_only_a_window_can_be_read(write, store, name):
    write(batch(name, A))
    assert "no record" in str(failure_of(store, name, start=0))
    assert_same_bits(store.read(name, HOOK, 0, start=1, end=10), A[1:])


def test_the_earliest_attempt_wins(write, store, name):
    write(batch(name, B, attempt=1), batch(name, A[:3]), batch(name, A[5:6], 5), records=[record(name, 10)])
    assert_same_bits(store.read(name, HOOK, 0), np.concatenate([A[:3], B[3:5], A[5:6], B[6:]]))


def test_shards_are_joined_and_a_missing_one_is_named(write, store, sql, name):
    def shard(rank, array, start=0):
        return batch(name, array, start, shard_rank=rank, shard_count=2, shard_axis=1)

    write(shard(0, A[:6, :4]), shard(0, A[6:, :4], 6), shard(1, A[:3, 4:]), records=[record(name, 10)])
    assert_missing(failure_of(store, name), 3, 10, "no shard 1 of 2")
    write(batch(name, B, attempt=1))
    assert_same_bits(store.read(name, HOOK, 0), np.concatenate([A[:3], B[3:]]))
    write(shard(1, A[3:, 4:], 3))
    assert_same_bits(store.read(name, HOOK, 0), A)
    query = f"SELECT shard_rank, token_start FROM activations WHERE request_id = '{name}' AND attempt = 0"
    assert sorted(sql.query(query).result_rows) == [(0, 0), (0, 6), (1, 0), (1, 3)]


def test_shared_rows_are_followed(write, store, name):
    shared = [{"request_id": f"{name}p", "end": 4}, {"request_id": f"{name}q", "start": 2, "end": 6}]
    write(batch(f"{name}p", A), batch(name, B[6:], 6), records=[record(name, 10, shared=shared)])
    assert_missing(failure_of(store, name), 4, 6, f"{name}q")
    write(batch(f"{name}q", -A, time=Timestamp(seconds=5)))
    expected = np.concatenate([A[:4], -A[4:6], B[6:]])
    assert_same_bits(store.read(name, HOOK, 0), expected)
    for start, end in [(3, 7), (0, 2), (4, 6), (7, 9)]:
        assert_same_bits(store.read(name, HOOK, 0, start=start, end=end), expected[start:end])


def test_an_overlap_that_agrees_is_harmless(write, store, name):
    write(batch(name, A[:6]), batch(name, A[4:], 4), batch(name, A[5:7], 5), records=[record(name, 10)])
    assert_same_bits(store.read(name, HOOK, 0), A)


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        ({"array": B[4:], "start": 4}, "[4, 6) were written twice"),
        ({"array": A[6:, :2], "start": 6}, "are float32 [2], but earlier ones are float32 [6]"),
        ({"array": A[6:].view(np.int32), "start": 6}, "are int32 [6]"),
        ({"array": A, "shard_rank": 1, "shard_count": 2, "shard_axis": 1}, "different shard counts"),
    ],
)
def test_contradictions_are_named(write, store, name, second, problem):
    write(batch(name, A[:6]), batch(name, **second))
    failure = failure_of(store, name, start=0, end=10, wait=3600)
    assert failure.reason == "CORRUPT_ROWS"
    assert problem in str(failure)


def test_rows_must_fit_their_record_and_their_other_shards(write, store, sql, name):
    write(batch(name, A), batch(f"{name}t", A), records=[record(name, 10)])
    sql.command(
        "INSERT INTO activations SELECT * REPLACE (request_time + 1 AS request_time, 1 AS attempt) "
        f"FROM activations WHERE request_id LIKE '{name}%'"
    )
    assert "another request time" in str(failure_of(store, name))
    assert "different request times" in str(failure_of(store, f"{name}t", start=0, end=10))
    shards = enumerate([values(2, 2, 3), values(2, 2, 4)])
    write(*(batch(f"{name}s", array, shard_rank=rank, shard_count=2, shard_axis=1) for rank, array in shards))
    assert "do not fit together" in str(failure_of(store, f"{name}s", start=0, end=2))


def test_a_damaged_payload_fails_its_checksum(write, store, sql, name):
    write(batch(name, A), records=[record(name, 10)])
    sql.command(
        "INSERT INTO activations SELECT * REPLACE (reverse(payload) AS payload) "
        f"FROM activations WHERE request_id = '{name}'"
    )
    failure = failure_of(store, name)
    assert failure.reason == "CORRUPT_ROWS"
    assert "checksum" in str(failure)


def test_a_commit_wakes_those_who_wait(write, store, name, monkeypatch):
    monkeypatch.setattr(arrivals, "POLL_INTERVAL", 3600)
    with ThreadPoolExecutor() as threads:
        tensor = threads.submit(store.read, name, HOOK, 0, wait=3600, timeout=60)
        stored = threads.submit(store.request, name, wait=3600, timeout=60)
        write(batch(name, A[4:], 4))
        write(records=[record(name, 10, shared=[{"request_id": f"{name}p", "end": 4}])])
        assert stored.result().request_id == name
        assert not tensor.done()
        write(batch(f"{name}p", A[:4]))
        assert_same_bits(tensor.result(), A)


def test_waiting_also_finds_what_another_process_wrote(store, sql, name, monkeypatch):
    monkeypatch.setattr(arrivals, "POLL_INTERVAL", 0.02)
    with ThreadPoolExecutor() as threads:
        tensor = threads.submit(store.read, name, HOOK, 0, start=0, end=10, wait=3600, timeout=60)
        with pytest.raises(DeadlineError):
            store.request(name, wait=3600, timeout=0.2)
        sql.raw_insert(
            "activations",
            activations.COLUMNS,
            b"".join(activations.pieces(activations.encode(batch(name, A), "", {}))),
            fmt="RowBinary",
        )
        assert_same_bits(tensor.result(), A)


def test_reads_are_limited_and_a_cancelled_one_frees_its_place(stub, store, name):
    def answer():
        with pytest.raises(grpc.RpcError) as failure:
            list(stub.GetRequest(GetRequestRequest(request_id=name)))
        return failure.value.details()

    waiting = []

    def refused():
        waiting.append(stub.GetRequest(GetRequestRequest(request_id=name, wait_seconds=3600)))
        return "--max-reads (4)" in answer()

    eventually(refused)
    assert isinstance(failure_of(store, name), NotFoundError)  # another caller is not locked out
    for call in waiting:
        call.cancel()
    eventually(lambda: "there is no record" in answer())


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"request_id": ""}, "request_id"),
        ({"hook": "h" * 257}, "hook"),
        ({"layer": -1}, "layer"),
        ({"layer": "0"}, "layer"),
        ({"start": -1}, "start"),
        ({"end": -1}, "end"),
        ({"start": 2, "end": 1}, "end"),
        ({"wait": float("nan")}, "wait_seconds"),
        ({"wait": 3601}, "wait_seconds"),
    ],
)
def test_a_bad_read_names_its_field(store, change, field):
    with pytest.raises(InvalidRequestError) as refusal:
        store.read(**{"request_id": "r", "hook": HOOK, "layer": 0} | change)
    assert refusal.value.field == field


@pytest.mark.one_server
def test_a_lookup_by_id_reads_a_sliver_of_the_table(sql):
    ids = "hex(sipHash64(number))"
    sql.command(f"INSERT INTO requests (request_id) SELECT {ids} FROM numbers(100000)")
    sql.command(f"INSERT INTO activations (request_id, hook, token_end) SELECT {ids}, 'h', 1 FROM numbers(100000)")
    parameters = {"request_id": sql.command("SELECT hex(sipHash64(toUInt64(7))) || ''"), "hook": "h", "layer": 0}
    parameters |= {"start": 0, "end": 1, "limit": 10, "first": 0, "last": 0, "keys": [(0, 1, 0, 0)]}
    by_id_alone = "SELECT hook FROM activations FINAL WHERE request_id = {request_id:String}"
    for query in (queries.ROWS_QUERY, queries.PAYLOADS_QUERY, queries.HEADER_QUERY, queries.RECORD_QUERY, by_id_alone):
        assert sql.query(query, parameters).row_count == 1
        assert 0 < sql.query(f"EXPLAIN ESTIMATE {query}", parameters).first_item["rows"] < 10_000
