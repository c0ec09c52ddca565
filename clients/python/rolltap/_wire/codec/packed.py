"""A chunk's arrays, left as bytes in the worker's message.

Most chunks of a step have the same shapes. A Layout computes the offsets for those shapes once, so that the router can
check, count and forward a streamed token without making an array.
"""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rolltap._wire.output_arrays import ARRAYS
from rolltap._wire.tensors import Array, Shape

# An upper bound on a readout's bytes on the wire, apart from its data. A chunk may have dozens of readouts.
READOUT_OVERHEAD_BYTES = 104


class Place(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    start: int  # `start` and `end` are byte offsets from the start of the chunk's first array
    end: int


class Layout:
    """The offsets of a chunk's arrays, which follow each other without padding."""

    def __init__(self, arrays: Iterable[tuple[str, Shape, np.dtype[Any]]]) -> None:
        self.shapes: dict[str, Shape] = {}
        self.places: dict[str, Place] = {}
        self.nbytes = 0
        for name, shape, dtype in arrays:
            start, self.nbytes = self.nbytes, self.nbytes + math.prod(shape) * dtype.itemsize
            self.shapes[name], self.places[name] = shape, Place(shape, dtype, start, self.nbytes)
        self.wire_bytes = self.nbytes + READOUT_OVERHEAD_BYTES * len(self.shapes.keys() - ARRAYS.keys())
        self.token_count = math.prod(self.shapes.get("token_ids", [0]))
        skipped = self.places["token_ids"].start if self.token_count else 0
        self.read_token_ids = struct.Struct(f"<{skipped}x{self.token_count}I").unpack_from


class Packed(Mapping[str, Array]):
    """A chunk's arrays by name, at `start` in `data`. Each lookup makes a read-only view."""

    __slots__ = ("data", "layout", "start")

    def __init__(self, layout: Layout, data: bytes, start: int) -> None:
        self.layout = layout
        self.data = data
        self.start = start

    def __getitem__(self, name: str) -> Array:
        shape, dtype, start, _ = self.layout.places[name]
        return np.ndarray(shape, dtype, self.data, self.start + start)

    def __or__(self, more: Mapping[str, Array]) -> dict[str, Array]:
        arrays = {
            name: np.ndarray(shape, dtype, self.data, self.start + start)
            for name, (shape, dtype, start, _) in self.layout.places.items()
        }
        arrays.update(more)
        return arrays

    def __contains__(self, name: object) -> bool:
        return name in self.layout.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout.shapes)

    def __len__(self) -> int:
        return len(self.layout.shapes)

    def copy(self) -> "Packed":
        return Packed(self.layout, self.data[self.start : self.start + self.layout.nbytes], 0)
