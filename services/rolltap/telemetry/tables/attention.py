"""Attention tensors, [queries, heads, keys]. The stored row for queries [s, e) has only the keys [key_start, e)."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from rolltap._wire.errors import invalid
from rolltap._wire.tensors import Array
from rolltap.v1.telemetry_pb2 import ATTENTION_SCORES, HookTensor, Segment

_HEAD_AXIS = 1


def check(tensor: HookTensor, rows: Array, segments: Sequence[Segment], path: str) -> None:
    """Checks an attention tensor. `rows` is its data, with any padded batch flattened to one axis of rows."""
    field, shape = f"{path}.tensor.shape", list(tensor.tensor.shape)
    if rows.ndim != 3:
        raise invalid(field, f"is {shape}, but a row of attention must be [heads, keys]")
    if not rows.shape[_HEAD_AXIS]:  # a tensor without data could otherwise expand to any number of stored rows
        raise invalid(field, f"is {shape}, but attention must have at least one head")
    if rows.dtype.kind == "i":
        raise invalid(f"{path}.tensor.dtype", f"attention must be floating-point, not {rows.dtype}")
    if tensor.HasField("shard_axis") and tensor.shard_axis != _HEAD_AXIS:
        raise invalid(f"{path}.shard_axis", f"must be {_HEAD_AXIS}, as attention is sharded by head")
    for index, segment in enumerate(segments):
        if segment.start < segment.end and segment.key_padding + segment.end - segment.key_start > rows.shape[-1]:
            needed = f"{segment.key_padding} of padding and the keys [{segment.key_start}, {segment.end})"
            raise invalid(field, f"is {shape}, with too few key columns for segments[{index}], which has {needed}")


def cut(segment: Segment, rows: Array, max_bytes: int) -> Iterator[tuple[int, Array]]:
    """Cuts a segment's rows into the largest blocks that fit, each with its start. Padding does not move the cuts."""
    cells = max_bytes // max(1, rows.shape[_HEAD_AXIS] * rows.itemsize)
    keys, start = rows[:, :, segment.key_padding :], segment.start
    while start < segment.end:
        earlier = start - segment.key_start
        count = (math.isqrt(earlier**2 + 4 * cells) - earlier) // 2  # the most with count * (earlier + count) <= cells
        end = min(start + max(1, count), segment.end)
        yield start, keys[start - segment.start : end - segment.start, :, : end - segment.key_start]
        start = end


def causal(block: Array, kind: int) -> Array:
    """Masks each query's later keys, in a block whose queries and keys end at the same position.

    A stored row holds the later keys only up to its own end, so without the mask a read would depend on the cuts.
    """
    queries, _, keys = block.shape
    visible = np.tri(queries, keys, keys - queries, dtype=bool)
    return np.where(visible[:, None], block, _later(kind, block))


def widen(block: Array, kind: int, width: int, max_bytes: int) -> Iterator[Array]:
    """Pads the key axis to `width`. It yields a few queries at a time, since padding can multiply the size."""
    _, heads, keys = block.shape
    step = max(1, max_bytes // max(1, heads * width * block.itemsize))
    for at in range(0, len(block), step):
        queries = block[at : at + step]
        wide = np.full((len(queries), heads, width), _later(kind, block))
        wide[:, :, :keys] = queries
        yield wide


def _later(kind: int, like: Array) -> Array:
    return np.array(-np.inf if kind == ATTENTION_SCORES else 0, like.dtype)
