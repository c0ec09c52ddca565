"""NumPy arrays to and from `Tensor` messages."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from rolltap._wire.errors import invalid
from rolltap.v1 import tensor_pb2

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

MAX_AXES = 8

DTYPES: Mapping[tensor_pb2.DataType, np.dtype[Any]] = {
    tensor_pb2.DATA_TYPE_FLOAT32: np.dtype("<f4"),
    tensor_pb2.DATA_TYPE_FLOAT16: np.dtype("<f2"),
    tensor_pb2.DATA_TYPE_BFLOAT16: np.dtype(ml_dtypes.bfloat16),
    tensor_pb2.DATA_TYPE_FLOAT64: np.dtype("<f8"),
    tensor_pb2.DATA_TYPE_INT32: np.dtype("<i4"),
    tensor_pb2.DATA_TYPE_INT64: np.dtype("<i8"),
}
DATA_TYPES: Mapping[np.dtype[Any], tensor_pb2.DataType] = {dtype: code for code, dtype in DTYPES.items()}


def to_tensor(array: Array) -> tensor_pb2.Tensor:
    if array.dtype not in DATA_TYPES:
        raise TypeError(f"a tensor cannot hold {array.dtype}; use one of {', '.join(map(str, DATA_TYPES))}")
    return tensor_pb2.Tensor(dtype=DATA_TYPES[array.dtype], shape=array.shape, data=array.tobytes())


def from_tensor(tensor: tensor_pb2.Tensor, field: str = "tensor", lifted: memoryview | None = None) -> Array:
    """Returns a read-only array. A malformed tensor is refused under the name `field`.

    `lifted` is the tensor's data, if that was taken out of the message before parsing.
    """
    data = tensor.data if lifted is None else lifted
    shape, dtype = read_layout(tensor, len(data), field)
    return np.frombuffer(data, dtype).reshape(shape)


def read_layout(tensor: tensor_pb2.Tensor, size: int, field: str) -> tuple[Shape, np.dtype[Any]]:
    """The shape and dtype of a tensor whose data has `size` bytes."""
    dtype = DTYPES.get(tensor.dtype)
    if dtype is None:
        raise invalid(f"{field}.dtype", f"must be one of {', '.join(map(str, DATA_TYPES))}")
    _check_shape(tensor.shape, f"{field}.shape")
    shape = tensor.shape[:]
    if size != (due := math.prod(shape) * dtype.itemsize):
        raise invalid(f"{field}.data", f"has {size} bytes, but {dtype} {shape} takes {due}")
    return tuple(shape), dtype


def from_vector(tensor: tensor_pb2.Tensor, dtype: npt.DTypeLike, field: str) -> Array:
    """`from_tensor` for a field that must have one axis and a given dtype."""
    array = from_tensor(tensor, field)
    if array.dtype != dtype or array.ndim != 1:
        raise invalid(field, f"must be {np.dtype(dtype)} with one axis, not {array.dtype} {list(array.shape)}")
    return array


def is_possible_shape(shape: Sequence[int]) -> bool:
    # With an axis of 0, any other sizes would fit empty data, so their product is bounded here before NumPy overflows.
    return len(shape) <= MAX_AXES and min(shape, default=0) >= 0 and math.prod(size or 1 for size in shape) < 1 << 48


def _check_shape(shape: Sequence[int], field: str) -> None:
    if len(shape) > MAX_AXES:
        raise invalid(field, f"has {len(shape)} axes; the most is {MAX_AXES}")
    if not is_possible_shape(shape):
        raise invalid(field, f"{list(shape)} has a negative or impossible size")


def runs_of_ones(mask: Array) -> list[list[int]]:
    """Returns the [start, end) of each run of ones in a vector of zeros and ones."""
    runs: list[list[int]] = np.flatnonzero(np.diff(mask, prepend=0, append=0)).reshape(-1, 2).tolist()
    return runs
