"""Copies small inputs to the model's device."""

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copies host `values` to `device`. On CUDA it does not wait for the kernels that are already queued."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)
