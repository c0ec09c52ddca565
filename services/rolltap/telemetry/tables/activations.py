"""Checks activation batches and cuts them into rows of the table `activations`."""

import struct
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from rolltap._wire.channels import MIB
from rolltap._wire.codec.fields import varint
from rolltap._wire.errors import invalid
from rolltap._wire.tensors import DATA_TYPES, Array, from_tensor
from rolltap.telemetry.tables import attention, field_checks, rowbinary
from rolltap.telemetry.tables.rowbinary import Pieces
from rolltap.telemetry.tables.schema import NO_LAYER
from rolltap.v1.telemetry_pb2 import ActivationBatch, HookTensor, Segment

# Part of the stored format: a resent batch replaces its first copy only if it is cut at the same places.
MAX_ROW_BYTES = MIB

COLUMNS = (
    *("request_id", "hook", "layer", "token_start", "token_end", "attempt", "shard_rank", "shard_count", "shard_axis"),
    *("request_time", "checksum", "recomputed", "attention", "key_start", "model", "dtype", "weight_version"),
    *("update_id", "update_order", "shape", "payload"),
)
_LAYER_TO_KEY_START = struct.Struct("<iqqIIIBqI?Bq")
_DTYPE_NAMES = {dtype: rowbinary.string(dtype.name) for dtype in DATA_TYPES}  # NumPy is slow to name a dtype


class EncodedRow(NamedTuple):
    """A row as RowBinary: `head`, and then `payload`."""

    key: tuple[str, str, int, int, int, int, int]  # the table's sorting key, which begins with the request id
    head: bytes
    payload: memoryview

    @property
    def request_id(self) -> str:
        return self.key[0]


def pieces(rows: Iterable[EncodedRow]) -> Pieces:
    """The rows in the table's order. ClickHouse would copy every payload to sort them."""
    return [piece for row in sorted(rows, key=attrgetter("key")) for piece in (row.head, row.payload)]


def encode(
    batch: ActivationBatch, path: str, data: Mapping[int, memoryview], skipped: Container[str] = ()
) -> Iterator[EncodedRow]:
    """Checks the batch and yields its rows.

    `data` holds, by tensor index, the bytes that parsing took out of large tensors. The rows of the request ids in
    `skipped` are left out.
    """
    field_checks.check_model(batch.model, f"{path}.model")
    shard_count = _shard_count(batch, path)
    for index, segment in enumerate(batch.segments):
        _check_segment(segment, batch.padded, f"{path}.segments[{index}]")

    versions = [
        rowbinary.string(each.weight_version) + rowbinary.string(each.update_id) + struct.pack("<q", each.update_order)
        for each in batch.segments
    ]
    seen: set[tuple[str, int]] = set()
    for index, tensor in enumerate(batch.tensors):
        array, offsets = _checked_rows(batch, tensor, data.get(index), f"{path}.tensors[{index}]")
        _check_shard_axis(tensor, array, shard_count, f"{path}.tensors[{index}].shard_axis")
        if tensor.attention:
            attention.check(tensor, array, batch.segments, f"{path}.tensors[{index}]")
        layer = tensor.layer if tensor.HasField("layer") else NO_LAYER
        if (tensor.hook, layer) in seen:
            raise invalid(f"{path}.tensors[{index}]", "an earlier tensor of the batch has the same hook and layer")
        seen.add((tensor.hook, layer))

        hook, labels = rowbinary.string(tensor.hook), rowbinary.string(batch.model) + _DTYPE_NAMES[array.dtype]
        shard = batch.shard_rank, shard_count, tensor.shard_axis if shard_count > 1 else 0
        cut = attention.cut if tensor.attention else _cut
        for segment, offset, version in zip(batch.segments, offsets, versions, strict=True):
            if segment.request_id in skipped:
                continue
            time = segment.request_time.ToNanoseconds()
            keys = tensor.attention, segment.key_start if tensor.attention else 0
            for start, values in cut(segment, array[offset : offset + segment.end - segment.start], MAX_ROW_BYTES):
                payload = values.ravel().view(np.uint8).data
                # The tensor's checksum has been verified, and can be reused if the whole tensor becomes one row.
                reusable = tensor.HasField("checksum") and not tensor.attention and values.shape == array.shape
                checksum = tensor.checksum if reusable else crc32(payload)
                place = layer, start, start + len(values), segment.attempt, *shard, time
                head = (
                    rowbinary.string(segment.request_id)
                    + hook
                    + _LAYER_TO_KEY_START.pack(*place, checksum, segment.recomputed, *keys)
                    + labels
                    + version
                    + rowbinary.numbers("q", values.shape)
                    + varint(len(payload))
                )
                yield EncodedRow((segment.request_id, tensor.hook, *place[:5]), head, payload)


def _cut(segment: Segment, rows: Array, max_bytes: int) -> Iterator[tuple[int, Array]]:
    """Cuts a segment's rows into the largest blocks that fit, each with its start."""
    step = max(1, max_bytes // rows[0].nbytes if rows.size else len(rows))
    for at in range(0, len(rows), step):
        yield segment.start + at, rows[at : at + step]


def _check_segment(segment: Segment, padded: bool, path: str) -> None:
    field_checks.check_request(segment, path)
    field_checks.check_range(segment.start, segment.end, f"{path}.")
    field_checks.check_model(segment.weight_version, f"{path}.weight_version")
    field_checks.check_update(segment.update_id, segment.update_order, path)
    if segment.left_padding and not padded:
        raise invalid(f"{path}.left_padding", "the batch is not padded")
    if segment.start < segment.end and not 0 <= segment.key_start <= segment.start:
        raise invalid(f"{path}.key_start", f"must be from 0 to start, {segment.start}, not {segment.key_start}")


def _shard_count(batch: ActivationBatch, path: str) -> int:
    count = batch.shard_count if batch.HasField("shard_count") else 1
    if count < 1:
        raise invalid(f"{path}.shard_count", "must be at least 1")
    if batch.shard_rank >= count:
        raise invalid(f"{path}.shard_rank", f"must be below shard_count, which is {count}, not {batch.shard_rank}")
    return count


def _checked_rows(
    batch: ActivationBatch, tensor: HookTensor, data: memoryview | None, path: str
) -> tuple[Array, list[int]]:
    """Returns the tensor with any padded batch flattened to one axis of rows, and each segment's first row."""
    field_checks.check_name(tensor.hook, f"{path}.hook")
    field_checks.check_layer(tensor.layer, f"{path}.layer")
    array = from_tensor(tensor.tensor, f"{path}.tensor", data)
    if tensor.HasField("checksum") and (actual := crc32(array.reshape(-1).view(np.uint8).data)) != tensor.checksum:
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
