"""Turns a trainer's weights, and its check of them, into the parts of an update."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.tensors import DATA_TYPES, Array, to_tensor
from rolltap.client._options import set_fields
from rolltap.v1 import fleet_pb2 as pb

Weights: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str]

_DATA_TYPES = {dtype.name: code for dtype, code in DATA_TYPES.items()}


@dataclass(frozen=True, eq=False)
class WeightCheck:
    """The trainer's own logprobs on the new weights. Each worker must reproduce them before it serves those weights."""

    token_ids: Any
    """One sequence of 2 to 4,096 tokens: a list, a NumPy array or a torch tensor."""
    logprobs: Any
    """The logprobs of `token_ids[1:]`, at temperature 1."""
    tolerance: float | None = None
    """The largest mean absolute difference that passes, in nats. None means 0.1."""


def update_parts(
    weights: Weights, version: str, check: WeightCheck | None, model: str | None = None
) -> Iterator[pb.WeightsPart]:
    """Checks the arguments at once. Each tensor is taken from `weights` only when the previous one has been sent."""
    source = set_fields(pb.WeightsSource(), version=version, model=model)
    if check is not None:
        source.check.CopyFrom(_check_message(check))
    if isinstance(weights, str | bytes | os.PathLike):
        with errors.converting("weights"):
            source.folder = os.fsdecode(weights)
        if not source.folder:
            raise errors.invalid("weights", "it is empty")
        return iter([pb.WeightsPart(source=source)])
    if not isinstance(weights, Iterable):
        kinds = "a folder, a state_dict or an iterable of (name, tensor)"
        raise errors.invalid("weights", f"must be {kinds}, not {type(weights).__name__}")
    return _streamed(source, weights.items() if isinstance(weights, Mapping) else weights)


def _streamed(source: pb.WeightsSource, tensors: Iterable[Any]) -> Iterator[pb.WeightsPart]:
    yield pb.WeightsPart(source=source)
    count = 0
    for count, item in enumerate(tensors, 1):
        if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
            raise errors.invalid("weights", f"item {count - 1} must be (name, tensor), not {type(item).__name__}")
        yield pb.WeightsPart(tensor=_header(*item))
        data = _bytes(item[1])
        for start in range(0, len(data), MAX_REPLY_BYTES):
            yield pb.WeightsPart(data=data[start : start + MAX_REPLY_BYTES].tobytes())
    if not count:
        raise errors.invalid("weights", "it is empty")
    yield pb.WeightsPart(end=True)


def _header(name: str, tensor: Any) -> pb.WeightsTensor:
    dtype = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
    if dtype not in _DATA_TYPES:
        raise errors.invalid(f"weights[{name}]", f"must be a tensor of {', '.join(_DATA_TYPES)}, not {dtype}")
    if hasattr(tensor, "full_tensor"):
        raise errors.invalid(f"weights[{name}]", "it is sharded; gather it with full_tensor() first")
    if getattr(tensor, "is_meta", False):
        raise errors.invalid(f"weights[{name}]", "it is on the meta device, and has no values")
    return pb.WeightsTensor(name=name, dtype=_DATA_TYPES[dtype], shape=tensor.shape)


def _bytes(tensor: Any) -> Any:
    """Returns a tensor's data as a flat uint8 array.

    It never imports torch: a caller with a torch tensor already has.
    """
    if hasattr(tensor, "detach"):
        return tensor.detach().cpu().reshape(-1).contiguous().view(sys.modules["torch"].uint8).numpy()
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)


def _check_message(check: WeightCheck) -> pb.WeightCheck:
    if not isinstance(check, WeightCheck):
        raise errors.invalid("check", f"must be a WeightCheck, not {type(check).__name__}")
    token_ids, logprobs = _vector(check.token_ids, "check.token_ids"), _vector(check.logprobs, "check.logprobs")
    if token_ids.dtype.kind not in "iu" or (token_ids != token_ids.astype(np.int32)).any():
        raise errors.invalid("check.token_ids", "must be integers that fit int32")
    with errors.converting("check.logprobs"):
        message = pb.WeightCheck(
            token_ids=to_tensor(token_ids.astype(np.int32)), logprobs=to_tensor(logprobs.astype(np.float32))
        )
    if check.tolerance is not None:
        with errors.converting("check.tolerance"):
            message.tolerance = check.tolerance
    return message


def _vector(values: Any, field: str) -> Array:
    with errors.converting(field):
        array = np.array(values.tolist() if hasattr(values, "detach") else values)
    if array.ndim != 1:
        raise errors.invalid(field, f"must have one axis, not the shape {list(array.shape)}")
    return array
