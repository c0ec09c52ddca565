"""The arrays of probes and edits, which many requests have in common.

A caller sends a SharedTensor with its data. From there on it travels as a *reference*, which has the digest, the dtype
and the shape but no data, and whoever needs the values looks them up by the digest.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TypeAlias

import numpy as np

from rolltap._wire.errors import invalid
from rolltap._wire.tensors import Array, from_tensor
from rolltap.v1.generation_pb2 import Edit, Readout, SharedTensor
from rolltap.v1.tensor_pb2 import Tensor

# The most that a worker keeps for one stream.
MAX_KEPT_BYTES = 256 << 20

# Arrays that `read` has checked, by digest.
Kept: TypeAlias = Mapping[bytes, Array]
NONE_KEPT: Kept = MappingProxyType({})


@dataclass(frozen=True, eq=False)
class SharedArray:
    """An array that `read` has checked, as a worker and the tap hold it. Two are equal if their digests are."""

    digest: bytes
    values: Array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SharedArray) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)


SharedArrays: TypeAlias = Mapping[bytes, SharedArray]
NO_ARRAYS: SharedArrays = MappingProxyType({})


def array_of(array: SharedTensor, kept: SharedArrays = NO_ARRAYS) -> SharedArray:
    """The kept array that a checked message names, or else its own."""
    named = digest_of(array)
    return kept.get(named) or SharedArray(named, from_tensor(array.tensor))


def digest(tensor: Tensor) -> bytes:
    """The SHA-256 of a tensor's dtype, shape and data."""
    hashed = hashlib.sha256(np.array([tensor.dtype, len(tensor.shape), *tensor.shape], "<i8").tobytes())
    hashed.update(tensor.data)
    return hashed.digest()


def digest_of(array: SharedTensor) -> bytes:
    """The digest that a reference has, or else that of the data. A digest beside data is not trusted."""
    return digest(array.tensor) if array.tensor.data else array.digest


def reference(array: SharedTensor) -> SharedTensor:
    return SharedTensor(tensor=Tensor(dtype=array.tensor.dtype, shape=array.tensor.shape), digest=digest_of(array))


def read(array: SharedTensor, field: str, kept: Kept = NONE_KEPT) -> Array:
    """The values, as a read-only array of finite float32: the message's own, or those that a reference names."""
    if array.digest and not array.tensor.data:
        if (values := kept.get(array.digest)) is None:
            raise invalid(field, "it has no data, and no array is kept under its digest")
        if array.HasField("tensor") and tuple(array.tensor.shape) != values.shape:
            raise invalid(field, f"its digest names an array of shape {list(values.shape)}")
        return values
    if not array.HasField("tensor"):
        raise invalid(field, "it is required")
    values = from_tensor(array.tensor, f"{field}.tensor")
    if values.dtype != np.float32:
        raise invalid(field, f"must be float32, not {values.dtype}")
    if not np.isfinite(values).all():
        raise invalid(field, "every value must be finite")
    return values


def arrays_in(readouts: Iterable[Readout], edits: Iterable[Edit]) -> Iterator[tuple[str, SharedTensor]]:
    """Each array that these messages have, with its field's path. Changing one changes its message."""
    for index, readout in enumerate(readouts):
        if readout.probe.HasField("weight"):
            yield f"outputs.readouts[{index}].probe.weight", readout.probe.weight
    for index, edit in enumerate(edits):
        if edit.steer.HasField("vector"):
            yield f"edits[{index}].steer.vector", edit.steer.vector
        elif edit.ablate.HasField("direction"):
            yield f"edits[{index}].ablate.direction", edit.ablate.direction
