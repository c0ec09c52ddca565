"""Encodes and decodes the telemetry service's WriteRequests without copying their tensors' data."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import Message
from zlib_ng.zlib_ng import crc32

from rolltap._wire.codec.fields import field_opening, lift_fields
from rolltap._wire.tensors import Array, to_tensor
from rolltap.v1.telemetry_pb2 import ActivationBatch, HookTensor, WriteRequest
from rolltap.v1.tensor_pb2 import Tensor

# Views of tensors' data, by the index of the batch and then by the index of the tensor in that batch.
LiftedData: TypeAlias = dict[int, dict[int, memoryview]]

# Below this size, copying a message costs less than finding its fields in Python.
_LARGE_BYTES = 16 * 1024


class Encoded(NamedTuple):
    """A serialized message, in buffers that are yet to be joined."""

    buffers: Sequence[bytes | memoryview]
    size: int

    @classmethod
    def of(cls, message: Message) -> "Encoded":
        data = message.SerializeToString()
        return cls([data], len(data))

    @classmethod
    def merged(cls, *parts: "Encoded") -> "Encoded":
        """Messages of one type, which a parser reads as one message."""
        return cls([buffer for part in parts for buffer in part.buffers], sum(part.size for part in parts))

    def inside(self, message: Message, field: int) -> "Encoded":
        """Encodes `message` with this encoded message added as its field number `field`."""
        head = message.SerializeToString() + field_opening(field, self.size)
        return Encoded([head, *self.buffers], len(head) + self.size)


def encode_tensor(tensor: HookTensor, pieces: Sequence[Array]) -> Encoded:
    """`tensor` with the concatenation of `pieces` as its data. Sets the checksum."""
    header = to_tensor(pieces[0][:0])
    header.shape[0] = sum(map(len, pieces))
    buffers = [np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data for piece in pieces]
    checksum = 0
    for buffer in buffers:
        checksum = crc32(buffer, checksum)
    tensor.checksum = checksum
    data = Encoded(buffers, sum(map(len, buffers)))
    return data.inside(header, Tensor.DATA_FIELD_NUMBER).inside(tensor, HookTensor.TENSOR_FIELD_NUMBER)


def encode_write(batch: ActivationBatch, tensors: Sequence[Encoded]) -> Encoded:
    """A WriteRequest of one batch, with these results of `encode_tensor`."""
    buffers: list[bytes | memoryview] = [batch.SerializeToString()]
    for tensor in tensors:
        buffers += (field_opening(ActivationBatch.TENSORS_FIELD_NUMBER, tensor.size), *tensor.buffers)
    return Encoded(buffers, sum(map(len, buffers))).inside(WriteRequest(), WriteRequest.BATCHES_FIELD_NUMBER)


def lift_tensor_data(request: bytes, lifted: LiftedData) -> bytes:
    """Returns an encoded WriteRequest without the data of its large tensors, and puts views of that data in `lifted`.

    Raises ValueError if the request is malformed.
    """
    batches, rest = _take(memoryview(request), WriteRequest.BATCHES_FIELD_NUMBER)
    lighter = [_lift_from_batch(batch, index, lifted) for index, batch in enumerate(batches)]
    return _put(rest, WriteRequest.BATCHES_FIELD_NUMBER, lighter)


def _lift_from_batch(message: memoryview, place: int, lifted: LiftedData) -> bytes:
    tensors, rest = _take(message, ActivationBatch.TENSORS_FIELD_NUMBER)
    lighter = []
    for index, hook_tensor in enumerate(tensors):
        parts, labels = _take(hook_tensor, HookTensor.TENSOR_FIELD_NUMBER)
        if len(parts) != 1:  # the tensor is small, or is repeated, which protobuf must merge
            lighter.append(hook_tensor.tobytes())
            continue
        data, header = _take(parts[0], Tensor.DATA_FIELD_NUMBER)
        if data:
            lifted.setdefault(place, {})[index] = data[-1]  # as in protobuf, the last value of a field wins
        lighter.append(_put(labels, HookTensor.TENSOR_FIELD_NUMBER, [header]))
    return _put(rest, ActivationBatch.TENSORS_FIELD_NUMBER, lighter)


def _take(message: memoryview, number: int) -> tuple[list[memoryview], bytes]:
    """Splits a message into its fields of this number and the rest. A small message is left whole."""
    if len(message) < _LARGE_BYTES:
        return [], message.tobytes()
    fields, rest = lift_fields(message, {number})
    return [value for _, value in fields], rest


def _put(rest: bytes, number: int, values: Sequence[bytes]) -> bytes:
    return b"".join([rest, *(field_opening(number, len(value)) + value for value in values)])
