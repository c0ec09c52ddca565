"""Protobuf framing around arrays that are never parsed or re-encoded.

An array arrives as a view of the received message, and leaves as a piece of one `bytes.join`. That join is its only
copy on a hop, and gRPC needs it. The generated classes would copy each array four times.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rolltap._wire.chunks import ARRAYS, Chunk
from rolltap._wire.tensors import DATA_TYPES
from rolltap.v1.chat_pb2 import ChatChunk
from rolltap.v1.generation_pb2 import RolloutChunk
from rolltap.v1.tensor_pb2 import Tensor
from rolltap.v1.worker_pb2 import ArrayLayout, Failure, ServeResponse, WorkerChunk

_LENGTH_DELIMITED = 2
_PAYLOAD_TAG = bytes([ServeResponse.PAYLOAD_FIELD_NUMBER << 3 | _LENGTH_DELIMITED])


def pack_step(chunks: Sequence[Chunk], failures: Iterable[Failure] = ()) -> bytes:
    """Encodes a ServeResponse. Each chunk's index is its rollout's key."""
    arrays = [np.ascontiguousarray(a, ARRAYS[name].dtype) for chunk in chunks for name, a in chunk.arrays.items()]
    rest = ServeResponse(failures=failures, chunks=map(_describe, chunks)).SerializeToString()
    pieces: list[Any] = [_PAYLOAD_TAG, _varint(sum(array.nbytes for array in arrays)), *arrays, rest]
    return b"".join(pieces)


def unpack_step(data: bytes) -> tuple[list[Chunk], Sequence[Failure]]:
    """Decodes a ServeResponse into views of `data`. Raises ValueError or DecodeError if it is malformed."""
    if data.startswith(_PAYLOAD_TAG):
        size, offset = _read_varint(data, 1)
        end = offset + size
        step = ServeResponse.FromString(data[end:])
    else:
        step = ServeResponse.FromString(data)
        data = step.payload
        offset, end = 0, len(data)

    chunks = []
    for head in step.chunks:
        arrays = {}
        for layout in head.arrays:
            name, shape = layout.name, layout.shape[:]
            if name not in ARRAYS:
                raise ValueError(f"unknown array {name!r}")
            dtype = ARRAYS[name].dtype
            size = math.prod(shape) * dtype.itemsize
            if offset + size > min(end, len(data)):
                raise ValueError(f"the payload ends inside {name} {shape}")
            arrays[name] = np.ndarray(shape, dtype, data, offset)
            offset += size
        chunks.append(Chunk(head.key, arrays, head.finish_reason, head.weight_version, head.cached_tokens))
    if offset != end:
        raise ValueError(f"{end - offset} bytes of the payload belong to no array")
    return chunks, step.failures


def chunk_field(number: int, chunk: Chunk) -> list[Any]:
    """The pieces that, joined, encode `chunk` as a RolloutChunk in field `number` of an outer message."""
    head = RolloutChunk(
        index=chunk.index,
        request_id=chunk.request_id,
        captured=chunk.captured,
        text=chunk.text,
        finish_reason=chunk.finish_reason,
        weight_version=chunk.weight_version,
        cached_tokens=chunk.cached_tokens,
    ).SerializeToString()
    pieces: list[Any] = [b"", head]
    size = len(head)
    for name, array in chunk.arrays.items():
        opening = _tensor_opening(name, array.shape)
        array = np.ascontiguousarray(array, ARRAYS[name].dtype)
        pieces += (opening, array)
        size += len(opening) + array.nbytes
    pieces[0] = field_opening(number, size)
    return pieces


def chat_chunk_field(number: int, chunk: Chunk) -> list[Any]:
    """`chunk_field` for a ChatChunk."""
    pieces = chunk_field(ChatChunk.ROLLOUT_FIELD_NUMBER, chunk)
    if delta := chunk.delta:
        rest = ChatChunk(reasoning_content=delta.reasoning_content, content=delta.content, tool_calls=delta.tool_calls)
        pieces.append(rest.SerializeToString())
    size = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)
    return [field_opening(number, size), *pieces]


@lru_cache(maxsize=4096)
def field_opening(number: int, size: int) -> bytes:
    """What precedes `size` bytes in a message or bytes field."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(size)


@lru_cache(maxsize=4096)
def _tensor_opening(name: str, shape: tuple[int, ...]) -> bytes:
    """All of a RolloutChunk's tensor field but the data itself."""
    dtype = ARRAYS[name].dtype
    size = math.prod(shape) * dtype.itemsize
    inner = Tensor(dtype=DATA_TYPES[dtype], shape=shape).SerializeToString()
    inner += field_opening(Tensor.DATA_FIELD_NUMBER, size)
    return field_opening(RolloutChunk.DESCRIPTOR.fields_by_name[name].number, len(inner) + size) + inner


def _describe(chunk: Chunk) -> WorkerChunk:
    return WorkerChunk(
        key=chunk.index,
        finish_reason=chunk.finish_reason,
        weight_version=chunk.weight_version,
        cached_tokens=chunk.cached_tokens,
        arrays=[ArrayLayout(name=name, shape=array.shape) for name, array in chunk.arrays.items()],
    )


def _varint(value: int) -> bytes:
    groups = bytearray()
    while value > 0x7F:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value])


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    """Returns the value at `start` and the offset after it."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("the payload's length is cut off")
