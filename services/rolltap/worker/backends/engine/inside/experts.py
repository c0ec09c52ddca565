"""Keeps each position's routed experts, by the position's slot in the engine's KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _copy_ids(expert_ids: Tensor, layer: int, buffer: Tensor) -> None:
    rows = expert_ids[: buffer.shape[0], : buffer.shape[2]]
    buffer[: rows.shape[0], layer] = rows


# vLLM traces a model once, on its largest pass, and keeps no guard. Traced slices would keep that pass's length.
_copy_ids_op = torch.library.custom_op("rolltap::note_experts", _copy_ids, mutates_args=["buffer"])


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

        The ids must be the checkpoint's. Columns past k, which hold fused shared experts, are left out.
        """
        (_copy_ids_op if torch.compiler.is_compiling() else _copy_ids)(expert_ids, layer, self._pass)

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
