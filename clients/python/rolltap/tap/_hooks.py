"""Finds where each hook sits in a Hugging Face model, and records the values that pass there."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor, nn

from rolltap._wire.tensors import Array

HOOKS = ("resid_post",)


class Site(NamedTuple):
    hook: str
    layer: int


def find_layers(model: nn.Module, layer_count: int) -> nn.ModuleList:
    """Raises LookupError if the layers cannot be told."""
    find_decoder: Any = getattr(model, "get_decoder", lambda: model)
    # modules() goes outside in, so the layers come before any list inside one, such as its experts.
    for module in find_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == layer_count:
            return module
    raise LookupError(f"{type(model).__name__} has no list of {layer_count} layers")


def find_sites(model: nn.Module, layer_count: int) -> dict[Site, nn.Module]:
    """Maps each site to the module whose output it is. Raises LookupError if the layers cannot be told."""
    return {Site("resid_post", number): layer for number, layer in enumerate(find_layers(model, layer_count))}


class Recording:
    """Chosen token rows of one or more forward passes, at several sites."""

    def __init__(self, sites: Sequence[Site], rows: Tensor) -> None:
        self.sites = sites
        self._rows = rows  # ascending; indexes the passes' tokens end to end, with batch and position flattened
        self._host_rows: list[int] = rows.tolist()
        self._seen = dict.fromkeys(sites, 0)
        self._values: dict[Site, list[Tensor]] = {site: [] for site in sites}

    @contextmanager
    def attached(self, modules: Mapping[Site, nn.Module]) -> Iterator[None]:
        with ExitStack() as handles:
            for site in self.sites:
                handles.enter_context(modules[site].register_forward_hook(partial(self._take, site)))
            yield

    def to_host(self) -> Array:
        """[sites, rows, width] in the model's dtype, through one copy from the device."""
        values = torch.cat([piece for site in self.sites for piece in self._values[site]])
        values = values.view(len(self.sites), len(self._rows), values.shape[1]).cpu()
        if values.dtype == torch.bfloat16:
            return np.asarray(values.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
        return values.numpy()

    def _take(self, site: Site, _module: nn.Module, _inputs: object, output: Tensor | Sequence[Tensor]) -> None:
        value = (output if isinstance(output, Tensor) else output[0]).detach().flatten(0, -2)
        start = self._seen[site]
        self._seen[site] = end = start + len(value)
        rows = self._rows[bisect_left(self._host_rows, start) : bisect_left(self._host_rows, end)]
        # index_select copies, so a later layer may change the original in place.
        self._values[site].append(value.index_select(0, rows - start if start else rows))
