"""Holds new weights in host memory, so that all of them are checked before any of the model's tensors changes."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from rolltap._wire.errors import invalid

_T = TypeVar("_T")


class StagedWeights:
    """Holds at most one new value for each of the model's tensors, in its dtype. Errors name `field` and the tensor."""

    def __init__(self, model: Any, field: str) -> None:
        self._field = field
        self._targets: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._given: set[str] = set()
        self._values: dict[Tensor, tuple[str, Tensor]] = {}  # keyed by the model's tensor, so tied names share an entry

    def check(self, name: str, shape: Sequence[int]) -> None:
        """Checks a tensor's name and shape, so that a bad tensor is refused before memory is allocated for it."""
        if name not in self._targets:
            raise invalid(self._field, f"the model has no tensor {name!r}")
        if name in self._given:
            raise invalid(self._field, f"{name!r} is given twice")
        if list(shape) != (own := list(self._targets[name].shape)):
            raise invalid(self._field, f"{name!r} has the shape {list(shape)}, and the model's has {own}")

    def add(self, name: str, value: Tensor) -> None:
        self.check(name, value.shape)
        target = self._targets[name]
        value = value.to(target.dtype, copy=True)  # the original may be a view of a file, which may change
        if not value.isfinite().all():
            raise invalid(self._field, f"{name!r} has values that are NaN or infinite in {target.dtype}")
        twin, first = self._values.setdefault(target, (name, value))
        if twin != name and not torch.equal(first, value):
            raise invalid(self._field, f"{name!r} differs from {twin!r}, and the model ties them")
        self._given.add(name)

    def check_whole(self) -> None:
        if missing := [name for name, target in self._targets.items() if target not in self._values]:
            raise invalid(self._field, f"{some_names(missing)} is missing")

    @torch.inference_mode()
    def swap_in(self) -> None:
        """Copies the values into the model in place, which keeps ties and hooks and needs no more device memory."""
        for target, (_, value) in self._values.items():
            target.copy_(value)


async def run_to_end(work: Awaitable[_T]) -> _T:
    """Awaits work on another thread. If the caller is cancelled, it still waits for that work to end.

    A thread cannot be cancelled, and the next update must not start while this one's thread runs.
    """
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


def some_names(names: Sequence[str]) -> str:
    return repr(names[0]) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
