"""Checks each new tensor and writes it to a private folder, so that an engine loads a whole, good set or nothing."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from rolltap._wire.errors import invalid
from rolltap.worker.backends.engine.weights.files import Checkpoint, Spool
from rolltap.worker.backends.engine.weights.layout import Layout
from rolltap.worker.backends.shared.weights import check_finite, check_name_and_shape, some_names

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class SpooledWeights:
    """A `Staging`. Errors name `field` and the tensor."""

    def __init__(
        self,
        layout: Layout,
        current: Checkpoint,
        dtype: torch.dtype,
        spool: Spool,
        field: str,
        *,
        keep_buffers: bool = False,
    ) -> None:
        """`dtype` is the one that the engine computes in."""
        self._layout, self._current, self._dtype, self._spool, self._field = layout, current, dtype, spool, field
        self._optional = layout.optional | layout.buffers if keep_buffers else layout.optional
        self._given: set[str] = set()
        self._filled: dict[str, tuple[str, bytes]] = {}  # for each of the checkpoint's tensors: its source and digest

    def check(self, name: str, shape: Sequence[int]) -> None:
        source = self._layout.sources.get(name)
        check_name_and_shape(self._field, name, shape, source and source.shape, self._given)

    def add(self, name: str, value: Tensor) -> None:
        """Nothing else may hold `value`."""
        self.check(name, value.shape)
        self._given.add(name)
        targets = self._layout.sources[name].targets
        value = self._typed(name, value, targets[0]).contiguous()
        tied = self._layout.sources[name].tied
        digest = hashlib.sha256(value.reshape(-1).view(torch.uint8).numpy().data).digest() if tied else b""
        if earlier := next((self._filled[target] for target in targets if target in self._filled), None):
            if not tied:
                raise invalid(self._field, f"{name!r} is given twice, the first time as {earlier[0]!r}")
            if digest != earlier[1]:
                raise invalid(self._field, f"{name!r} differs from {earlier[0]!r}, and the model ties them")
            return
        for target, part in self._layout.convert(name, value).items():
            self._filled[target] = name, digest
            self._spool.add(target, part)

    def check_whole(self) -> None:
        absent = [name for name in self._layout.headers if name not in self._filled]
        if missing := [name for name in absent if name not in self._optional]:
            raise invalid(self._field, f"{some_names(missing)} is missing")
        for name in absent:
            self._spool.add(name, self._current.tensor(name))
        self._spool.finish()

    def _typed(self, name: str, value: Tensor, target: str) -> Tensor:
        """Checks the value. It rounds no more than the engine will, since some tensors stay in float32."""
        stored = _FLOATS.get(self._layout.headers[target].dtype)
        if stored is None or value.dtype not in _FLOATS.values():  # a quantized tensor is useless in another dtype
            if value.dtype != (own := stored or self._current.tensor(target).dtype):
                raise invalid(self._field, f"{name!r} is {value.dtype}, and the model's is {own}")
            if value.is_floating_point():
                check_finite(self._field, name, value.float())
            return value
        check_finite(self._field, name, rounded := value.to(self._dtype))
        return rounded if stored == self._dtype else value
