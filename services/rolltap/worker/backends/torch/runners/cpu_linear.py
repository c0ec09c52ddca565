"""Speeds up a CPU's linear layers for the few rows of a decoding step.

The usual product rearranges the whole weight at each call, which takes as long as multiplying some 16 rows by it. So
a layer keeps a second copy, already in the order that oneDNN's kernel reads.
"""

import torch
from torch import Tensor, nn

from rolltap._wire.channels import MIB

# The limit on all the copies together. A layer whose copy would pass it uses the usual product.
_MAX_BYTES = 2048 * MIB
# With a smaller weight, or with more rows, the usual product is as quick.
_MIN_WEIGHT_BYTES = MIB // 4
_MAX_ROWS = 64


class _Prearranged:
    """Replaces a layer's `forward`, and rearranges the weight again whenever the weight has changed."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._arrange()

    def __call__(self, input: Tensor) -> Tensor:  # named as in nn.Linear
        layer = self._layer
        if not 0 < input.numel() <= _MAX_ROWS * layer.in_features:
            return nn.Linear.forward(layer, input)
        if layer.weight._version != self._version:
            self._arrange()
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, self._weight, layer.bias, "none", [], "")
        return output

    def _arrange(self) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(self._layer.weight.detach(), _MAX_ROWS // 2)
        self._version = self._layer.weight._version


def prearrange_weights(model: nn.Module) -> None:
    """Gives float32 linear layers on an x86 CPU a rearranged weight. Those layers then compute no gradients."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return
    room = _MAX_BYTES
    for layer in model.modules():
        if type(layer) is nn.Linear:
            weight = layer.weight
            if weight.is_cpu and weight.dtype == torch.float32 and _MIN_WEIGHT_BYTES <= weight.nbytes <= room:
                layer.forward = _Prearranged(layer)  # type: ignore[method-assign]
                room -= weight.nbytes
