"""Has an SGLang model note its rows at each site.

SGLang's models carry the residual stream in one of three ways: in the layers' hidden states, as transformers does; as a
pair of tensors still to be added; or in the batch, where a boundary object before each block brings it up to date.
"""

import inspect
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.layer_boundary.output import UnreducedOutput
from sglang.srt.layers.layer_boundary.residual.stream import DeclaredSum
from sglang.srt.layers.layer_boundary.stage import StageBoundary
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_parallel
from torch import nn

from rolltap.tap._points import _child, _multiplier
from rolltap.worker.backends.engine.inside.rows import RowTap

# transformers scales these models' embeddings inside the embedding module, and SGLang after it.
_SCALED_LATER = ("gemma", "gemma2")


def find_layers(model: nn.Module, layer_count: int) -> nn.ModuleList:
    """The decoder's layers, or none. A vision tower may have as many layers, but they use no KV cache."""
    for module in model.modules():
        attends = (isinstance(each, RadixAttention) for each in module.modules())
        if isinstance(module, nn.ModuleList) and len(module) == layer_count and any(attends):
            return module
    return nn.ModuleList()


class ModelSites:
    """With several ranks, a block's output may be a partial sum that a fused kernel adds straight to the residual.

    Summing it in the model would cost every pass a collective. So each rank notes its own part of `attn_out` and
    `mlp_out`, and `finish` sums the captured rows alone. A whole output counts as the first rank's part.
    """

    def __init__(self, tap: RowTap, model: nn.Module, layers: nn.ModuleList) -> None:
        self._tap = tap
        self._group = get_parallel().tp_group
        self._is_first = get_parallel().tp_rank == 0
        body = next(module for module in model.modules() if any(child is layers for child in module.children()))
        for number, layer in enumerate(layers):
            boundaries = [getattr(layer, name, None) for name in ("attn_boundary", "ffn_boundary")]
            has_stream = all(isinstance(boundary, StageBoundary) for boundary in boundaries)
            if has_stream:
                self._watch_stream(layer, number)
            else:
                self._watch_layer(layer, number)
            self._watch_blocks(layer, number, has_stream)

        if getattr(getattr(body, "config", None), "model_type", None) in _SCALED_LATER:
            self._on_input(layers[0], tap.index("embed"))
        elif embedding := _child(body, "embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embed_in"):
            self._on_output(embedding, tap.index("embed"))
        if norm := _child(body, "norm", "ln_f", "norm_f", "final_layer_norm", "final_layernorm"):
            self._on_output(norm, tap.index("final_ln"))
            if has_stream:
                last = tap.index("resid_post", len(layers) - 1)
                norm.register_forward_pre_hook(lambda _, arguments: tap.note(last, *arguments[:2]))

    def begin(self) -> None:
        if not self._is_first and len(parts := self._tap.block_outputs()):
            parts.zero_()

    def finish(self) -> None:
        if self._group.world_size > 1 and len(parts := self._tap.block_outputs()):
            parts.copy_(self._group.all_reduce(parts.clone()))

    def _watch_layer(self, layer: nn.Module, number: int) -> None:
        tap, site = self._tap, self._tap.index("resid_post", number)
        self._on_input(layer, tap.index("resid_pre", number))
        if "residual" in inspect.signature(layer.forward).parameters:
            layer.register_forward_hook(lambda _, __, output: tap.note(site, *_as_tuple(output)[:2]))
        else:
            self._on_output(layer, site)

    def _watch_stream(self, layer: Any, number: int) -> None:
        """Only the next layer's boundary adds a layer's last block to the stream."""
        tap = self._tap
        sites = [tap.index("resid_pre", number), *([tap.index("resid_post", number - 1)] if number else [])]
        prepare = layer.attn_boundary.prepare

        def prepare_and_note(hidden_states: Any, forward_batch: Any, **options: Any) -> Any:
            prepared = prepare(hidden_states, forward_batch, **options)
            for site in sites:
                tap.note(site, forward_batch.residual_stream.residual)
            return prepared

        layer.attn_boundary.prepare = prepare_and_note

    def _watch_blocks(self, layer: Any, number: int, has_stream: bool) -> None:
        attn_out, mlp_out = self._tap.index("attn_out", number), self._tap.index("mlp_out", number)
        if mlp := _child(layer, "post_feedforward_layernorm", "post_mlp_layernorm"):  # as in Gemma 2
            attention = _child(layer, "post_self_attn_layernorm", "post_attention_layernorm")
        elif not has_stream:
            attention = _child(layer, "self_attn", "attn", "attention", "self_attention")
            mlp = _child(layer, "mlp", "feed_forward", "block_sparse_moe")
        else:
            # The stream gets a block's output after any multiplier, and the hooks are defined as before it.
            stages = (layer.attn_boundary.declaration, layer.ffn_boundary.declaration)
            if not (_multiplier(layer, "residual_multiplier") or any(stage.output_transform for stage in stages)):
                self._watch_contributions(layer, attn_out, mlp_out)
            return
        for block, site in ((attention, attn_out), (mlp, mlp_out)):
            if block and self._is_first:
                self._on_output(block, site)

    def _watch_contributions(self, layer: Any, attn_out: int, mlp_out: int) -> None:
        prepare = layer.ffn_boundary.prepare

        def note_and_prepare(hidden_states: Any, forward_batch: Any, **options: Any) -> Any:
            self._note_contribution(attn_out, forward_batch)
            return prepare(hidden_states, forward_batch, **options)

        layer.ffn_boundary.prepare = note_and_prepare
        batch_of = _argument(layer, "forward_batch")
        layer.register_forward_hook(
            lambda _, arguments, options, __: self._note_contribution(mlp_out, batch_of(arguments, options)),
            with_kwargs=True,
        )

    def _note_contribution(self, site: int, forward_batch: Any) -> None:
        pending = forward_batch and forward_batch.residual_stream.pending
        if pending is None or not pending.update.is_plain_add:
            return
        if isinstance(pending.owed, DeclaredSum | UnreducedOutput) or (pending.owed is None and self._is_first):
            self._tap.note(site, pending.value)

    def _on_input(self, layer: nn.Module, site: int) -> None:
        hidden_of, residual_of = _argument(layer, "hidden_states"), _argument(layer, "residual")
        layer.register_forward_pre_hook(
            lambda _, *call: self._tap.note(site, hidden_of(*call), residual_of(*call)), with_kwargs=True
        )

    def _on_output(self, module: nn.Module, site: int) -> None:
        module.register_forward_hook(lambda _, __, output: self._tap.note(site, _as_tuple(output)[0]))


def _argument(module: nn.Module, name: str) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """Returns the function that picks this argument, or None, from a call's arguments and keyword arguments."""
    names = [*inspect.signature(module.forward).parameters]
    index = names.index(name) if name in names else len(names)
    return lambda arguments, options: arguments[index] if index < min(len(arguments), len(names)) else options.get(name)


def _as_tuple(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)
