"""Encodes and decodes the replies of calls that share a stream, without copying them. See shared_calls.proto."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from rolltap._wire.channels import MIB
from rolltap._wire.codec.fields import field_opening, lift_fields, read_varint, varint
from rolltap.v1.shared_calls_pb2 import CallEnd, CallReply, ShareCallsResponse

SHARED_METHODS = frozenset(
    {"GenerationService/Generate", "GenerationService/Score", "ChatService/Chat", "SessionService/TakeTurn"}
)
ACCEPTED_HEADER = "rolltap-calls-accepted"
MAX_SHARED_CALLS = 1024
WINDOW_BYTES = 4 * MIB

_REPLIES = ShareCallsResponse.REPLIES_FIELD_NUMBER
_ID_TAG = CallReply.ID_FIELD_NUMBER << 3


@lru_cache(maxsize=16384)
def reply_opening(call_id: int, size: int) -> bytes:
    """The bytes of a ShareCallsResponse that precede one call's reply of `size` bytes."""
    inner = bytes([_ID_TAG]) + varint(call_id) + field_opening(CallReply.MESSAGE_FIELD_NUMBER, size)
    return field_opening(_REPLIES, len(inner) + size) + inner


def end_field(call_id: int, status: bytes) -> bytes:
    return ShareCallsResponse(ends=[CallEnd(id=call_id, status=status)]).SerializeToString()


def read_response(data: bytes) -> tuple[Iterator[tuple[int, memoryview]], Sequence[CallEnd]]:
    """Returns each reply's call id with a view of its message, and the ends."""
    replies, rest = lift_fields(memoryview(data), {_REPLIES})
    return (_reply(reply) for _, reply in replies), ShareCallsResponse.FromString(rest).ends


def _reply(reply: memoryview) -> tuple[int, memoryview]:
    if reply and reply[0] == _ID_TAG:  # the usual order of the fields
        call_id, at = read_varint(reply, 1)
        size, start = read_varint(reply, at + 1) if at < len(reply) else (-1, at)
        if start + size == len(reply) and reply[at:start] == field_opening(CallReply.MESSAGE_FIELD_NUMBER, size):
            return call_id, reply[start:]
    parsed = CallReply.FromString(reply.tobytes())
    return parsed.id, memoryview(parsed.message)
