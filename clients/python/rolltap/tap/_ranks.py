"""Tensor parallelism: the ranks that run one batch together, and which of them sends what."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from rolltap._wire.errors import unsupported
from rolltap._wire.hooks import ATTENTION, NAMES, NORM, Site
from rolltap._wire.rows import Rows, Shard
from rolltap._wire.sender import Sender
from rolltap.tap._sites import Sites

T = TypeVar("T")

# The hooks between a block's first projections and its last.
_INSIDE_BLOCK = {"q", "k", "k_scaled", "v", "z", "mlp_post", *ATTENTION}
# transformers' tensor-parallel styles whose modules take and give whole tensors.
_WHOLE = {None, "colwise_gather_output", "rowwise_split_input", "embedding_rowwise", "replicated_with_grad_allreduce"}
# From a colwise module to the next rowwise one, each rank has its own run of the heads or the width.
_SPLIT = {"colwise", "rowwise"}


class ShardsOnly:
    """The sender for a rank other than 0.

    It passes on only that rank's shards, since rank 0 sends the whole tensors.
    """

    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    def send_rows(self, rows: Rows) -> None:
        if rows.shard:
            self._sender.send_rows(rows)


class Ranks:
    """The ranks that run one model.

    A model that is not split has one rank. Every rank must call the same methods in the same order.
    """

    def __init__(self, model: Any) -> None:
        mesh = getattr(model, "_device_mesh", None)
        if mesh is not None and "pp" in (mesh.mesh_dim_names or ()) and mesh["pp"].size() > 1:
            raise unsupported("model", "pipeline parallelism leaves each rank only some layers")
        self.rank, self.total = 0, model.tp_size or 1
        if mesh is None or self.total == 1:
            self.total = 1
            return
        self._group = mesh.get_group("tp" if mesh.ndim > 1 else None)
        self.rank = dist.get_rank(self._group)
        plan = model.tp_plan
        self._styles = {
            module: plan.get(name) or plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
            for name, module in model.named_modules()
        }
        self._head = model.get_output_embeddings()
        blocks = [module for module in model.modules() if not isinstance(module, PreTrainedModel)]
        self._parents = {child: block for block in blocks for child in block.children()}

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in order."""
        values = [value] * self.total
        if self.total > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def shares(self, captured: Sequence[Site], sites: Sites) -> dict[Shard | None, tuple[Site, ...]]:
        """What this rank takes: its shard of the split sites, and on rank 0 the others whole."""
        split = tuple(site for site in captured if self.total > 1 and self._is_split(site, sites))
        whole = tuple(site for site in captured if site not in split)
        if self.rank:  # every rank must take final_logits, which widens the input of a head that gathers from all ranks
            whole = tuple(site for site in whole if site.hook.removesuffix(NORM) == "final_logits")
        return {shard: own for shard, own in [(None, whole), (Shard(self.rank, self.total), split)] if own}

    def check_whole(self, wanted: Iterable[Site], sites: Sites, field: str) -> None:
        """Probes and edits need whole rows on every rank."""
        for site in wanted if self.total > 1 else ():
            if self._is_split(site, sites, field):
                raise unsupported(field, f"{site.hook} is split over the ranks, so none of them has its whole row")

    def _is_split(self, site: Site, sites: Sites, field: str = "capture.hooks") -> bool:
        hook = site.hook.removesuffix(NORM)
        module = self._head if hook == "final_logits" else sites.module(Site(hook, site.layer))
        if hook in _INSIDE_BLOCK:
            block = module if hook in ATTENTION else self._parents[module]
            styles = {self._styles[each] for each in block.modules()} - _WHOLE
            split, joinable = bool(styles), styles in (set(), _SPLIT)
        else:
            style = self._styles[module]
            split = hook not in NAMES and style == "colwise"
            joinable = split or style == "rowwise" or (style in _WHOLE and not self._is_in_split_block(module))
        if not joinable:
            raise unsupported(field, f"the tensor-parallel plan does not say how the shards of {hook} join")
        if split and hook != site.hook:
            raise unsupported("capture.hooks", f"{hook} is split over the ranks, so none of them has its norm")
        return split

    def _is_in_split_block(self, module: nn.Module) -> bool:
        while module in self._parents:
            module = self._parents[module]
            if any(self._styles[child] not in _WHOLE for child in module.children()):
                return True
        return False
