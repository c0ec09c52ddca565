"""A stream's data parts are written and read without protobuf, and must agree with it."""

import pytest

from rolltap._wire.codec.weight_data import WeightData, read_data
from rolltap.v1.fleet_pb2 import UpdateWeightsRequest
from rolltap.v1.worker_pb2 import ReadWeightsResponse, StageUpdateRequest, UpdateWorkerRequest


@pytest.mark.parametrize("size", [0, 1, 125, 126, 127, 128, 16_384, 3 << 20])
def test_the_bytes_are_protobufs_in_every_message_that_carries_a_part(size):
    data = (bytes(range(251)) * (size // 251 + 1))[:size]
    message = WeightData(memoryview(data)).message()
    for kind in (UpdateWeightsRequest, UpdateWorkerRequest, StageUpdateRequest, ReadWeightsResponse):
        assert message == kind(part={"data": data}).SerializeToString()
    assert read_data(message).data == data and read_data(message).message() is message


def test_any_other_message_is_left_to_protobuf():
    whole = StageUpdateRequest(part={"data": b"abc"}).SerializeToString()
    others = [{}, {"part": {"end": True}}, {"part": {"tensor": {"name": "a"}}}, {"part": {"data": b"a"}, "step": 1}]
    for message in (
        whole[:-1],
        whole + whole,
        b"\xff",
        *(StageUpdateRequest(**each).SerializeToString() for each in others),
    ):
        assert read_data(message) is None
