"""Notes rows through module hooks, for models whose residual stream passes through their layers' arguments.

A layer either takes and returns the stream whole, as in transformers, or as a pair of tensors still to be added.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from rolltap.tap._points import _child
from rolltap.worker.backends.engine.inside.rows import RowTap

# transformers scales these models' embeddings inside the embedding module, and the engines after it.
_SCALED_LATER = ("gemma", "gemma2", "gemma3_text")
# The layers whose class names begin so take and return a `residual`, but their hidden states include it already.
_STALE_RESIDUAL = ("CohereDecoder", "Exaone4", "GraniteMoeHybrid", "HyperCLOVAX", "PhiMoE")


def find_layers(model: nn.Module, layer_count: int, attention: type) -> Sequence[nn.Module]:
    """The decoder's layers, or none. A vision tower may have as many layers, but none has the class `attention`."""
    for module in model.modules():
        is_candidate = isinstance(module, nn.ModuleList) and len(module) == layer_count
        if is_candidate and any(isinstance(each, attention) for each in module.modules()):
            return module  # type: ignore[return-value]
    return []


def watch_ends(tap: RowTap, model: nn.Module, layers: Sequence[nn.Module], with_norm: bool = True) -> nn.Module | None:
    """Notes `embed`, and `final_ln` if `with_norm`. Returns the final norm.

    Call it before watching the first layer, whose input may be both `embed` and `resid_pre`.
    """
    body = next(module for module in model.modules() if any(id(child) == id(layers) for child in module.children()))
    if getattr(getattr(body, "config", None), "model_type", None) in _SCALED_LATER:
        watch_input(tap, layers[0], tap.index("embed"))
    elif embedding := _child(body, "embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embed_in", "embedding"):
        watch_output(tap, embedding, tap.index("embed"))
    if (norm := _child(body, "norm", "ln_f", "norm_f", "final_layer_norm", "final_layernorm")) and with_norm:
        watch_output(tap, norm, tap.index("final_ln"))
    return norm


def watch_residual(tap: RowTap, layer: nn.Module, number: int) -> None:
    """Notes `resid_pre` and `resid_post`."""
    site = tap.index("resid_post", number)
    watch_input(tap, layer, tap.index("resid_pre", number))
    if carries_pair(layer):
        layer.register_forward_hook(lambda _, __, output: tap.note(site, *_as_tuple(output)[:2]))
    else:
        watch_output(tap, layer, site)


def carries_pair(layer: nn.Module) -> bool:
    """Whether the residual stream is the sum of the layer's `hidden_states` and its `residual`."""
    takes_residual = "residual" in inspect.signature(layer.forward).parameters
    return takes_residual and not type(layer).__name__.startswith(_STALE_RESIDUAL)


def watch_blocks(tap: RowTap, layer: nn.Module, number: int, *, copies: bool = True) -> None:
    """Notes `attn_out` and `mlp_out`. Without `copies`, this rank only edits them."""
    if mlp := _child(layer, "post_feedforward_layernorm", "post_mlp_layernorm"):  # as in Gemma 2
        attention = _child(layer, "post_self_attn_layernorm", "post_attention_layernorm")
    else:
        attention = _child(layer, "self_attn", "attn", "attention", "self_attention")
        mlp = _child(layer, "mlp", "feed_forward", "block_sparse_moe")
    for block, hook in ((attention, "attn_out"), (mlp, "mlp_out")):
        if block:
            watch_output(tap, block, tap.index(hook, number), copies=copies)


def watch_input(tap: RowTap, layer: nn.Module, site: int) -> None:
    hidden_of, residual_of = argument(layer, "hidden_states"), argument(layer, "residual")
    is_pair = carries_pair(layer)
    layer.register_forward_pre_hook(
        lambda _, *call: tap.note(site, hidden_of(*call), residual_of(*call) if is_pair else None), with_kwargs=True
    )


def watch_output(tap: RowTap, module: nn.Module, site: int, *, copies: bool = True) -> None:
    module.register_forward_hook(lambda _, __, output: tap.note(site, _as_tuple(output)[0], copies=copies))


def argument(module: nn.Module, name: str) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """Returns the function that picks this argument, or None, from a call's arguments and keyword arguments."""
    names = [*inspect.signature(module.forward).parameters]
    index = names.index(name) if name in names else len(names)
    return lambda arguments, options: arguments[index] if index < min(len(arguments), len(names)) else options.get(name)


def _as_tuple(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)
