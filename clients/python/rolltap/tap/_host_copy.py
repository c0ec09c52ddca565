"""Copies the rows that a `Recording` took to the host, on a side stream if they are on a GPU."""

from collections.abc import Iterator, Sequence
from functools import cache

import ml_dtypes
import torch
from torch import Tensor

from rolltap._wire.gather import Take
from rolltap._wire.hooks import Site
from rolltap._wire.tensors import Array
from rolltap.tap._recording import Block, Recording


class TorchHostCopy:
    """The `HostCopy` of a recording's torch tensors."""

    def __init__(self, recording: Recording) -> None:
        self._on_device = recording.blocks()  # a generator: once it is used up, nothing here holds device memory
        self._on_host: list[Block] = []
        self._arrivals: list[torch.cuda.Event] = []

    def start(self) -> None:
        self._on_host = [block._replace(values=to_host(block.values, self._arrivals)) for block in self._on_device]

    @property
    def done(self) -> bool:
        return all(arrival.query() for arrival in self._arrivals)

    def blocks(self) -> Iterator[tuple[tuple[Site, ...], Array, Sequence[Take]]]:
        for arrival in self._arrivals:
            arrival.synchronize()
        for sites, values, takes in self._on_host:
            yield sites, to_numpy(values), takes


def to_host(values: Tensor, arrivals: list[torch.cuda.Event]) -> Tensor:
    """On CUDA this adds an event to `arrivals`, and the result is valid only once that event has passed."""
    if not values.is_cuda:
        return values.cpu()
    side = _side_stream(values.device)
    side.wait_stream(torch.cuda.current_stream(values.device))
    pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    with torch.cuda.stream(side):
        pinned.copy_(values, non_blocking=True)
    values.record_stream(side)  # otherwise the next pass could reuse this memory during the copy
    arrivals.append(side.record_event(torch.cuda.Event()))
    return pinned


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def to_numpy(values: Tensor) -> Array:
    array: Array = values.view(torch.int16).numpy() if values.dtype == torch.bfloat16 else values.numpy()
    return array.view(ml_dtypes.bfloat16) if values.dtype == torch.bfloat16 else array
