"""Parses a WriteRequest around its large tensors, whose data protobuf and our checks would copy several times."""

from collections.abc import Sequence
from dataclasses import dataclass

from rolltap._wire.codec.fields import field_opening, lift_fields
from rolltap.serving.rpc.handlers import parse_request
from rolltap.v1.telemetry_pb2 import ActivationBatch, HookTensor, WriteRequest
from rolltap.v1.tensor_pb2 import Tensor

# A smaller message is quicker to copy than to walk.
_LARGE_BYTES = 16 * 1024


@dataclass(frozen=True)
class Write:
    request: WriteRequest
    nbytes: int  # on the wire
    # By the index of the batch and then of the tensor, the data that `request` lacks.
    data: dict[int, dict[int, memoryview]]


def parse_write(received: bytes) -> Write:
    lifted: dict[int, dict[int, memoryview]] = {}

    def without_data(received: bytes) -> bytes:
        batches, rest = _take(memoryview(received), WriteRequest.BATCHES_FIELD_NUMBER)
        lighter = [_batch(batch, index, lifted) for index, batch in enumerate(batches)]
        return _put(rest, WriteRequest.BATCHES_FIELD_NUMBER, lighter)

    return Write(parse_request(WriteRequest, received, without_data), len(received), lifted)


def _batch(message: memoryview, place: int, lifted: dict[int, dict[int, memoryview]]) -> bytes:
    tensors, rest = _take(message, ActivationBatch.TENSORS_FIELD_NUMBER)
    lighter = []
    for index, hook_tensor in enumerate(tensors):
        parts, labels = _take(hook_tensor, HookTensor.TENSOR_FIELD_NUMBER)
        if len(parts) != 1:  # it is small, or has repeats for protobuf to merge
            lighter.append(hook_tensor.tobytes())
            continue
        data, header = _take(parts[0], Tensor.DATA_FIELD_NUMBER)
        if data:
            lifted.setdefault(place, {})[index] = data[-1]  # as in protobuf, the last counts
        lighter.append(_put(labels, HookTensor.TENSOR_FIELD_NUMBER, [header]))
    return _put(rest, ActivationBatch.TENSORS_FIELD_NUMBER, lighter)


def _take(message: memoryview, number: int) -> tuple[list[memoryview], bytes]:
    """A large message's fields of this number, and the rest of it."""
    if len(message) < _LARGE_BYTES:
        return [], message.tobytes()
    fields, rest = lift_fields(message, {number})
    return [value for _, value in fields], rest


def _put(rest: bytes, number: int, values: Sequence[bytes]) -> bytes:
    return b"".join([rest, *(field_opening(number, len(value)) + value for value in values)])
