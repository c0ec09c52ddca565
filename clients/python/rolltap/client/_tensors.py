"""Reads a trainer's tensors one at a time, and gathers those that are sharded.

It never imports torch: a caller with a torch tensor already has.
"""

import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from rolltap._wire import errors
from rolltap._wire.tensors import DATA_TYPES
from rolltap.v1.fleet_pb2 import WeightsTensor

T = TypeVar("T")

_DATA_TYPES = {dtype.name: code for dtype, code in DATA_TYPES.items()}


class Tensors:
    """Yields each tensor's header and its whole value, once. It holds no tensor while it takes the next."""

    def __init__(self, weights: Mapping[str, Any] | Iterable[Any]) -> None:
        items = iter(weights.items() if isinstance(weights, Mapping) else weights)
        ahead = deque(items if isinstance(weights, Mapping | list | tuple) else islice(items, 1))
        if not ahead:
            raise errors.invalid("weights", "it is empty")
        self.sharded = any(_is_named(item) and _is_sharded(item[1]) for item in ahead)
        self._whole = _read(ahead, items, self.sharded)

    def __iter__(self) -> Iterator[tuple[WeightsTensor, Any]]:
        return self._whole


async def on_first_rank(tensors: Tensors, send: Callable[[], Awaitable[T]]) -> T:
    """Runs `send` on rank 0 of the default group. Every rank takes part in every gather, and gets rank 0's outcome."""
    distributed = sys.modules["torch.distributed"]
    outcome: list[Any] = [None]
    own_failure = None
    try:
        if distributed.get_rank() == 0:
            outcome[0] = await send()
    except Exception as failure:
        own_failure = failure
        known = isinstance(failure, errors.RolltapError)  # any other may not survive pickling
        outcome[0] = failure if known else errors.error("INVALID_FIELD", f"rank 0 failed with {failure!r}")
    try:
        deque(tensors, maxlen=0)
    except Exception as failure:
        own_failure = own_failure or failure
    distributed.broadcast_object_list(outcome, src=0)
    if own_failure or isinstance(outcome[0], Exception):
        raise own_failure or outcome[0]
    result: T = outcome[0]
    return result


def flat_bytes(tensor: Any) -> Any:
    """A tensor's data as flat uint8, in its own library and on its own device. It copies only a strided tensor."""
    if hasattr(tensor, "detach"):
        return tensor.detach().reshape(-1).contiguous().view(sys.modules["torch"].uint8)
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)


def _read(ahead: deque[Any], rest: Iterator[Any], sharded: bool) -> Iterator[tuple[WeightsTensor, Any]]:
    count = 0
    while True:
        ahead.extend(islice(rest, 0 if ahead else 1))
        if not ahead:
            return
        if not _is_named(ahead[0]):
            raise errors.invalid("weights", f"item {count} must be (name, tensor), not {type(ahead[0]).__name__}")
        yield _whole(*ahead.popleft(), sharded=sharded)
        count += 1


def _whole(name: str, tensor: Any, *, sharded: bool) -> tuple[WeightsTensor, Any]:
    field = f"weights[{name}]"
    if hasattr(tensor, "local_shards"):
        raise errors.invalid(field, "it is FSDP1's ShardedTensor: give FSDP a device_mesh, or take a full state_dict")
    dtype = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
    if dtype not in _DATA_TYPES:
        raise errors.invalid(field, f"must be a tensor of {', '.join(_DATA_TYPES)}, not {dtype}")
    if getattr(tensor, "is_meta", False):
        raise errors.invalid(field, "it is on the meta device, and has no values")
    if _is_sharded(tensor):
        if not sharded:  # every rank has begun to send
            raise errors.invalid(field, "it is sharded and the iterator's first tensor is not: give a dict or a list")
        tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # it may be offloaded to the CPU
    return WeightsTensor(name=name, dtype=_DATA_TYPES[dtype], shape=tensor.shape), tensor


def _is_named(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")
