"""Checks activation batches and cuts them into rows of the table `activations`."""

import struct
import zlib
from collections.abc import Iterator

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
    positions = sum(segment.end - segment.start for segment in batch.segments)

    seen: set[tuple[str, int]] = set()
    for index, tensor in enumerate(batch.tensors):
        array = _checked_array(tensor, positions, shard_count, f"{path}.tensors[{index}]")
        layer = tensor.layer if tensor.HasField("layer") else NO_LAYER
        if (tensor.hook, layer) in seen:
            raise invalid(f"{path}.tensors[{index}]", "an earlier tensor of the batch has the same hook and layer")
        seen.add((tensor.hook, layer))

        hook, labels = rowbinary.string(tensor.hook), rowbinary.string(batch.model) + rowbinary.string(array.dtype.name)
        shard = batch.shard_rank, shard_count, tensor.shard_axis if shard_count > 1 else 0
        step = max(1, MAX_ROW_BYTES // array[0].nbytes if array.size else positions)
        offset = 0
        for segment in batch.segments:
            time = segment.request_time.ToNanoseconds()
            for start in range(segment.start, segment.end, step):
                end = min(start + step, segment.end)
                values = array[offset : offset + end - start]
                offset += end - start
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


def _checked_array(tensor: HookTensor, positions: int, shard_count: int, path: str) -> Array:
    checks.check_name(tensor.hook, f"{path}.hook")
    checks.check_layer(tensor.layer, f"{path}.layer")
    array = from_tensor(tensor.tensor, f"{path}.tensor")
    shape = list(array.shape)
    if shape[:1] != [positions]:
        raise invalid(f"{path}.tensor.shape", f"is {shape}, but must begin with the segments' length, {positions}")
    if not tensor.HasField("shard_axis"):
        if shard_count > 1:
            raise invalid(f"{path}.shard_axis", "is required when there are several shards")
    elif not 1 <= tensor.shard_axis < array.ndim:
        raise invalid(f"{path}.shard_axis", f"must be an axis of {shape} after the first, not {tensor.shard_axis}")
    return array
