"""Decodes replies into chunks whose arrays are views. The generated classes would copy each array twice."""

from collections.abc import AsyncGenerator, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from rolltap._wire.chunks import ARRAYS, Chunk, Delta
from rolltap._wire.fields import lift_fields
from rolltap._wire.tensors import Array, read_layout
from rolltap.v1.chat_pb2 import ChatChunk
from rolltap.v1.generation_pb2 import GenerateResponse, RolloutChunk
from rolltap.v1.tensor_pb2 import Tensor

# A call's replies, each as its chunks.
Replies: TypeAlias = AsyncGenerator[Iterator[Chunk], None]

_CHUNKS = {GenerateResponse.CHUNKS_FIELD_NUMBER}  # in every response that has them
_ROLLOUT = {ChatChunk.ROLLOUT_FIELD_NUMBER}
_ARRAY_NAMES = {RolloutChunk.DESCRIPTOR.fields_by_name[name].number: name for name in ARRAYS}
_DATA = {Tensor.DATA_FIELD_NUMBER}


def rollout_chunks(reply: bytes) -> Iterator[Chunk]:
    """From a GenerateResponse or a ScoreResponse."""
    for _, message in lift_fields(memoryview(reply), _CHUNKS)[0]:
        yield _chunk(message)


def chat_chunks(reply: bytes) -> Iterator[Chunk]:
    """From a ChatResponse or a TakeTurnResponse."""
    for _, message in lift_fields(memoryview(reply), _CHUNKS)[0]:
        rollout, rest = lift_fields(message, _ROLLOUT)
        chunk, said = _chunk(_last(rollout)), ChatChunk.FromString(rest)
        chunk.delta = Delta(said.reasoning_content, said.content, list(said.tool_calls))
        yield chunk


def _chunk(message: memoryview) -> Chunk:
    tensors, rest = lift_fields(message, _ARRAY_NAMES)
    head = RolloutChunk.FromString(rest)
    return Chunk(
        head.index,
        {_ARRAY_NAMES[number]: _array(tensor, _ARRAY_NAMES[number]) for number, tensor in tensors},
        head.finish_reason,
        head.weight_version,
        head.cached_tokens,
        head.request_id,
        head.text,
        captured=head.captured,
    )


def _array(tensor: memoryview, name: str) -> Array:
    found, rest = lift_fields(tensor, _DATA)
    data = _last(found)
    return np.ndarray(*_layout(rest, len(data), name), data)


@lru_cache(maxsize=1024)
def _layout(tensor: bytes, size: int, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    return read_layout(Tensor.FromString(tensor), size, name)


def _last(fields: list[tuple[int, memoryview]]) -> memoryview:
    """An empty field may be left out."""
    return fields[-1][1] if fields else memoryview(b"")
