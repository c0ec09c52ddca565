"""Decodes the router's replies into chunks whose arrays are views. The generated classes would copy each twice."""

import math
from collections.abc import AsyncGenerator, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from rolltap._wire.chunks import Chunk, Delta
from rolltap._wire.codec.fields import field_opening, lift_fields
from rolltap._wire.errors import InvalidRequestError
from rolltap._wire.output_arrays import ARRAYS, READOUT_PREFIX
from rolltap._wire.stamps import Version
from rolltap._wire.tensors import DTYPES, Array, read_layout
from rolltap.v1.chat_pb2 import ChatChunk
from rolltap.v1.generation_pb2 import GenerateResponse, RolloutChunk
from rolltap.v1.tensor_pb2 import Tensor

# A call's stream of replies. Each reply is an iterator over its chunks.
Replies: TypeAlias = AsyncGenerator[Iterator[Chunk], None]

_CHUNKS = {GenerateResponse.CHUNKS_FIELD_NUMBER}  # every response that has chunks gives them this number
_ROLLOUT = {ChatChunk.ROLLOUT_FIELD_NUMBER}
_ARRAY_NAMES = {RolloutChunk.DESCRIPTOR.fields_by_name[name].number: name for name in ARRAYS}
_READOUTS = RolloutChunk.READOUTS_FIELD_NUMBER
_TENSORS = {*_ARRAY_NAMES, _READOUTS}
_DATA = {Tensor.DATA_FIELD_NUMBER}


class _Usual(NamedTuple):
    """A Tensor message in the order that protobuf libraries write: dtype, shape, and then data."""

    opening: bytes  # every byte before the data
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def rollout_chunks(reply: bytes) -> Iterator[Chunk]:
    """Decodes a GenerateResponse or a ScoreResponse."""
    for _, message in lift_fields(memoryview(reply), _CHUNKS)[0]:
        yield _chunk(message)


def chat_chunks(reply: bytes) -> Iterator[Chunk]:
    """Decodes a ChatResponse or a TakeTurnResponse."""
    for _, message in lift_fields(memoryview(reply), _CHUNKS)[0]:
        rollout, rest = lift_fields(message, _ROLLOUT)
        chunk, said = _chunk(_last(rollout)), ChatChunk.FromString(rest)
        chunk.delta = Delta(said.reasoning_content, said.content, list(said.tool_calls))
        yield chunk


def _chunk(message: memoryview) -> Chunk:
    tensors, rest = lift_fields(message, _TENSORS)
    head = RolloutChunk.FromString(rest)
    arrays = {}
    for number, content in tensors:
        name, tensor = _readout(content) if number == _READOUTS else (_ARRAY_NAMES[number], content)
        arrays[name] = _array(tensor, name)
    return Chunk(
        head.index,
        arrays,
        head.finish_reason,
        Version(head.weight_version, head.update_id, head.update_order).stamp,
        head.cached_tokens,
        head.request_id,
        head.text,
        captured=head.captured,
    )


def _readout(entry: memoryview) -> tuple[str, memoryview]:
    """The array's name and the Tensor in an entry of the `readouts` map, whose key is field 1 and value field 2."""
    parts = dict(lift_fields(entry, (1, 2))[0])
    return READOUT_PREFIX + str(parts.get(1, b""), "utf-8"), parts.get(2, memoryview(b""))


def _array(tensor: memoryview, name: str) -> Array:
    if len(tensor) > 3:
        # In the usual order of the fields, the fourth byte is the size of the shape, and the data's field comes next.
        usual = _usual_layout(tensor[: 4 + tensor[3]].tobytes(), len(tensor))
        if usual and tensor[: len(usual.opening)] == usual.opening:
            return np.ndarray(usual.shape, usual.dtype, tensor, len(usual.opening))
    found, rest = lift_fields(tensor, _DATA)
    data = _last(found)
    return np.ndarray(*read_layout(Tensor.FromString(rest), len(data), name), data)


@lru_cache(maxsize=4096)
def _usual_layout(header: bytes, size: int) -> _Usual | None:
    """None unless a Tensor message of `size` bytes that starts with `header` has room for exactly its data."""
    try:
        tensor = Tensor.FromString(header)
        nbytes = math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize
        shape, dtype = read_layout(tensor, nbytes, "")
    except (DecodeError, KeyError, InvalidRequestError):
        return None
    opening = header + field_opening(Tensor.DATA_FIELD_NUMBER, nbytes)
    return _Usual(opening, shape, dtype) if len(opening) + nbytes == size else None


def _last(fields: list[tuple[int, memoryview]]) -> memoryview:
    """The content of the last of these fields, as in protobuf. An absent field is empty."""
    return fields[-1][1] if fields else memoryview(b"")
