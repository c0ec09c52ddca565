"""Has an SGLang model note its rows at each site.

Many of SGLang's models keep the residual stream in the batch, where a boundary object before each block brings it up to
date. The others pass it through their layers' arguments, which `module_sites` reads.
"""

from collections.abc import Sequence
from typing import Any

from sglang.srt.layers.layer_boundary.output import UnreducedOutput
from sglang.srt.layers.layer_boundary.residual.stream import DeclaredSum
from sglang.srt.layers.layer_boundary.stage import StageBoundary
from sglang.srt.runtime_context import get_parallel
from torch import nn

from rolltap.tap._points import _child, _multiplier
from rolltap.worker.backends.engine.inside.module_sites import argument, watch_blocks, watch_ends, watch_residual
from rolltap.worker.backends.engine.inside.rows import RowTap


class ModelSites:
    """With several ranks, a block's output may be a partial sum that a fused kernel adds straight to the residual.

    Summing it in the model would cost every pass a collective. So each rank notes its own part of `attn_out` and
    `mlp_out`, and `finish` sums the copied rows alone. A whole output counts as the first rank's part.
    """

    def __init__(self, tap: RowTap, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        self._tap = tap
        self._group = get_parallel().tp_group
        self._is_first = get_parallel().tp_rank == 0
        norm = watch_ends(tap, model, layers)
        for number, layer in enumerate(layers):
            if _has_boundaries(layer):
                self._watch_stream(layer, number)
            else:
                watch_residual(tap, layer, number)
            # A norm after a block, as in Gemma 2, takes a whole sum.
            if _has_boundaries(layer) and not _child(layer, "post_feedforward_layernorm", "post_mlp_layernorm"):
                self._watch_contributions(layer, number)
            else:
                watch_blocks(tap, layer, number, copies=self._is_first)
        if norm and _has_boundaries(layers[-1]):
            last = tap.index("resid_post", len(layers) - 1)
            norm.register_forward_pre_hook(lambda _, arguments: tap.note(last, *arguments[:2]))

    def begin(self) -> None:
        if not self._is_first and len(parts := self._tap.block_outputs()):
            parts.zero_()

    def finish(self) -> None:
        if self._group.world_size > 1 and len(parts := self._tap.block_outputs()):
            parts.copy_(self._group.all_reduce(parts.clone()))

    def _watch_stream(self, layer: Any, number: int) -> None:
        """Notes this layer's `resid_pre` and the previous layer's `resid_post`, which its first boundary completes.

        The boundary adds and normalises in one kernel, so the stream is edited before it, and copied after it.
        """
        tap = self._tap
        sites = [tap.index("resid_pre", number), *([tap.index("resid_post", number - 1)] if number else [])]
        prepare = layer.attn_boundary.prepare

        def prepare_and_note(hidden_states: Any, forward_batch: Any, **options: Any) -> Any:
            self._edit_stream(sites[-1], hidden_states, forward_batch)
            prepared = prepare(hidden_states, forward_batch, **options)
            for site in sites:
                tap.note(site, forward_batch.residual_stream.residual, edits=False)
            return prepared

        layer.attn_boundary.prepare = prepare_and_note

    def _edit_stream(self, site: int, hidden_states: Any, forward_batch: Any) -> None:
        stream = forward_batch.residual_stream
        if (pending := stream.pending) is None:
            self._tap.note(site, hidden_states, copies=False)
        elif pending.update.is_plain_add:  # the value is None if a fused kernel has yet to combine the experts' outputs
            self._tap.note(
                site, pending.value, stream.residual, copies=False, leads=self._is_first or pending.owed is None
            )

    def _watch_contributions(self, layer: Any, number: int) -> None:
        """Notes `attn_out` and `mlp_out` while each waits to be added to the stream."""
        stages = (layer.attn_boundary.declaration, layer.ffn_boundary.declaration)
        if _multiplier(layer, "residual_multiplier") or any(stage.output_transform for stage in stages):
            return  # the hooks are defined as the values before a multiplier
        attn_out, mlp_out = self._tap.index("attn_out", number), self._tap.index("mlp_out", number)
        prepare, batch_of = layer.ffn_boundary.prepare, argument(layer, "forward_batch")

        def note_and_prepare(hidden_states: Any, forward_batch: Any, **options: Any) -> Any:
            self._note_contribution(attn_out, forward_batch)
            return prepare(hidden_states, forward_batch, **options)

        layer.ffn_boundary.prepare = note_and_prepare
        layer.register_forward_hook(
            lambda _, arguments, options, __: self._note_contribution(mlp_out, batch_of(arguments, options)),
            with_kwargs=True,
        )

    def _note_contribution(self, site: int, forward_batch: Any) -> None:
        pending = getattr(getattr(forward_batch, "residual_stream", None), "pending", None)
        if pending is None or not pending.update.is_plain_add:
            return
        if isinstance(pending.owed, DeclaredSum | UnreducedOutput):
            self._tap.note(site, pending.value, leads=self._is_first)
        elif pending.owed is None:
            self._tap.note(site, pending.value, copies=self._is_first)


def _has_boundaries(layer: nn.Module) -> bool:
    return all(isinstance(getattr(layer, name, None), StageBoundary) for name in ("attn_boundary", "ffn_boundary"))
