"""Runs LoRA adapters in a transformers model. Each row of a forward pass may have its own adapter, or none."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rolltap._wire.errors import error
from rolltap.tap._attention import Lens
from rolltap.worker.backends.shared.adapters import Adapter, adaptable_layers
from rolltap.worker.backends.shared.sequences import TokenSpan
from rolltap.worker.backends.torch.model import Through
from rolltap.worker.backends.torch.runners.base import PassWatcher

# By layer: A, and B times the adapter's scale.
_Pairs = dict[str, tuple[Tensor, Tensor]]


class TorchAdapters:
    """An `AdapterHost`. As in PEFT, an adapter computes in float32 whatever the model's dtype."""

    dtype = torch.float32

    def __init__(self, model: Any) -> None:
        self.layers = adaptable_layers(model)
        self._model = model
        self._loaded: dict[Adapter, _Pairs] = {}
        self._hooked: set[str] = set()  # a layer gets its hook with its first adapter, so the others cost nothing
        # The adapters of the pass under way, each with its rows. None stands for all rows.
        self._in_pass: list[tuple[_Pairs, Tensor | None]] = []
        self._pass_rows = 0

    def tensors(self) -> list[Tensor]:
        """Every loaded adapter's tensors, which move with the model's for a sleep."""
        return [tensor for pairs in self._loaded.values() for pair in pairs.values() for tensor in pair]

    def load(self, adapter: Adapter) -> None:
        device, scale = self._model.device, adapter.settings.scale
        try:
            pairs = {
                name: (a.to(device, copy=True), (b * scale(name)).to(device)) for name, (a, b) in adapter.pairs.items()
            }
        except torch.OutOfMemoryError:
            raise error("WORKER_FAILED", f"{device} has no room for the adapter: lower --kv-cache-mb") from None
        self._loaded[adapter] = pairs
        for name in pairs.keys() - self._hooked:
            # It runs before any hook of a capture, which must see the adapted output.
            self._model.get_submodule(name).register_forward_hook(partial(self._add, name), prepend=True)
            self._hooked.add(name)

    def unload(self, adapter: Adapter) -> None:
        del self._loaded[adapter]
        self._in_pass = []

    def watch(self, then: PassWatcher, spans: Sequence[TokenSpan], lens: Lens | None) -> Through:
        """With `then` bound, this is the runners' `PassWatcher`."""
        rows: dict[Adapter, list[int]] = defaultdict(list)
        self._pass_rows = 0
        for span in spans if self._loaded else ():
            start, self._pass_rows = self._pass_rows, self._pass_rows + len(span)
            if adapter := span.sequence.request.adapter:
                rows[adapter] += range(start, self._pass_rows)
        self._in_pass = [
            (
                self._loaded[adapter],
                None if len(own) == self._pass_rows else torch.tensor(own, device=self._model.device),
            )
            for adapter, own in rows.items()
        ]
        return then(spans, lens)

    def _add(self, name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        for pairs, rows in self._in_pass:
            if name not in pairs:
                continue
            a, b = pairs[name]
            if rows is None:
                return (output + inputs[0].float() @ a.T @ b.T).to(output.dtype)
            own, flat = inputs[0].reshape(self._pass_rows, a.shape[1])[rows], output.view(self._pass_rows, len(b))
            flat[rows] = (flat[rows] + own.float() @ a.T @ b.T).to(output.dtype)
        return output
