"""Moves the model between its device and host memory, for a sleep."""

import gc
from collections.abc import Iterable

import torch
from torch import Tensor

from rolltap.worker.backends.shared.residency import Resident
from rolltap.worker.backends.torch.runners.base import Runner


def move_memory(resident: Resident, device: torch.device, weights: Iterable[Tensor], runner: Runner) -> None:
    """Each tensor stays the same object, which keeps ties, hooks and the targets of a staged update.

    An update can write to the weights in host memory, so `Resident.WEIGHTS` moves nothing.
    """
    if resident == Resident.EVERYTHING:
        for tensor in weights:
            tensor.data = tensor.data.to(device)
        runner.restore_cache()
    elif resident == Resident.NOTHING:
        runner.release_cache()
        for tensor in weights:
            tensor.data = tensor.data.cpu()
        if device.type == "cuda":
            gc.collect()  # a reference cycle may hold the last pass's tensors
            torch.cuda.empty_cache()
