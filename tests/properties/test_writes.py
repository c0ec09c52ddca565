"""The parser that leaves large tensors in place, against protobuf's own."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from rolltap._wire.codec import writes
from rolltap._wire.codec.fields import field_opening
from rolltap._wire.errors import InvalidRequestError
from rolltap.serving.rpc.unknown_fields import check_known
from rolltap.telemetry.write import parsing
from rolltap.v1.telemetry_pb2 import ActivationBatch, HookTensor, Segment, WriteRequest
from rolltap.v1.tensor_pb2 import Tensor
from tests.support.fuzzing import damaged
from tests.telemetry.messages import batch, values


def spelled(fields):
    """Any of the fields, any number of times, in any order."""
    return st.lists(st.one_of(fields), max_size=4).map(b"".join)


def nested(number, values):
    return values.map(lambda value: field_opening(number, len(value)) + value)


def just(message):
    return st.just(message.SerializeToString())


TENSORS = spelled([just(Tensor(dtype=1, shape=[2])), nested(Tensor.DATA_FIELD_NUMBER, st.binary(max_size=20))])
HOOKS = spelled([just(HookTensor(hook="h", layer=0)), nested(HookTensor.TENSOR_FIELD_NUMBER, TENSORS)])
BATCHES = spelled([just(ActivationBatch(model="m")), nested(ActivationBatch.TENSORS_FIELD_NUMBER, HOOKS)])
WRITES = spelled([just(WriteRequest(drops=[Segment(end=1)])), nested(WriteRequest.BATCHES_FIELD_NUMBER, BATCHES)])


def whole(data, large_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writes, "_LARGE_BYTES", large_bytes)
        write = parsing.parse_write(data)
    for place, tensors in write.data.items():
        for index, view in tensors.items():
            write.request.batches[place].tensors[index].tensor.data = view.tobytes()
    return write.request


@given(WRITES, st.integers(0, 40))
def test_any_spelling_means_what_it_does_to_protobuf(data, large_bytes):
    assert whole(data, large_bytes) == WriteRequest.FromString(data)


@given(damaged(WRITES), st.integers(0, 40))
def test_what_protobuf_or_the_check_for_unknown_fields_refuses_is_refused(data, large_bytes):
    try:
        check_known(expected := WriteRequest.FromString(data))
    except (DecodeError, InvalidRequestError):
        with pytest.raises(InvalidRequestError):
            whole(data, large_bytes)
    else:
        assert whole(data, large_bytes) == expected


def test_a_large_tensor_is_not_copied():
    data = WriteRequest(batches=[batch("a", values(1, 2)), batch("b", values(64, 128))]).SerializeToString()
    write = parsing.parse_write(data)
    assert write.data == {1: {0: values(64, 128).tobytes()}}
    assert np.shares_memory(np.frombuffer(write.data[1][0], np.uint8), np.frombuffer(data, np.uint8))
