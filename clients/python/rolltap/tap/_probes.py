"""A probe as a forward pass needs it: one site, and the arithmetic on its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rolltap._wire import readouts
from rolltap._wire.hooks import Site
from rolltap._wire.output_arrays import READOUT_PREFIX
from rolltap._wire.shared_tensors import NO_ARRAYS, SharedArray, SharedArrays, array_of
from rolltap.tap._device_arrays import DeviceArrays
from rolltap.v1.generation_pb2 import Readout
from rolltap.v1.worker_pb2 import Hook


@dataclass(frozen=True, slots=True)
class RowProbe:
    name: str  # of its array and its series: "readout/" and the readout's name
    site: Site
    weight: SharedArray  # [width] or [m, width]
    bias: tuple[float, ...] = ()  # empty, one value or m values


def row_probes(
    messages: Sequence[Readout], probe_hooks: Sequence[Hook], kept: SharedArrays = NO_ARRAYS
) -> tuple[RowProbe, ...]:
    """Resolves the probes among checked readouts."""
    sites = readouts.sites(messages, probe_hooks)
    return tuple(
        RowProbe(READOUT_PREFIX + each.name, sites[each.name], array_of(each.probe.weight, kept), (*each.probe.bias,))
        for each in messages
        if each.name in sites
    )


def probe_values(rows: Tensor, probe: RowProbe, arrays: DeviceArrays) -> Tensor:
    """From rows [n, width] to float32 [n], or [n, m] for a weight with two axes."""
    weight = arrays.get(probe.weight, rows.device)
    with torch.autocast(rows.device.type, enabled=False):
        values = rows.float() @ weight.t()
    return values + torch.tensor(probe.bias).to(rows.device, non_blocking=True) if any(probe.bias) else values
