"""Keeps the arrays of probes and edits on the devices that use them."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rolltap._wire.shared_tensors import SharedArray


class DeviceArrays:
    """Copies each array to a device once. The copy is freed with the last reference to its `SharedArray`."""

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[SharedArray, dict[torch.device, Tensor]] = WeakKeyDictionary()

    def get(self, array: SharedArray, device: torch.device) -> Tensor:
        copies = self._copies.setdefault(array, {})
        if device not in copies:
            with torch.inference_mode(False):  # a later pass may need gradients
                copies[device] = torch.tensor(array.values, device=device)
        return copies[device]

    def clear(self) -> None:
        self._copies.clear()
