"""The `data` parts of a stream of weights, which stay in the bytes that they were received in.

Every message that carries a WeightsPart has it as field 1. So a router passes such a message on as it is.
"""

from typing import TypeAlias

from rolltap._wire.codec.fields import field_opening, read_varint
from rolltap.v1.fleet_pb2 import WeightsPart

_PART, _DATA = 1, WeightsPart.DATA_FIELD_NUMBER


class WeightData:
    """Stands for a WeightsPart that has `data`."""

    end = False

    def __init__(self, data: memoryview, message: bytes = b"") -> None:
        self.data = data
        self._message = message

    def HasField(self, name: str) -> bool:
        return name == "data"

    def message(self) -> bytes:
        """An encoded message that has only this part."""
        if not self._message:
            self._message = _openings(len(self.data)) + self.data
        return self._message


Part: TypeAlias = WeightsPart | WeightData


def read_data(message: bytes) -> WeightData | None:
    """Returns None unless the encoded message has only a part with `data`. Protobuf must then parse it."""
    try:
        size, start = read_varint(message, read_varint(message, 1)[1] + 1)
    except ValueError:
        return None
    if start + size != len(message) or message[:start] != _openings(size):
        return None
    return WeightData(memoryview(message)[start:], message)


def _openings(size: int) -> bytes:
    inner = field_opening(_DATA, size)
    return field_opening(_PART, len(inner) + size) + inner
