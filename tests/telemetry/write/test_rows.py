"""The sender's encoding, as protobuf's own parser reads it."""

import zlib

import ml_dtypes
import numpy as np
import pytest

from rolltap._wire.rows import Rows, Shard, encode
from rolltap._wire.tensors import from_tensor
from rolltap.v1.telemetry_pb2 import ATTENTION_PATTERN, ATTENTION_SCORES, WriteRequest
from tests.telemetry.messages import HOOK, TIME, assert_same_bits, batch, values


def parsed(rows, max_bytes=1 << 22):
    batches = []
    for message in encode(rows, max_bytes):
        data = b"".join(message.buffers)
        assert len(data) == message.size
        batches += WriteRequest.FromString(data).batches
    return batches


@pytest.mark.parametrize(
    "array",
    [
        *(values(3, width) for width in (0, 1, 10, 11, 1366, 200_000)),  # lengths of one to four bytes
        values(3, 4, 5).astype(ml_dtypes.bfloat16),
        values(6, 8).T[::2],
        np.arange(3, dtype=np.int64),
    ],
)
def test_a_message_is_what_protobuf_would_make(array):
    expected = batch("r", array, 7, attempt=2)
    expected.tensors[0].checksum = zlib.crc32(array.tobytes())
    assert parsed(Rows("m", "r", 2, TIME, 7, {(HOOK, 0): [array[:1], array[:0], array[1:]]})) == [expected]


def test_large_rows_are_cut_across_pieces_and_not_copied():
    array = values(10, 4)
    rows = Rows("m", "r", 0, TIME, 5, {(HOOK, None): [array[:1], array[1:8], array[8:]]}, shard=Shard(1, 2))
    batches = parsed(rows, 3 * array[0].nbytes)
    assert [(each.segments[0].start, each.segments[0].end) for each in batches] == [(5, 8), (8, 11), (11, 14), (14, 15)]
    assert {(each.shard_rank, each.shard_count, each.tensors[0].shard_axis) for each in batches} == {(1, 2, 1)}
    assert_same_bits(np.concatenate([from_tensor(each.tensors[0].tensor) for each in batches]), array)
    assert all(np.shares_memory(message.buffers[-1], array) for message in encode(rows, 3 * array[0].nbytes))


def test_a_hooks_small_tensors_share_a_batch_up_to_half_a_message():
    tensors = {(hook, layer): [values(2, 125, seed=layer)] for hook in (HOOK, "z") for layer in range(4)}
    batches = parsed(Rows("m", "r", 0, TIME, 5, tensors), 7000)
    assert [len(each.tensors) for each in batches] == [3, 1, 3, 1]
    assert {(segment.start, segment.end) for each in batches for segment in each.segments} == {(5, 7)}
    sent = {(tensor.hook, tensor.layer): tensor for each in batches for tensor in each.tensors}
    for key, [array] in tensors.items():
        assert_same_bits(from_tensor(sent[key].tensor), array)
        assert sent[key].checksum == zlib.crc32(array.tobytes())


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows_per_message", [1, 3, 8])
@pytest.mark.parametrize(
    ("hook", "kind", "later"), [("attn_pattern", ATTENTION_PATTERN, 0), ("attn_scores", ATTENTION_SCORES, -np.inf)]
)
def test_attention_has_the_keys_up_to_the_end_of_each_message(hook, kind, later, rows_per_message, dtype):
    square = np.where(np.tri(12, dtype=bool)[:, None], values(12, 2, 12), later).astype(dtype)
    pieces = [square[start:end, :, 2:end] for start, end in [(4, 9), (9, 10), (10, 12)]]
    rows = Rows("m", "r", 0, TIME, 4, {(hook, 0): pieces}, key_start=2)
    batches = parsed(rows, rows_per_message * pieces[-1][0].nbytes)
    assert [each.segments[0].start for each in batches] == [*range(4, 12, rows_per_message)]
    for each in batches:
        (segment,), (tensor,) = each.segments, each.tensors
        assert (segment.key_start, tensor.attention, tensor.checksum) == (2, kind, zlib.crc32(tensor.tensor.data))
        assert_same_bits(from_tensor(tensor.tensor), square[segment.start : segment.end, :, 2 : segment.end])


@pytest.mark.parametrize(
    ("hook", "pieces", "problem"),
    [
        (HOOK, [values(1, 2), values(1, 3)], r"position 2 has rows of float32 \[3\], not float32 \[2\]"),
        ("attn_pattern", [values(2, 4, 2), values(1, 4, 2)], r"position 3 .* \[4, 2\], not float32 \[4, 3\]"),
        ("attn_pattern", [values(2, 2)], r"\[2\], not float32 \[2, 2\]"),
        ("attn_pattern", [values(2)], r"\[\], not float32"),
    ],
)
def test_pieces_that_do_not_fit_are_refused(hook, pieces, problem):
    with pytest.raises(ValueError, match=problem):
        parsed(Rows("m", "r", 0, TIME, 0, {(hook, 0): pieces}))
