"""Tensors against `struct`, and the hand-made frames against protobuf's own parser."""

import math
import struct
from itertools import product

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from rolltap._wire.chunks import Chunk
from rolltap._wire.codec.replies import chunk_field
from rolltap._wire.codec.worker_steps import pack_step, unpack_step
from rolltap._wire.errors import InvalidRequestError
from rolltap._wire.output_arrays import ARRAYS
from rolltap._wire.tensors import DTYPES, from_tensor, to_tensor
from rolltap.v1.generation_pb2 import GenerateResponse
from rolltap.v1.tensor_pb2 import DataType, Tensor
from rolltap.v1.worker_pb2 import ServeResponse
from tests.support.fuzzing import damaged

CODES = {"FLOAT32": "f", "FLOAT16": "e", "BFLOAT16": "H", "FLOAT64": "d", "INT32": "i", "INT64": "q"}
SIZES = {DataType.Value(f"DATA_TYPE_{name}"): struct.calcsize(code) for name, code in CODES.items()}


@st.composite
def arrays(draw, dtype, min_axes=0):
    """Any bits, NaN payloads too, in any order in memory."""
    shape = draw(st.lists(st.integers(0, 4), min_size=min_axes, max_size=3))
    size = math.prod(shape) * dtype.itemsize
    array = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)
    steps = [slice(None, None, draw(st.sampled_from([1, -1, 2]))) for _ in shape]
    return array[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))


@st.composite
def chunks(draw):
    names = draw(st.lists(st.sampled_from(list(ARRAYS)), unique=True, max_size=3))
    values = {name: draw(arrays(ARRAYS[name].dtype, min_axes=1)) for name in names}
    number = st.integers(0, 2**32 - 1)
    return Chunk(draw(number), values, draw(st.integers(0, 3)), draw(st.text()), draw(number))


def row_major(array):
    bits = array.view(f"u{array.itemsize}")
    return b"".join(int(bits[at]).to_bytes(array.itemsize, "little") for at in product(*map(range, array.shape)))


def plain(chunk, values):
    values = {name: (array.dtype, array.shape, row_major(array)) for name, array in values.items()}
    return chunk.index, chunk.finish_reason, chunk.weight_version, chunk.cached_tokens, values


@pytest.mark.parametrize("name", CODES)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_a_tensor_is_row_major_and_little_endian_and_keeps_every_bit(name, data):
    code = DataType.Value(f"DATA_TYPE_{name}")
    array = data.draw(arrays(DTYPES[code]))
    tensor = Tensor.FromString(to_tensor(array).SerializeToString())
    assert tensor == Tensor(dtype=code, shape=array.shape, data=row_major(array))

    back = from_tensor(tensor)
    assert (back.dtype, back.shape, row_major(back)) == (array.dtype, array.shape, tensor.data)
    numbers = struct.unpack(f"<{array.size}{CODES[name]}", tensor.data)
    if name == "BFLOAT16":
        numbers = [struct.unpack("<f", struct.pack("<HH", 0, half))[0] for half in numbers]
    assert list(map(repr, back.ravel().tolist())) == list(map(repr, numbers))


@given(st.integers(0, 8), st.lists(st.sampled_from([1, 2, 0, -1, 2**31, 2**62]), max_size=10), st.data())
def test_a_tensor_is_read_only_if_its_parts_agree(code, shape, data):
    size = math.prod(shape) * SIZES.get(code, 1)
    length = data.draw(st.just(size % 4099) | st.integers(0, 16))
    tensor = Tensor(dtype=code, shape=shape, data=bytes(length))
    possible = len(shape) <= 8 and -1 not in shape and math.prod(filter(None, shape)) < 2**48
    if code in SIZES and possible and length == size:
        assert list(from_tensor(tensor).shape) == shape
    else:
        with pytest.raises(InvalidRequestError, match=r"^rows\.(dtype|shape|data): "):
            from_tensor(tensor, "rows")


@given(st.lists(chunks(), max_size=3))
def test_a_step_means_the_same_to_us_and_to_protobuf(sent):
    data = pack_step(sent)
    parsed = ServeResponse.FromString(data)
    assert parsed.payload == b"".join(row_major(array) for chunk in sent for array in chunk.arrays.values())
    for spelling in (data, parsed.SerializeToString()):
        assert [plain(got, got.arrays) for got in unpack_step(spelling)[0]] == [plain(c, c.arrays) for c in sent]


@given(chunks())
def test_a_forwarded_chunk_means_the_same_to_protobuf(sent):
    [got] = GenerateResponse.FromString(b"".join(chunk_field(1, sent))).chunks
    values = {name: from_tensor(getattr(got, name)) for name in ARRAYS if got.HasField(name)}
    assert plain(got, values) == plain(sent, sent.arrays)


@given(st.lists(chunks(), max_size=2).map(pack_step), st.data())
def test_a_damaged_step_is_refused_or_read_as_protobuf_reads_it(whole, draws):
    data = draws.draw(damaged(st.just(whole)))
    try:
        got, _ = unpack_step(data)
    except (ValueError, DecodeError):
        assert data != whole
        return
    parsed = ServeResponse.FromString(data)
    assert [chunk.index for chunk in got] == [key for head in parsed.chunks for key in (head.key, *head.more_keys)]
    assert b"".join(array.tobytes() for chunk in got for array in chunk.arrays.values()) == parsed.payload


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (ServeResponse(payload=b"1234").SerializeToString()[:2], "payload"),
        (
            pack_step([Chunk(0, {"token_ids": np.int32([1])})]) + ServeResponse(payload=b"1234").SerializeToString(),
            "two",
        ),
        (ServeResponse(chunks=[{"arrays": [{"name": "logprobs", "shape": [0]}] * 2}]).SerializeToString(), "twice"),
    ],
)
def test_a_step_that_could_be_read_in_two_ways_is_refused(data, problem):
    with pytest.raises(ValueError, match=problem):
        unpack_step(data)
