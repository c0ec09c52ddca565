"""Has a vLLM model note its rows at each site, and makes them whole where each rank holds only a part.

With tensor parallelism, some models leave a block's output as partial sums, for a fused kernel in the next norm to add.
Summing them in the model would cost every pass a collective. So each rank notes its own part, only the first rank adds
the residual to its part, and `finish` sums the copied rows alone. Edits need no sum.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group

from rolltap.tap._points import _DOWN_PROJECTIONS, _OUT_PROJECTIONS, _child
from rolltap.worker.backends.engine.inside import module_sites
from rolltap.worker.backends.engine.inside.rows import RowTap
from rolltap.worker.backends.shared.devices import upload

# The ranks compare this many channels of one row at each site, to within two roundings of bfloat16.
_COMPARED_CHANNELS, _TOLERANCE = 64, 2**-7


class ModelSites:
    def __init__(self, tap: RowTap, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        self._tap, self._group = tap, get_tp_group()
        self._split = _split_sites(tap, layers) if self._group.world_size > 1 else frozenset()
        if self._group.rank_in_group:
            tap.follows = self._split
        # The fused kernel also takes the place of the final norm's module.
        self._fuses_final_norm = tap.index("resid_post", len(layers) - 1) in self._split
        module_sites.watch_ends(tap, model, layers, with_norm=not self._fuses_final_norm)
        for number, layer in enumerate(layers):
            module_sites.watch_residual(tap, layer, number)
            module_sites.watch_blocks(tap, layer, number)

    def finish(self, hidden_states: Tensor) -> None:
        """Every rank calls it after each pass, with the model's output, before it computes the logits."""
        if self._fuses_final_norm:
            self._tap.note(self._tap.index("final_ln"), hidden_states)
        if self._group.world_size == 1 or not (places := self._tap.places()):
            return
        buffer = self._tap.buffer
        if parts := [torch.arange(rows.start, rows.stop) for site, rows in places.items() if site in self._split]:
            rows = upload(torch.cat(parts), buffer.device)
            buffer[rows] = self._group.all_reduce(buffer[rows].float()).to(buffer.dtype)
        self._spoil_unequal(places)

    def _spoil_unequal(self, places: dict[int, range]) -> None:
        """Whole rows are the same on every rank. A site where the ranks differ holds parts, and is not stored."""
        buffer = self._tap.buffer
        sites, rows = upload(torch.tensor([(site, own[-1]) for site, own in places.items()]), buffer.device).T
        by_rank = self._group.all_gather(buffer[rows, :_COMPARED_CHANNELS].float()[None], dim=0)
        is_close = torch.isclose(by_rank, by_rank[0], rtol=_TOLERANCE, atol=0, equal_nan=True)
        self._tap.spoil(sites, is_close.all(0).float().mean(1) < 0.5)


def _split_sites(tap: RowTap, layers: Sequence[nn.Module]) -> frozenset[int]:
    sites = []
    for number, layer in enumerate(layers):
        if _leaves_parts(_child(layer, "self_attn", "attn"), _OUT_PROJECTIONS):
            sites.append(tap.index("attn_out", number))
        if _leaves_parts(_child(layer, "mlp", "feed_forward", "block_sparse_moe"), _DOWN_PROJECTIONS):
            sites.append(tap.index("mlp_out", number))
            if module_sites.carries_pair(layer):
                sites.append(tap.index("resid_post", number))
                sites += [tap.index("resid_pre", number + 1)] if number + 1 < len(layers) else []
    return frozenset(sites)


def _leaves_parts(block: nn.Module | None, projections: Sequence[str]) -> bool:
    if block is None:
        return False
    if experts := getattr(_child(block, "experts"), "moe_config", None):
        return bool(experts.skip_final_all_reduce)
    return not getattr(_child(block, *projections), "reduce_results", True)
