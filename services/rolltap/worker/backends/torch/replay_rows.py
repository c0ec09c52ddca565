"""Records the rows that a trainer replays: each position's routed experts, and the positions that its indexer picks."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rolltap._wire.tensors import Array
from rolltap.tap._points import expert_argument, find_layers

# The indexers of other families pick blocks or compressed entries, not positions.
_INDEXED_MODELS = {"deepseek_v32", "glm_moe_dsa"}


class ReplayRows:
    """Hooks a model's experts and indexers. A position's row is int32 [layers, width]: experts, then positions."""

    @torch.inference_mode()
    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self._device = model.device
        self._layer_count: int = config.num_hidden_layers
        self._experts: dict[int, Tensor] = {}  # by layer, from the last forward pass
        self._indexed: dict[int, Tensor] = {}
        self.experts_per_token = self.indexer_topk = 0
        try:
            layers = find_layers(model, self._layer_count)
        except LookupError:
            return
        self.experts_per_token = self._watch_experts(model, layers)
        if config.model_type in _INDEXED_MODELS:
            self._watch_indexers(layers)
            self.indexer_topk = config.index_topk

    @property
    def row_bytes(self) -> int:
        return 4 * self._layer_count * (self.experts_per_token + self.indexer_topk)

    def new_rows(self, count: int) -> Tensor:
        width = self.experts_per_token + self.indexer_topk
        return torch.empty((count, self._layer_count, width), dtype=torch.int32, device=self._device)

    def last_pass(self, positions: Sequence[int]) -> Tensor:
        """Returns the rows of the forward pass that has just consumed `positions`."""
        rows = self.new_rows(len(positions)).fill_(-1)
        experts, indexed = rows.split([self.experts_per_token, self.indexer_topk], dim=2)
        for target, by_layer in ((experts, self._experts), (indexed, self._indexed)):
            for layer, chosen in by_layer.items():
                target[:, layer, : chosen.shape[1]] = chosen
            by_layer.clear()
        if self.indexer_topk:
            # With fewer than k earlier positions, an indexer may pick later ones. The causal mask hides those, so they
            # become -1.
            future = indexed > torch.tensor(positions, device=self._device)[:, None, None]
            indexed.copy_(indexed.masked_fill(future, -1).sort(descending=True).values)
        return rows

    def to_host(self, rows: Tensor, counts: Sequence[int]) -> list[dict[str, Array]]:
        """Copies `rows` to the host in one transfer, and cuts them into runs of `counts` rows, by array name."""
        parts = np.split(rows.cpu().numpy(), [self.experts_per_token], axis=2)
        named = [pair for pair in zip(("routed_experts", "indexer_topk"), parts, strict=True) if pair[1].shape[2]]
        return [
            {name: part[end - count : end].copy() for name, part in named}
            for count, end in zip(counts, accumulate(counts), strict=True)
        ]

    def _watch_experts(self, model: Any, layers: nn.ModuleList) -> int:
        """Hooks each layer's experts, and returns the number of experts for a token.

        It returns 0, and leaves no hooks, unless every layer with experts passes their ids to exactly one module, with
        a row for each token.
        """
        found = {}
        for number, layer in enumerate(layers):
            modules = [module for module in layer.modules() if expert_argument(module)]
            if len(modules) == 1:
                found[number] = modules[0]
            elif modules or any(name.rpartition(".")[2] == "experts" for name, _ in layer.named_modules()):
                return 0
        if not found:
            return 0
        handles = [
            module.register_forward_pre_hook(partial(self._note_experts, n, expert_argument(module)), with_kwargs=True)
            for n, module in found.items()
        ]
        tokens = 3
        model(input_ids=torch.zeros((1, tokens), dtype=torch.long, device=self._device), use_cache=False)
        seen, self._experts = self._experts.values(), {}
        if len(seen) == len(found) and all(len(ids) == tokens and not ids.is_floating_point() for ids in seen):
            return max(ids.shape[1] for ids in seen)
        for handle in handles:
            handle.remove()
        return 0

    def _watch_indexers(self, layers: nn.ModuleList) -> None:
        for number, layer in enumerate(layers):
            attention: Any = layer.self_attn
            if attention.indexer is None:
                attention.register_forward_pre_hook(partial(self._note_reused, number), with_kwargs=True)
            else:
                attention.indexer.register_forward_hook(partial(self._note_indexed, number))

    def _note_experts(self, layer: int, name: str | None, _module: nn.Module, args: Any, options: Any) -> None:
        self._experts[layer] = (args[1] if len(args) > 1 else options[name]).flatten(0, -2)

    def _note_indexed(self, layer: int, _module: nn.Module, _args: Any, output: Tensor) -> None:
        self._indexed[layer] = output[0]

    def _note_reused(self, layer: int, _module: nn.Module, _args: Any, options: Any) -> None:
        self._indexed[layer] = options["prev_topk_indices"][0]
