"""Holds new weights in host memory, so that all of them are checked before any of the model's tensors changes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rolltap._wire.errors import invalid
from rolltap.worker.backends.shared.weights import check_finite, check_name_and_shape, some_names


class StagedWeights:
    """Holds at most one new value for each of the model's tensors, in its dtype. Errors name `field` and the tensor."""

    def __init__(self, model: Any, field: str, *, keep_buffers: bool = False) -> None:
        self._field = field
        self._keep_buffers = keep_buffers
        self.targets: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._given: set[str] = set()
        self._values: dict[Tensor, tuple[str, Tensor]] = {}  # keyed by the model's tensor, so tied names share an entry

    def check(self, name: str, shape: Sequence[int]) -> None:
        target = self.targets.get(name)
        check_name_and_shape(self._field, name, shape, None if target is None else target.shape, self._given)

    def add(self, name: str, value: Tensor) -> None:
        """Nothing else may hold `value`."""
        self.check(name, value.shape)
        target = self.targets[name]
        if value.is_floating_point() != target.is_floating_point():
            raise invalid(self._field, f"{name!r} is {value.dtype}, and the model's is {target.dtype}")
        value = value.to(target.dtype)
        check_finite(self._field, name, value)
        twin, first = self._values.setdefault(target, (name, value))
        if twin != name and not torch.equal(first, value):
            raise invalid(self._field, f"{name!r} differs from {twin!r}, and the model ties them")
        self._given.add(name)

    def check_whole(self) -> None:
        absent = {name: target for name, target in self.targets.items() if target not in self._values}
        if missing := [name for name in absent if isinstance(absent[name], nn.Parameter) or not self._keep_buffers]:
            raise invalid(self._field, f"{some_names(missing)} is missing")

    @torch.inference_mode()
    def swap_in(self, *, keep_old: bool) -> None:
        """Copies the values into the model in place, which keeps ties and hooks and needs no more device memory.

        With `keep_old`, each of the model's old values takes the place of the new one here.
        """
        for target, (name, value) in self._values.items():
            if keep_old:
                self._values[target] = name, target.to("cpu", copy=True)
            target.copy_(value)

    def close(self) -> None:
        self._values.clear()
