"""Encodes and decodes the messages from a worker to its router, without parsing or re-encoding their arrays.

A large array arrives as a view of the received message, and leaves as a piece of one `bytes.join`. That join is the
array's only copy on a hop, and gRPC needs it. The generated classes would copy each array four times.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from rolltap._wire.chunks import Chunk
from rolltap._wire.codec.fields import field_opening, read_varint
from rolltap._wire.codec.packed import Layout, Packed
from rolltap._wire.output_arrays import ARRAYS, READOUT_PREFIX, kind_of
from rolltap._wire.tensors import Shape, is_possible_shape
from rolltap.v1.generation_pb2 import FinishReason
from rolltap.v1.worker_pb2 import ArrayLayout, CheckAnswer, Failure, ServeResponse

_PAYLOAD_TAG = field_opening(ServeResponse.PAYLOAD_FIELD_NUMBER, 0)[:1]
_CHECK_TAG = field_opening(ServeResponse.CHECK_FIELD_NUMBER, 0)[:1]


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
    return _with_payload(step, chunks)


def pack_shared(chunk: Chunk, keys: Sequence[int]) -> bytes:
    """Encodes a ServeResponse that gives the same chunk to each of these rollouts, and holds its arrays once."""
    step = ServeResponse()
    step.chunks.add(
        key=keys[0],
        more_keys=keys[1:],
        shared_arrays=True,
        weight_version=chunk.weight_version,
        cached_tokens=chunk.cached_tokens,
        arrays=[ArrayLayout(name=name, shape=shape) for name, shape in chunk.shapes.items()],
    )
    return _with_payload(step, [chunk])


def _with_payload(step: ServeResponse, chunks: Sequence[Chunk]) -> bytes:
    arrays = [np.ascontiguousarray(a, kind_of(name).dtype) for chunk in chunks for name, a in chunk.arrays.items()]
    opening = field_opening(ServeResponse.PAYLOAD_FIELD_NUMBER, sum(array.nbytes for array in arrays))
    pieces: list[Any] = [opening, *arrays, step.SerializeToString()]
    return b"".join(pieces)


def read_check(data: bytes) -> CheckAnswer | None:
    """The answer to a health check, if that is what a ServeResponse holds."""
    return ServeResponse.FromString(data).check if data.startswith(_CHECK_TAG) else None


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

    chunks: list[Chunk] = []
    for head in step.chunks:
        keys = [head.key, *head.more_keys]
        layout = _layout(*[(array.name, *array.shape) for array in head.arrays])
        if offset + (1 if head.shared_arrays else len(keys)) * layout.nbytes > end:
            arrays = ", ".join(f"{name} {list(shape)}" for name, shape in layout.shapes.items())
            raise ValueError(f"the payload ends inside {arrays}")
        finish_reason, weight_version, cached_tokens = head.finish_reason, head.weight_version, head.cached_tokens
        first, stride = len(chunks), 0 if head.shared_arrays else layout.nbytes
        for key in keys:
            chunks.append(Chunk(key, Packed(layout, data, offset), finish_reason, weight_version, cached_tokens))
            offset += stride
        if head.shared_arrays:
            offset += layout.nbytes
            for chunk in chunks[first:]:
                chunk.sharers = len(keys)
    if offset != end:
        raise ValueError(f"{end - offset} bytes of the payload belong to no array")
    return chunks, step.failures


def _description(chunk: Chunk) -> tuple[FinishReason, str, int, list[tuple[str, Shape]]]:
    """What consecutive chunks must have in common to share one WorkerChunk."""
    return chunk.finish_reason, chunk.weight_version, chunk.cached_tokens, [*chunk.shapes.items()]


@lru_cache(maxsize=4096)
def _layout(*arrays: tuple[Any, ...]) -> Layout:
    """The shared Layout for these arrays. Each argument is an array's name followed by the sizes of its axes."""
    shapes = {}
    for name, *shape in arrays:
        if name not in ARRAYS and not name.startswith(READOUT_PREFIX):
            raise ValueError(f"unknown array {name!r}")
        if name in shapes:
            raise ValueError(f"a chunk has {name} twice")
        if not is_possible_shape(shape):
            raise ValueError(f"{name} has an impossible shape")
        shapes[name] = tuple(shape)
    return Layout((name, shape, kind_of(name).dtype) for name, shape in shapes.items())
