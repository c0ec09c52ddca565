import asyncio
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from clickhouse_connect.driver.exceptions import DatabaseError
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.tensors import DATA_TYPES, from_tensor, to_tensor
from rolltap.client import InvalidRequestError, NotFoundError, UnavailableError
from rolltap.telemetry.clickhouse.insert_files import InsertFiles
from rolltap.telemetry.clickhouse.store import Store
from rolltap.v1 import generation_pb2
from rolltap.v1.telemetry_pb2 import (
    ActivationBatch,
    GetRequestRequest,
    HookTensor,
    ReadRequest,
    Series,
    WeightSpan,
    WriteRequest,
)
from tests.support.services import eventually
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, segment, values


@pytest.mark.parametrize("dtype", DATA_TYPES, ids=str)
def test_every_dtype_comes_back_bit_for_bit(write, store, name, dtype):
    array = np.random.default_rng(0).integers(0, 256, (50, 3, 40 * dtype.itemsize), np.uint8).view(dtype)
    if "float" in dtype.name:
        array[0, 0, :4] = [np.nan, -np.inf, np.inf, -0.0]
    write(batch(name, array), records=[record(name, 50)])
    stored = store.read(name, HOOK, 0)
    assert_same_bits(stored, array)
    assert stored.flags.writeable


@pytest.mark.parametrize("shape", [(3,), (3, 0), (2, 300_000)])
def test_odd_shapes_without_a_layer(write, store, name, shape):
    write(batch(name, values(*shape), layer=None), records=[record(name, shape[0], layers=[])])
    assert_same_bits(store.read(name, HOOK), values(*shape))


def test_a_batch_is_cut_by_request(write, store, sql, name):
    layers = [values(9, 4, seed=layer) for layer in range(2)]
    segments = [segment(f"{name}a", 0, 5), segment(f"{name}b", 2, 2), segment(f"{name}c", 7, 10)]
    tensors = [HookTensor(hook=HOOK, layer=layer, tensor=to_tensor(array)) for layer, array in enumerate(layers)]
    write(ActivationBatch(segments=[*segments, segment(f"{name}a", 5, 6)], tensors=tensors))
    for layer, array in enumerate(layers):
        assert_same_bits(store.read(f"{name}a", HOOK, layer, start=0, end=6), array[[0, 1, 2, 3, 4, 8]])
        assert_same_bits(store.read(f"{name}c", HOOK, layer, start=7, end=10), array[5:8])
    assert sql.command(f"SELECT count() FROM activations WHERE request_id = '{name}b'") == 0


def test_long_segments_are_split_and_a_resend_is_stored_once(write, store, sql, name):
    array = values(600, 1024)
    for _ in range(2):
        write(batch(name, array), records=[record(name, 600)])
    rows = sql.query(f"SELECT token_start, token_end FROM activations FINAL WHERE request_id = '{name}' ORDER BY 1")
    assert rows.result_rows == [(0, 256), (256, 512), (512, 600)]
    assert sql.command(f"SELECT count() FROM requests FINAL WHERE request_id = '{name}'") == 1
    assert_same_bits(store.read(name, HOOK, 0), array)


def test_a_resend_in_the_same_commit_counts_once(write, store, sql, name):
    rows, first, later = values(3, 4), record(name, 3), record(name, 3, attempt_ends=[3], workers=["a", "b"])
    write(batch(name, rows), batch(name, rows), records=[later, first, first])
    assert_same_bits(store.read(name, HOOK, 0), rows)
    assert list(store.request(name).workers) == ["a", "b"]
    for table in ("activations", "requests"):
        assert sql.command(f"SELECT count() FROM {table} FINAL WHERE request_id = '{name}'") == 1


@pytest.mark.one_server
def test_a_commit_is_synced_before_its_acknowledgement(write, sql, name):
    def syncs():
        events = sql.query("SELECT event, value FROM system.events WHERE event IN ('FileSync', 'DirectorySync')")
        return Counter(dict(events.result_rows))

    before = syncs()
    write(batch(name, values(2, 2)))
    assert set(syncs() - before) == {"FileSync", "DirectorySync"}


