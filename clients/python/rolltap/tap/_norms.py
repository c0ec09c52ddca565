"""Computes what a norm holds before its weight and bias. No module returns that tensor."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

# transformers' own norms that subtract the mean. Other classes named LayerNorm, such as T5's, do not.
_CENTRED = {"CohereLayerNorm", "Cohere2LayerNorm", "OlmoLayerNorm"}
_OLMO_EPSILON = 1e-5  # OLMo's norm has no attribute for its epsilon


def normalizer(norm: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """A function from the norm's input to its normalized values, or None if the kind of norm is unknown."""
    for module in norm.modules():  # a wrapper, such as PEFT's, holds the norm itself
        kind = type(module).__name__
        centred = isinstance(module, nn.LayerNorm) or kind in _CENTRED
        default = _OLMO_EPSILON if kind == "OlmoLayerNorm" else None
        epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", default))
        if (centred or "RMSNorm" in kind) and epsilon is not None:
            return partial(_normalize, centred, epsilon)
    return None


def _normalize(centred: bool, epsilon: float, rows: Tensor) -> Tensor:
    values = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if centred:
        values = values - values.mean(-1, keepdim=True)
    return (values * (values.square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(rows.dtype)
