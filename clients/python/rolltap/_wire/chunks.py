"""The one output type: a piece of a rollout. Worker, router and client all cut and join it here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from rolltap._wire.tensors import Array
from rolltap.v1 import generation_pb2

GOES_ON = generation_pb2.FINISH_REASON_UNSPECIFIED
STOP = generation_pb2.FINISH_REASON_STOP
LENGTH = generation_pb2.FINISH_REASON_LENGTH
ABORT = generation_pb2.FINISH_REASON_ABORT


class Axis(Enum):
    """What an array has one row for."""

    PROMPT = auto()
    OUTPUT = auto()


class ArrayKind(NamedTuple):
    dtype: np.dtype[Any]
    axis: Axis


_INT32, _FLOAT32 = np.dtype("<i4"), np.dtype("<f4")

# The tensor fields of RolloutChunk.
ARRAYS: Mapping[str, ArrayKind] = {
    "prompt_token_ids": ArrayKind(_INT32, Axis.PROMPT),
    "token_ids": ArrayKind(_INT32, Axis.OUTPUT),
    "logprobs": ArrayKind(_FLOAT32, Axis.OUTPUT),
    "top_token_ids": ArrayKind(_INT32, Axis.OUTPUT),
    "top_logprobs": ArrayKind(_FLOAT32, Axis.OUTPUT),
}

# An upper bound on what a chunk takes on the wire beside its arrays and strings.
_OVERHEAD_BYTES = 320


class WeightSpan(NamedTuple):
    """Output tokens [start, end) were sampled by this version of the weights."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class Chunk:
    """See RolloutChunk in generation.proto. The arrays may be read-only views of a received message."""

    index: int  # between worker and router, the rollout's key
    arrays: dict[str, Array] = field(default_factory=dict)
    finish_reason: generation_pb2.FinishReason = GOES_ON
    weight_version: str = ""
    cached_tokens: int = 0
    request_id: str = ""
    text: str = ""

    @property
    def token_count(self) -> int:
        return len(self.arrays.get("token_ids", ()))

    @property
    def nbytes(self) -> int:
        """An upper bound on the chunk's size on the wire."""
        size = _OVERHEAD_BYTES + 4 * (len(self.text) + len(self.weight_version))
        for array in self.arrays.values():
            size += array.nbytes
        return size

    def copy(self) -> "Chunk":
        """A chunk that keeps no larger message alive."""
        return replace(self, arrays={name: array.copy() for name, array in self.arrays.items()})


def join_arrays(chunks: Iterable[Chunk]) -> dict[str, Array]:
    """Concatenates one rollout's chunks into new, writable arrays."""
    pieces: dict[str, list[Array]] = {}
    for chunk in chunks:
        for name, array in chunk.arrays.items():
            pieces.setdefault(name, []).append(array)
    return {name: np.concatenate(arrays) for name, arrays in pieces.items()}


def weight_spans(chunks: Iterable[Chunk], start: int = 0) -> list[WeightSpan]:
    """Folds the versions of one rollout's chunks, the first of which begins at output token `start`."""
    spans: list[WeightSpan] = []
    for chunk in chunks:
        if chunk.token_count:
            end = start + chunk.token_count
            if spans and spans[-1].version == chunk.weight_version:
                start = spans.pop().start
            spans.append(WeightSpan(chunk.weight_version, start, end))
            start = end
    return spans


def in_messages(chunks: Iterable[Chunk], limit: int) -> Iterator[Sequence[Chunk]]:
    """Groups chunks, in order, into messages of at most `limit` bytes, and cuts those that are too large alone."""
    message: list[Chunk] = []
    room = limit
    for chunk in chunks:
        for piece, size in _cut(chunk, limit):
            if message and size > room:
                yield message
                message, room = [], limit
            message.append(piece)
            room -= size
    if message:
        yield message


def _cut(chunk: Chunk, limit: int) -> list[tuple[Chunk, int]]:
    size = chunk.nbytes
    halves = _halve(chunk) if size > limit else None
    return [(chunk, size)] if halves is None else _cut(halves[0], limit) + _cut(halves[1], limit)


def _halve(chunk: Chunk) -> tuple[Chunk, Chunk] | None:
    """Splits a chunk into two smaller ones that mean the same, if it can be split."""
    prompt = {name: array for name, array in chunk.arrays.items() if ARRAYS[name].axis is Axis.PROMPT}
    text_cut = 0  # text never goes ahead of its tokens
    if prompt and len(prompt) < len(chunk.arrays):
        first, second = prompt, {name: array for name, array in chunk.arrays.items() if name not in prompt}
    elif any(len(array) > 1 for array in chunk.arrays.values()):
        first = {name: array[: len(array) // 2] for name, array in chunk.arrays.items()}
        second = {name: array[len(array) // 2 :] for name, array in chunk.arrays.items()}
    elif len(chunk.text) > 1:
        first, second, text_cut = chunk.arrays, {}, len(chunk.text) // 2
    else:
        return None
    return (
        replace(chunk, arrays=first, text=chunk.text[:text_cut], finish_reason=GOES_ON, cached_tokens=0),
        replace(chunk, arrays=second, text=chunk.text[text_cut:], request_id=""),
    )
