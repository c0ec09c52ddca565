"""Protobuf framing around arrays that are never parsed or re-encoded.

An array arrives as a view of the received message, and leaves as a piece of one `bytes.join`. That join is its only
copy on a hop, and gRPC needs it. The generated classes would copy each array four times.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from rolltap._wire.chunks import ARRAYS, Chunk
from rolltap._wire.fields import field_opening, read_varint
from rolltap._wire.tensors import DATA_TYPES
from rolltap.v1.chat_pb2 import ChatChunk
from rolltap.v1.generation_pb2 import FinishReason, RolloutChunk
from rolltap.v1.tensor_pb2 import Tensor
from rolltap.v1.worker_pb2 import ArrayLayout, Failure, ServeResponse, WorkerChunk

_PAYLOAD_TAG = field_opening(ServeResponse.PAYLOAD_FIELD_NUMBER, 0)[:1]
_REQUEST_ID, _TEXT = RolloutChunk.REQUEST_ID_FIELD_NUMBER, RolloutChunk.TEXT_FIELD_NUMBER


def pack_step(chunks: Sequence[Chunk], failures: Iterable[Failure] = ()) -> bytes:
    """Encodes a ServeResponse. Each chunk's index is its rollout's key."""
    step = ServeResponse(failures=failures)
    for (finish_reason, weight_version, cached_tokens, shapes), alike in groupby(chunks, _description):
        key, *more_keys = [chunk.index for chunk in alike]
        step.chunks.add(
            key=key,
            more_keys=more_keys,
            finish_reason=finish_reason,
            weight_version=weight_version,
            cached_tokens=cached_tokens,
            arrays=[ArrayLayout(name=name, shape=shape) for name, shape in shapes],
        )
    arrays = [np.ascontiguousarray(a, ARRAYS[name].dtype) for chunk in chunks for name, a in chunk.arrays.items()]
    opening = field_opening(ServeResponse.PAYLOAD_FIELD_NUMBER, sum(array.nbytes for array in arrays))
    pieces: list[Any] = [opening, *arrays, step.SerializeToString()]
    return b"".join(pieces)


def unpack_step(data: bytes) -> tuple[list[Chunk], Sequence[Failure]]:
    """Decodes a ServeResponse into views of `data`. Raises ValueError or DecodeError if it is malformed."""
    if data.startswith(_PAYLOAD_TAG):
        size, offset = read_varint(data, 1)
        end = offset + size
        if end > len(data):
            raise ValueError("the payload is cut off")
        step = ServeResponse.FromString(data[end:])
        if step.payload:
            raise ValueError("there are two payloads")
    else:
        step = ServeResponse.FromString(data)
        data = step.payload
        offset, end = 0, len(data)

    chunks = []
    for head in step.chunks:
        keys, layouts = [head.key, *head.more_keys], _read_layouts(head)
        stride = sum(size for *_, size in layouts)
        if offset + len(keys) * stride > end:
            raise ValueError(f"the payload ends inside {', '.join(f'{name} {shape}' for name, shape, *_ in layouts)}")
        described = head.finish_reason, head.weight_version, head.cached_tokens
        alike = [Chunk(key, {}, *described) for key in keys]
        start, offset = offset, offset + len(keys) * stride
        for name, shape, dtype, size in layouts:
            # A row of one array costs a fraction of what a new array does.
            rows = np.ndarray((len(keys), size // dtype.itemsize), dtype, data, start, (stride, dtype.itemsize))
            for chunk, array in zip(alike, rows.reshape(len(keys), *shape), strict=True):
                chunk.arrays[name] = array
            start += size
        chunks += alike
    if offset != end:
        raise ValueError(f"{end - offset} bytes of the payload belong to no array")
    return chunks, step.failures


def chunk_field(number: int, chunk: Chunk) -> list[Any]:
    """The pieces that, joined, encode `chunk` as a RolloutChunk in field `number` of an outer message."""
    head = _head(chunk.index, chunk.finish_reason, chunk.weight_version, chunk.cached_tokens, chunk.captured)
    if chunk.request_id:
        request_id = chunk.request_id.encode()
        head += field_opening(_REQUEST_ID, len(request_id)) + request_id
    if text := chunk.text.encode():
        head += field_opening(_TEXT, len(text))
    pieces: list[Any] = [b"", head, text]
    size = len(head) + len(text)
    for name, array in chunk.arrays.items():
        opening, dtype, field_size = _tensor_field(name, array.shape)
        pieces += (opening, np.ascontiguousarray(array, dtype))
        size += field_size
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


@lru_cache(maxsize=16384)
def _head(index: int, finish_reason: FinishReason, weight_version: str, cached_tokens: int, captured: bool) -> bytes:
    """The fields of a RolloutChunk that seldom change from one token to the next."""
    return RolloutChunk(
        index=index,
        finish_reason=finish_reason,
        weight_version=weight_version,
        cached_tokens=cached_tokens,
        captured=captured,
    ).SerializeToString()


@lru_cache(maxsize=4096)
def _tensor_field(name: str, shape: tuple[int, ...]) -> tuple[bytes, np.dtype[Any], int]:
    """All of a RolloutChunk's tensor field but the data itself, the data's dtype, and the whole field's size."""
    dtype = ARRAYS[name].dtype
    size = math.prod(shape) * dtype.itemsize
    inner = Tensor(dtype=DATA_TYPES[dtype], shape=shape).SerializeToString()
    inner += field_opening(Tensor.DATA_FIELD_NUMBER, size)
    opening = field_opening(RolloutChunk.DESCRIPTOR.fields_by_name[name].number, len(inner) + size) + inner
    return opening, dtype, len(opening) + size


def _description(chunk: Chunk) -> tuple[FinishReason, str, int, list[tuple[str, tuple[int, ...]]]]:
    shapes = [(name, array.shape) for name, array in chunk.arrays.items()]
    return chunk.finish_reason, chunk.weight_version, chunk.cached_tokens, shapes


def _read_layouts(head: WorkerChunk) -> list[tuple[str, list[int], np.dtype[Any], int]]:
    """Each array's name, shape, dtype and size in bytes."""
    layouts = {}
    for layout in head.arrays:
        name, shape = layout.name, layout.shape[:]
        if name not in ARRAYS:
            raise ValueError(f"unknown array {name!r}")
        if name in layouts:
            raise ValueError(f"a chunk has {name} twice")
        dtype = ARRAYS[name].dtype
        layouts[name] = name, shape, dtype, math.prod(shape) * dtype.itemsize
    return [*layouts.values()]