def test_a_record_comes_back_and_sql_sees_it(write, store, sql, name):
    logprobs = np.array([0xFF800000, 0x7FA00001, 0xBF000000], np.uint32).view(np.float32)  # -inf, a signalling NaN
    sent = record(
        name,
        4,
        layers=[1, 3],
        shared=[{"request_id": "prefix", "end": 1}],
        prompt_length=2,
        logprobs=to_tensor(logprobs),
        sampling=generation_pb2.Sampling(temperature=0, stop_token_ids=[7]),
        sample_index=5,
        finish_reason=generation_pb2.FINISH_REASON_LENGTH,
        weight_versions=[WeightSpan(version="a", end=1), WeightSpan(version="b", start=1, end=3)],
        workers=["w0", "w1"],
    )
    write(batch(name, values(4, 8), layer=1), records=[sent])

    stored = store.request(name)
    assert (stored.request_id, stored.model, stored.sample_index) == (name, "m", 5)
    assert stored.request_time == datetime(2027, 1, 15, 8, 0, 0, 123456, UTC)
    assert (stored.prompt_token_ids.tolist(), stored.token_ids.tolist()) == ([0, 1], [2, 3, 4])
    assert_same_bits(stored.logprobs, logprobs)
    assert stored.sampling == {"temperature": 0, "stop_token_ids": [7]}
    assert (stored.finish_reason, stored.workers) == ("length", ["w0", "w1"])
    assert stored.weight_versions == [("a", 0, 1), ("b", 1, 3)]
    assert stored.series == {(HOOK, 1): range(4), (HOOK, 3): range(4)}

    *columns, sampling = sql.query(
        "SELECT token_ids, logprobs[3], weight_versions.version, finish_reason, series[1].shared[1].request_id, "
        f"sampling FROM requests WHERE request_id = '{name}'"
    ).first_row
    assert columns == [[0, 1, 2, 3, 4], -0.5, ["a", "b"], "length", "prefix"]
    assert json.loads(sampling) == stored.sampling
    norm, intact = sql.query(
        "SELECT L2Norm(reinterpret(substring(payload, 1, 4 * shape[2]), 'Array(Float32)')), CRC32(payload) = checksum "
        f"FROM activations WHERE request_id = '{name}'"
    ).first_row
    assert norm == pytest.approx(np.linalg.norm(values(4, 8)[0]))
    assert intact


def test_a_stub_with_default_limits_reads_large_things(write, stub, store, name):
    array, logprobs = values(2, 1_200_000), values(700_000)
    sent = record(name, 1_200_000, prompt_length=500_001, logprobs=to_tensor(logprobs))
    write(batch(name, array), records=[sent])

    replies = list(stub.Read(ReadRequest(request_id=name, hook=HOOK, layer=0, end=2)))
    assert (replies[0].dtype, replies[0].shape) == (DATA_TYPES[array.dtype], [2, 1_200_000])
    assert b"".join(reply.data for reply in replies) == array.tobytes()

    parts = [reply.record for reply in stub.GetRequest(GetRequestRequest(request_id=name))]
    assert np.array_equal(np.concatenate([from_tensor(part.token_ids) for part in parts]), np.arange(1_200_001))
    assert_same_bits(store.request(name).logprobs, logprobs)


@pytest.mark.parametrize(
    "text", ["'; DROP TABLE activations; --", "\\N", "a\0b\t\n\r\\", "{hook:String} %s $x$ FORMAT CSV", "é😀" * 42]
)
def test_ids_and_hooks_stay_text(write, store, text):
    write(batch(text, values(2, 2), hook=text), records=[record(text, 2, hook=text, model=text)])
    assert_same_bits(store.read(text, text, 0), values(2, 2))
    assert (store.request(text).model, store.request(text).logprobs) == (text, None)
    with pytest.raises(NotFoundError):
        store.request(text[:-1])


