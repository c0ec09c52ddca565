"""Padded batches and checksums."""

import zlib

import pytest

from rolltap._wire.tensors import to_tensor
from rolltap.client import InvalidRequestError, NotFoundError
from rolltap.v1.telemetry_pb2 import ActivationBatch, HookTensor
from tests.telemetry.messages import HOOK, assert_same_bits, batch, segment, values


def padded(array, *rows, **fields):
    """Each row is a request id, a range and its left padding."""
    tensor = HookTensor(hook=HOOK, layer=0, tensor=to_tensor(array), shard_axis=1 if fields else None)
    message = ActivationBatch(padded=True, tensors=[tensor], **fields)
    for request_id, start, end, left_padding in rows:
        message.segments.append(segment(request_id, start, end))
        message.segments[-1].left_padding = left_padding
    return message


def test_padding_on_either_side_is_dropped_and_an_empty_range_is_skipped(write, store, sql, name):
    array = values(4, 5, 3)
    write(padded(array, (f"{name}a", 0, 5, 0), (f"{name}b", 0, 2, 3), (f"{name}c", 4, 4, 0), (f"{name}d", 7, 10, 0)))
    assert_same_bits(store.read(f"{name}a", HOOK, 0, start=0, end=5), array[0])
    assert_same_bits(store.read(f"{name}b", HOOK, 0, start=0, end=2), array[1, 3:])
    assert_same_bits(store.read(f"{name}d", HOOK, 0, start=7, end=10), array[3, :3])
    assert sql.command(f"SELECT sum(token_end - token_start) FROM activations WHERE request_id LIKE '{name}%'") == 10


def test_long_padded_shards_are_split_and_joined(write, store, name):
    whole = values(2, 600, 2048)
    rows = (f"{name}a", 0, 600, 0), (f"{name}b", 0, 590, 10)
    for rank in range(2):
        write(padded(whole[:, :, 1024 * rank : 1024 * (rank + 1)], *rows, shard_rank=rank, shard_count=2))
    assert_same_bits(store.read(f"{name}b", HOOK, 0, start=0, end=590), whole[1, 10:])


@pytest.mark.parametrize(
    ("shape", "left_padding", "said"), [((2, 4, 3), 0, "1 segments"), ((1,), 0, "width"), ((1, 4, 3), 2, "too narrow")]
)
def test_a_shape_that_does_not_fit_its_segments_is_named(write, name, shape, left_padding, said):
    with pytest.raises(InvalidRequestError, match=said) as caught:
        write(batch(name, values(1, 3)), padded(values(*shape), (name, 1, 4, left_padding)))
    assert caught.value.field == "batches[1].tensors[0].tensor.shape"


def test_padding_in_a_packed_batch_is_refused(write, name):
    message = batch(name, values(2, 3))
    message.segments[0].left_padding = 1
    with pytest.raises(InvalidRequestError, match=r"segments\[0\]\.left_padding"):
        write(message)


def test_data_that_does_not_match_its_checksum_is_not_stored(write, store, name):
    array = values(2, 3)
    message = batch(name, array)
    message.tensors[0].checksum = zlib.crc32(array.tobytes()) ^ 1
    with pytest.raises(InvalidRequestError, match=r"tensors\[0\]\.checksum"):
        write(message)
    with pytest.raises(NotFoundError):
        store.read(name, HOOK, 0, start=0, end=2)
    message.tensors[0].checksum ^= 1
    write(message)
    assert_same_bits(store.read(name, HOOK, 0, start=0, end=2), array)
