"""Checks activation batches and cuts them into rows of the table `activations`."""

import struct
import zlib
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from rolltap._wire.channels import MIB
from rolltap._wire.errors import invalid
from rolltap._wire.tensors import Array, from_tensor
from rolltap.telemetry import checks, rowbinary
from rolltap.telemetry.schema import NO_LAYER
from rolltap.v1.telemetry_pb2 import ActivationBatch, HookTensor

# Part of the stored format: a resent batch replaces its first copy only if it is cut at the same places.
MAX_ROW_BYTES = MIB

COLUMNS = (
    *("request_id", "hook", "layer", "token_start", "token_end", "attempt", "shard_rank", "shard_count", "shard_axis"),
    *("request_time", "checksum", "recomputed", "model", "dtype", "shape", "payload"),
)
_LAYER_TO_RECOMPUTED = struct.Struct("<iqqIIIBqI?")


def encode(batch: ActivationBatch, path: str) -> Iterator[bytes | memoryview]:
    """Yields the batch's rows as RowBinary, in pieces."""
    checks.check_model(batch.model, f"{path}.model")
    shard_count = _shard_count(batch, path)
    for index, segment in enumerate(batch.segments):
        checks.check_request(segment, f"{path}.segments[{index}]")
        checks.check_range(segment.start, segment.end, f"{path}.segments[{index}].")
        if segment.left_padding and not batch.padded:
            raise invalid(f"{path}.segments[{index}].left_padding", "the batch is not padded")

    seen: set[tuple[str, int]] = set()
    for index, tensor in enumerate(batch.tensors):
        array, offsets = _checked_rows(batch, tensor, f"{path}.tensors[{index}]")
        _check_shard_axis(tensor, array, shard_count, f"{path}.tensors[{index}].shard_axis")
        layer = tensor.layer if tensor.HasField("layer") else NO_LAYER
        if (tensor.hook, layer) in seen:
            raise invalid(f"{path}.tensors[{index}]", "an earlier tensor of the batch has the same hook and layer")
        seen.add((tensor.hook, layer))

        hook, labels = rowbinary.string(tensor.hook), rowbinary.string(batch.model) + rowbinary.string(array.dtype.name)
        shard = batch.shard_rank, shard_count, tensor.shard_axis if shard_count > 1 else 0
        step = max(1, MAX_ROW_BYTES // array[0].nbytes if array.size else len(array))
        for segment, offset in zip(batch.segments, offsets, strict=True):
            time = segment.request_time.ToNanoseconds()
            for start in range(segment.start, segment.end, step):
                end = min(start + step, segment.end)
                values = array[offset + start - segment.start : offset + end - segment.start]
                payload = values.reshape(-1).view(np.uint8).data
                numbers = layer, start, end, segment.attempt, *shard, time, zlib.crc32(payload), segment.recomputed
                yield (
                    rowbinary.string(segment.request_id)
                    + hook
                    + _LAYER_TO_RECOMPUTED.pack(*numbers)
                    + labels
                    + rowbinary.numbers("q", values.shape)
                    + rowbinary.length(len(payload))
                )
                yield payload


def _shard_count(batch: ActivationBatch, path: str) -> int:
    count = batch.shard_count if batch.HasField("shard_count") else 1
    if count < 1:
        raise invalid(f"{path}.shard_count", "must be at least 1")
    if batch.shard_rank >= count:
        raise invalid(f"{path}.shard_rank", f"must be below shard_count, which is {count}, not {batch.shard_rank}")
    return count


def _checked_rows(batch: ActivationBatch, tensor: HookTensor, path: str) -> tuple[Array, list[int]]:
    """The tensor with one axis of rows, and where each segment's begin."""
    checks.check_name(tensor.hook, f"{path}.hook")
    checks.check_layer(tensor.layer, f"{path}.layer")
    array = from_tensor(tensor.tensor, f"{path}.tensor")
    if tensor.HasField("checksum") and (actual := zlib.crc32(array.reshape(-1).view(np.uint8).data)) != tensor.checksum:
        raise invalid(f"{path}.checksum", f"is {tensor.checksum:#x}, but the data's CRC-32 is {actual:#x}")
    shape, lengths = list(array.shape), [segment.end - segment.start for segment in batch.segments]
    if not batch.padded:
        if shape[:1] != [sum(lengths)]:
            raise invalid(
                f"{path}.tensor.shape", f"is {shape}, but must begin with the segments' length, {sum(lengths)}"
            )
        return array, list(accumulate(lengths, initial=0))[:-1]

    if len(shape) < 2 or shape[0] != len(lengths):
        raise invalid(f"{path}.tensor.shape", f"is {shape}, but must be [{len(lengths)} segments, width, ...]")
    count, width, *rest = shape
    for index, (segment, length) in enumerate(zip(batch.segments, lengths, strict=True)):
        if length and segment.left_padding + length > width:
            needed = f"{segment.left_padding} rows of padding and {length} of its own"
            raise invalid(f"{path}.tensor.shape", f"is {shape}, too narrow for segments[{index}], which has {needed}")
    offsets = [index * width + segment.left_padding for index, segment in enumerate(batch.segments)]
    return array.reshape(count * width, *rest), offsets


def _check_shard_axis(tensor: HookTensor, rows: Array, shard_count: int, field: str) -> None:
    if not tensor.HasField("shard_axis"):
        if shard_count > 1:
            raise invalid(field, "is required when there are several shards")
    elif not 1 <= tensor.shard_axis < rows.ndim:
        raise invalid(field, f"must be an axis of {list(rows.shape)} after the first, not {tensor.shard_axis}")
