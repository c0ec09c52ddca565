"""Attention: narrowed on both axes at ingest, and read back square."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from rolltap._wire.channels import MIB
from rolltap._wire.tensors import to_tensor
from rolltap.client import InvalidRequestError, NotFoundError, RolltapError
from rolltap.telemetry.tables import attention
from rolltap.v1.telemetry_pb2 import (
    ATTENTION_PATTERN,
    ATTENTION_SCORES,
    ActivationBatch,
    HookTensor,
    ReadRequest,
    Segment,
)
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, segment, values


def square(positions, heads=4, later=0.0, seed=0):
    """[heads, queries, keys], as a model makes it."""
    array = values(heads, positions, positions, seed=seed)
    for query in range(positions):
        array[:, query, query + 1 :] = later
    return array


def rows(request_id, whole, start, end, key_start=0, kind=ATTENTION_PATTERN, **fields):
    message = batch(request_id, whole[:, start:end, key_start:end].swapaxes(0, 1), start, **fields)
    message.segments[0].key_start, message.tensors[0].attention = key_start, kind
    return message


A, B = square(10), square(10, seed=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("kind", "later"), [(ATTENTION_PATTERN, 0), (ATTENTION_SCORES, -np.inf)])
def test_prefill_and_decode_steps_read_back_square_in_any_window(write, store, name, dtype, kind, later):
    # Whatever the producer has for later keys, they read the same on both sides of a cut.
    sent, whole = square(10, later=-9).astype(dtype), square(10, later=later).astype(dtype)
    steps = [rows(name, sent, start, end, kind=kind) for start, end in [(0, 6), (6, 7), (7, 10)]]
    write(*steps, records=[record(name, 10)])
    assert_same_bits(store.read(name, HOOK, 0), whole)
    for start, end in [(2, 8), (0, 1), (6, 7), (0, 0), (10, 10)]:
        assert_same_bits(store.read(name, HOOK, 0, start=start, end=end), whole[:, start:end, start:end])


@pytest.mark.parametrize("padded", [False, True])
def test_padding_is_dropped_on_both_axes(write, store, stub, sql, name, padded):
    array = np.full((3, 5, 4, 12), np.nan, np.float32)
    array[0, 2:, :, 2:5] = A[:, :3, :3].swapaxes(0, 1)
    array[2, :4, :, 1:7] = B[:, 6:, 4:].swapaxes(0, 1)
    segments = [segment(f"{name}a", 0, 3), segment(f"{name}done", 50, 50), segment(f"{name}b", 6, 10)]
    segments[0].left_padding, segments[0].key_padding = 2 * padded, 2
    segments[2].key_start, segments[2].key_padding = 4, 1
    tensor = to_tensor(array if padded else np.concatenate([array[0, 2:], array[2, :4]]))
    tensors = [HookTensor(hook=HOOK, layer=0, tensor=tensor, attention=ATTENTION_PATTERN)]
    write(ActivationBatch(segments=segments, tensors=tensors, padded=padded), rows(f"{name}b", B, 4, 6, key_start=4))
    assert_same_bits(store.read(f"{name}a", HOOK, 0, start=0, end=3), A[:, :3, :3])
    assert_same_bits(store.read(f"{name}b", HOOK, 0, start=4, end=10), B[:, 4:, 4:])
    stored = sql.query(f"SELECT shape FROM activations WHERE request_id LIKE '{name}%' ORDER BY token_start")
    assert stored.result_columns[0] == [[3, 4, 3], [2, 4, 2], [4, 4, 6]]
    first, *_ = stub.Read(ReadRequest(request_id=f"{name}a", hook=HOOK, layer=0, start=0, end=3))
    assert (first.shape, first.attention) == ([3, 4, 3], ATTENTION_PATTERN)


def test_a_long_segment_is_cut_near_one_mib_whatever_its_padding(write, store, sql, name):
    whole = square(700)
    again = rows(name, whole, 0, 700)
    again.tensors[0].tensor.CopyFrom(to_tensor(np.pad(whole.swapaxes(0, 1), [(0, 0), (0, 0), (30, 50)])))
    again.segments[0].key_padding = 30
    write(rows(name, whole, 0, 700))
    write(again)
    assert_same_bits(store.read(name, HOOK, 0, start=0, end=700), whole)
    query = f"SELECT token_start, token_end, length(payload) FROM activations FINAL WHERE request_id = '{name}'"
    starts, ends, sizes = zip(*sorted(sql.query(query).result_rows), strict=True)
    assert starts[1:] == ends[:-1]
    assert all(0.98 * MIB < size <= MIB for size in sizes[:-1])
    assert sum(sizes) < 0.65 * whole.nbytes


def test_widening_holds_only_a_few_queries_at_a_time():
    block = square(256).swapaxes(0, 1)
    tracemalloc.start()
    try:
        total = sum(wide.nbytes for wide in attention.widen(block, ATTENTION_PATTERN, 32_768, MIB))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert total == 128 * MIB
    assert peak < 16 * MIB


def test_a_window_needs_all_of_its_keys(write, store, name):
    write(rows(name, A, 0, 6), rows(name, A, 6, 10, key_start=4))
    assert_same_bits(store.read(name, HOOK, 0, start=4, end=10), A[:, 4:, 4:])
    with pytest.raises(NotFoundError, match=r"\[6, 10\) are missing \(their keys begin at 4") as failure:
        store.read(name, HOOK, 0, start=3, end=10)
    assert failure.value.reason == "MISSING_ROWS"
    write(rows(name, B, 5, 10, attempt=1))
    assert_same_bits(store.read(name, HOOK, 0, start=0, end=10), np.concatenate([A[:, :6], B[:, 6:]], 1))


def test_shards_that_are_cut_differently_are_joined_by_head(write, store, name):
    def shard(rank, heads, start, end, key_start=0):
        return rows(name, A[heads], start, end, key_start, shard_rank=rank, shard_count=2, shard_axis=1)

    write(shard(0, slice(3), 0, 10), shard(1, slice(3, 4), 2, 5, key_start=2))
    with pytest.raises(NotFoundError, match=r"\[5, 10\).*no shard 1 of 2"):
        store.read(name, HOOK, 0, start=2, end=10)
    write(shard(1, slice(3, 4), 5, 10, key_start=1))
    assert_same_bits(store.read(name, HOOK, 0, start=2, end=10), A[:, 2:, 2:])


def test_shared_rows_and_attempts_end_in_mid_row(write, store, name):
    stored = record(name, 10, shared=[{"request_id": f"{name}p", "end": 3}], attempt_ends=[6])
    write(rows(f"{name}p", B, 0, 8), rows(name, A, 3, 9), rows(name, B, 5, 10, attempt=1), records=[stored])
    assert_same_bits(store.read(name, HOOK, 0), np.concatenate([B[:, :3], A[:, 3:6], B[:, 6:]], 1))


def test_copies_of_different_widths_must_agree(write, store, name):
    write(rows(name, A, 0, 6), rows(name, A, 4, 10, key_start=2))
    assert_same_bits(store.read(name, HOOK, 0, start=2, end=10), A[:, 2:, 2:])
    other = A.copy()
    other[1, 7, 3] += 1
    write(rows(name, other, 7, 8))
    with pytest.raises(RolltapError, match=r"\[7, 8\) were written twice"):
        store.read(name, HOOK, 0, start=2, end=10)


@pytest.mark.parametrize(("whole", "kind"), [(A, ATTENTION_SCORES), (A, 0), (A[:2], ATTENTION_PATTERN)])
def test_a_series_has_one_kind_and_one_number_of_heads(write, store, name, whole, kind):
    write(rows(name, A, 0, 6), rows(name, whole, 6, 10, kind=kind))
    with pytest.raises(RolltapError, match=r"earlier ones are float32 \[4\] of ATTENTION_PATTERN"):
        store.read(name, HOOK, 0, start=0, end=10)


@pytest.mark.parametrize(
    ("array", "keys", "shard_axis", "field", "said"),
    [
        (values(2, 6), {}, None, "tensors[0].tensor.shape", r"must be \[heads, keys\]"),
        (values(2, 1, 4, 6), {}, None, "tensors[0].tensor.shape", r"must be \[heads, keys\]"),
        (np.empty((2, 0, 6), np.float32), {}, None, "tensors[0].tensor.shape", "at least one head"),
        (values(2, 4, 5), {}, None, "tensors[0].tensor.shape", r"too few key columns for segments\[0\]"),
        (values(2, 4, 6), {"key_padding": 1}, None, "tensors[0].tensor.shape", "1 of padding"),
        (values(2, 4, 6), {"key_start": 5}, None, "segments[0].key_start", "from 0 to start, 4"),
        (values(2, 4, 9), {"key_start": -1}, None, "segments[0].key_start", "not -1"),
        (values(2, 4, 6), {}, 2, "tensors[0].shard_axis", "by head"),
        (values(2, 4, 6).view(np.int32), {}, None, "tensors[0].tensor.dtype", "floating-point"),
    ],
)
def test_a_refusal_has_an_index_and_a_reason(write, name, array, keys, shard_axis, field, said):
    bad = batch(name, array, 4, shard_axis=shard_axis)
    bad.tensors[0].attention = ATTENTION_PATTERN
    bad.segments[0].MergeFrom(Segment(**keys))
    with pytest.raises(InvalidRequestError, match=said) as refusal:
        write(rows(name, A, 0, 4), bad)
    assert refusal.value.field == f"batches[1].{field}"
