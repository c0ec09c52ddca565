"""Parses a WriteRequest around its large tensors, whose data protobuf and our checks would copy several times."""

from dataclasses import dataclass

from rolltap._wire.codec.writes import LiftedData, lift_tensor_data
from rolltap.serving.rpc.handlers import parse_request
from rolltap.v1.telemetry_pb2 import WriteRequest


@dataclass(frozen=True)
class Write:
    request: WriteRequest
    nbytes: int  # on the wire
    data: LiftedData  # the data of the large tensors, which `request` lacks


def parse_write(received: bytes) -> Write:
    lifted: LiftedData = {}
    request = parse_request(WriteRequest, received, lambda data: lift_tensor_data(data, lifted))
    return Write(request, len(received), lifted)