def changed(message, path, value):
    *parents, last = path.replace("[", ".").replace("]", "").split(".")
    target = message
    for part in parents:
        target = target[int(part)] if part.isdigit() else getattr(target, part)
    if value is None:
        target.ClearField(last)
    else:
        setattr(target, last, value)
    return message


def changed_batch(path, value):
    return changed(batch("bad", values(2, 2)), path, value), path


def changed_record(path, value):
    spans, shared = [WeightSpan(end=1)], [{"request_id": "other", "end": 1}]
    return changed(record("bad", 2, weight_versions=spans, shared=shared), path, value), path


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        changed_batch("model", "x" * 4097),
        changed_batch("shard_count", 0),
        changed_batch("shard_rank", 1),
        changed_batch("segments[0].request_id", ""),
        changed_batch("segments[0].request_id", "é" * 129),
        changed_batch("segments[0].request_time", None),
        changed_batch("segments[0].start", -1),
        changed_batch("segments[0].end", -1),
        (changed_batch("segments[0].start", 3)[0], "segments[0].end"),
        (ActivationBatch(tensors=batch("bad", values(2, 2)).tensors), "tensors[0].tensor.shape"),
        changed_batch("tensors[0].checksum", 1),
        changed_batch("tensors[0].attention", 99),
        changed_batch("tensors[0].hook", ""),
        changed_batch("tensors[0].layer", -1),
        changed_batch("tensors[0].shard_axis", 0),
        changed_batch("tensors[0].shard_axis", 2),
        changed_batch("tensors[0].tensor.data", b"short"),
        changed_batch("tensors[0].tensor.dtype", 0),
        changed_batch("tensors[0].tensor.dtype", 99),
        (changed_batch("segments[0].end", 3)[0], "tensors[0].tensor.shape"),
        (changed_batch("shard_count", 2)[0], "tensors[0].shard_axis"),
        (batch("bad", values(2, 2), time=Timestamp(seconds=-1)), "segments[0].request_time"),
        (batch("bad", values(2, 2), time=Timestamp(nanos=-1)), "segments[0].request_time"),
        (batch("bad", values(2, 2), time=Timestamp(seconds=1 << 40)), "segments[0].request_time"),
        (ActivationBatch(tensors=[batch("bad", values(0, 2)).tensors[0]] * 2), "tensors[1]"),
        changed_record("request_id", ""),
        changed_record("request_time", None),
        changed_record("prompt_length", 4),
        changed_record("token_ids.data", b""),
        changed_record("weight_versions[0].start", 1),
        changed_record("series[0].hook", ""),
        changed_record("series[0].end", 4),
        changed_record("series[0].start", -1),
        changed_record("series[0].shared[0].request_id", ""),
        changed_record("series[0].shared[0].end", -1),
        (record("bad", 2, token_ids=to_tensor(np.arange(3))), "token_ids"),
        (record("bad", 2, logprobs=to_tensor(values(2))), "logprobs"),
        (record("bad", 2, weight_versions=[WeightSpan(end=2)]), "weight_versions"),
        (record("bad", 2, layers=[-1]), "series[0].layers"),
        (record("bad", 2, series=[Series(hook="h")] * 2), "series[1]"),
        (record("bad", 2, workers=["w" * (1 << 20)]), ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_and_stores_nothing(write, store, name, bad, field):
    is_batch = isinstance(bad, ActivationBatch)
    good = [batch(name, values(2, 2))], [record(name, 2)]
    with pytest.raises(InvalidRequestError) as refusal:
        write(*good[0], *[bad] * is_batch, records=good[1] + [bad] * (not is_batch))
    assert refusal.value.field == f"{'batches' if is_batch else 'records'}[1].{field}".rstrip(".")
    assert refusal.value.field in str(refusal.value)
    with pytest.raises(NotFoundError):
        store.read(name, HOOK, 0, start=0, end=2)


def test_a_small_call_cannot_grow_without_limit(write):
    tensors = [HookTensor(hook=HOOK, layer=layer, tensor=to_tensor(values(400, 0))) for layer in range(400)]
    with pytest.raises(InvalidRequestError, match="segments times tensors come to 160000"):
        write(ActivationBatch(segments=[segment("bad", at, at + 1) for at in range(400)], tensors=tensors))
    with pytest.raises(InvalidRequestError, match="33 dates"):
        write(*(batch("bad", values(1, 1), time=Timestamp(seconds=86_400 * day)) for day in range(33)))


@pytest.fixture
def gate(monkeypatch):
    """Holds inserts back until it is set, and notes how many calls each had."""
    opened, insert = threading.Event(), Store.insert
    opened.groups = []

    async def held(self, table, columns, pieces):
        if table == "activations":
            opened.groups.append(len(pieces) // 2)  # each call has one row: its head, and its payload
            await asyncio.to_thread(opened.wait)
        await insert(self, table, columns, pieces)

    monkeypatch.setattr(Store, "insert", held)
    yield opened
    opened.set()


def test_calls_share_a_commit_and_a_bad_one_harms_none(stub, write, store, gate, name):
    def call(index):
        return stub.Write.future(WriteRequest(batches=[batch(f"{name}{index}", values(3, 4, seed=index))]))

    calls = [call(0)]
    eventually(lambda: gate.groups)
    calls += [call(index) for index in range(1, 8)]
    with pytest.raises(InvalidRequestError, match="request_id"):
        write(batch("", values(3, 4)))
    assert not any(call.done() for call in calls)
    calls.pop().cancel()
    gate.set()
    for index, call in enumerate(calls):
        call.result()
        assert_same_bits(store.read(f"{name}{index}", HOOK, 0, start=0, end=3), values(3, 4, seed=index))
    assert max(gate.groups) > 1


def test_a_full_queue_names_its_flag(write, gate, name):
    large = batch(name, np.zeros((17, 1 << 18), np.float32))
    with ThreadPoolExecutor() as threads:
        first = threads.submit(write, large)
        eventually(lambda: gate.groups)
        try:
            with pytest.raises(UnavailableError, match=r"--max-queued-mb \(32\)") as refusal:
                write(large)
        finally:
            gate.set()
        first.result()
    assert (refusal.value.reason, refusal.value.retry_after) == ("OVERLOADED", 0.1)
    write(large)


@pytest.mark.embedded
def test_a_failed_insert_gives_its_file_back_and_an_idle_one_does_in_time(sql, tmp_path):
    def held():
        return sum(path.resolve().is_relative_to(tmp_path) for path in Path("/proc/self/fd").glob("*"))

    sql.command("CREATE OR REPLACE TEMPORARY TABLE small (x UInt8, CONSTRAINT c CHECK x < 9)")
    files = InsertFiles(tmp_path)
    for rows in (b"\1\2\3", b"\4"):
        files.insert(sql, "small", ["x"], [rows])
    assert sql.query("SELECT x FROM small ORDER BY x").result_columns == [[1, 2, 3, 4]]
    files.close_idle(3600)
    assert held() == 1
    with pytest.raises(DatabaseError, match="Constraint"):
        files.insert(sql, "small", ["x"], [b"\x09"])
    assert held() == 0
    files.insert(sql, "small", ["x"], [b"\5"])
    files.close_idle(0)
    assert held() == 0


@pytest.mark.one_server
def test_a_failing_database_asks_for_a_resend(write, store, sql, name):
    sql.command("RENAME TABLE requests TO away")
    try:
        with pytest.raises(UnavailableError) as failure:
            write(batch(name, values(2, 2)), records=[record(name, 2)])
    finally:
        sql.command("RENAME TABLE away TO requests")
    assert (failure.value.reason, failure.value.retry_after) == ("STORE_UNAVAILABLE", 1)
    write(batch(name, values(2, 2)), records=[record(name, 2)])
    assert_same_bits(store.read(name, HOOK, 0), values(2, 2))
