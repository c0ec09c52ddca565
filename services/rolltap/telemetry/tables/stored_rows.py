"""Describes a row of the table `activations` without its payload, and names the series that it belongs to."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rolltap._wire.tensors import DATA_TYPES
from rolltap.telemetry.tables.schema import NO_LAYER
from rolltap.v1.telemetry_pb2 import Attention

DTYPES_BY_NAME = {dtype.name: dtype for dtype in DATA_TYPES}


class SeriesKey(NamedTuple):
    request_id: str
    hook: str
    layer: int

    def __str__(self) -> str:
        layer = "" if self.layer == NO_LAYER else f" layer {self.layer}"
        return f"{self.hook!r}{layer} of request {self.request_id!r}"


class RowKey(NamedTuple):
    """Identifies a stored row within its series."""

    start: int
    end: int
    attempt: int
    shard_rank: int


class Row(NamedTuple):
    key: RowKey
    shard_count: int
    shard_axis: int
    request_time: int  # nanoseconds
    dtype: str
    shape: Sequence[int]
    checksum: int
    recomputed: bool
    attention: Attention  # if set, the last axis is the keys [key_start, key.end)
    key_start: int
    weight_version: str  # empty if the producer gave none
    update_id: str
    update_order: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES_BY_NAME[self.dtype].itemsize

    @property
    def layout(self) -> "PositionLayout":
        return PositionLayout(self.dtype, list(self.shape[1 : -1 if self.attention else None]), self.attention)


class PositionLayout(NamedTuple):
    """The dtype and shape of one position. Attention's shape leaves out the keys, whose number varies."""

    dtype: str
    shape: list[int]
    attention: Attention

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}" + (f" of {Attention.Name(self.attention)}" if self.attention else "")
