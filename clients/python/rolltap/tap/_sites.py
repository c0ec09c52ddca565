"""The hooks that one model has."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from google.protobuf.timestamp_pb2 import Timestamp
from torch import nn

from rolltap._wire.errors import unsupported
from rolltap._wire.gather import Stream, Take
from rolltap._wire.hooks import ATTENTION, Site
from rolltap.tap._points import Point, argument_names, find_layers, named_points, path_points
from rolltap.tap._recording import Recording

# The trial pass's shape. No other axis of a model is likely to have these sizes.
_TRIAL_BATCH, _TRIAL_WIDTH = 2, 11


class Sites(dict[Site, Point]):
    """Finds a model's hooks. Raises LookupError if the model's layers cannot be identified."""

    def __init__(self, model: Any, paths: bool) -> None:
        """With `paths`, a trial pass finds the modules that give a row for each token, and checks the named hooks."""
        super().__init__(_points(model, paths))
        self._model, self._paths, self._modules = model, paths, [*model.modules()]
        # Measured in the trial pass: how many values one position's row has, or for attention, one key of that row.
        self.sizes: dict[Site, int] = {}
        self.widths: dict[Site, int] = {}  # the same, for only the sites whose rows are floats of a fixed size
        if paths:
            self._try(model)
        self.available: dict[str, list[int]] = {}
        for hook, layer in self:
            self.available.setdefault(hook, []).extend([] if layer is None else [layer])

    def module(self, site: Site) -> nn.Module:
        return self[site].module

    def follow_changes(self) -> None:
        """Moves each hook to the module that has taken its place, such as an adapter around a projection."""
        if (modules := [*self._model.modules()]) != self._modules:
            try:
                points = _points(self._model, self._paths)
            except LookupError as failure:
                raise unsupported("model", str(failure)) from failure
            self.update({site: point for site, point in points.items() if site in self})
            self._modules = modules

    def _try(self, model: Any) -> None:
        columns = range(_TRIAL_WIDTH)
        recording = Recording(self, [Take(Stream("", "", Timestamp(), tuple(self)), 0, columns, 0, columns)])
        with trial_inputs(model) as inputs:
            recording.attempt(model, **inputs)
        lacking = recording.lacking()
        if "logits_to_keep" in argument_names(model):  # the head then sees only some tokens; final_logits has them all
            head = model.get_output_embeddings()
            lacking.update(site for site, point in self.items() if point.module is head)
        for site in lacking:
            del self[site]
        for sites, values, _ in recording.blocks():
            for site in sites:
                self.sizes[site] = values[0, 0].numel() // (_TRIAL_WIDTH if site.hook in ATTENTION else 1)
                if site.hook not in ATTENTION and values.is_floating_point():
                    self.widths[site] = self.sizes[site]
        self.widths = {site: self.widths[site] for site in self if site in self.widths}  # in the order of the layers


@contextmanager
def trial_inputs(model: Any) -> Iterator[dict[str, Any]]:
    """The inputs of a trial pass. Run it in the block, which leaves gradients and random numbers as they were."""
    ids = torch.zeros((_TRIAL_BATCH, _TRIAL_WIDTH), dtype=torch.long, device=model.device)
    with torch.no_grad(), torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        yield {"input_ids": ids, "use_cache": False}


def layers_of(model: Any) -> nn.ModuleList:
    return find_layers(model, model.config.get_text_config().num_hidden_layers)


def _points(model: Any, paths: bool) -> dict[Site, Point]:
    layers = layers_of(model)
    return dict(path_points(model, layers) if paths else ()) | dict(named_points(model, layers))
