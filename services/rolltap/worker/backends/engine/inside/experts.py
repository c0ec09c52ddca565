"""Keeps each position's routed experts, by the position's slot in the engine's KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor


class ExpertTap:
    """Make it before the engine compiles the model or records a graph. A row is int16 [layers, k]."""

    def __init__(
        self, layer_count: int, layers: Sequence[int], per_token: int, max_pass_tokens: int, device: torch.device
    ) -> None:
        """`layers` are those that have experts."""
        self.per_token = per_token
        self._layers = torch.tensor(layers, device=device)
        self._pass = torch.full((max_pass_tokens, layer_count, per_token), -1, dtype=torch.int16, device=device)
        self._by_slot: Tensor | None = None

    def note(self, layer: int, expert_ids: Tensor) -> None:
        """The model calls this with a layer's experts [tokens, k or more]. A CUDA graph can replay it.

        The ids must be the checkpoint's, best first. Columns past k, which hold fused shared experts, are left out.
        """
        rows = expert_ids[: self._pass.shape[0], : self.per_token]
        self._pass[: rows.shape[0], layer] = rows

    def keep_slots(self, slot_count: int) -> None:
        self._by_slot = self._pass.new_full((slot_count, *self._pass.shape[1:]), -1)

    def begin(self, tokens: int) -> None:
        self._pass[:tokens] = -1

    def finish(self, slots: Tensor | None) -> None:
        """Keeps the rows of the pass that has just written these slots."""
        if self._by_slot is not None:
            assert slots is not None
            self._by_slot.index_copy_(0, slots.long(), self._pass[: len(slots)])

    def of_pass(self, rows: Tensor) -> Tensor:
        return self._pass[rows]

    def of_slots(self, slots: Tensor) -> Tensor:
        assert self._by_slot is not None
        return self._by_slot[slots.long()]

    def complete(self, rows: Tensor) -> Tensor:
        """Whether every layer with experts gave them for these rows, as a scalar on the device."""
        return (rows[:, self._layers] >= 0).all()
