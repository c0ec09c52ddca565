"""Finds where each hook sits in a Hugging Face model, by the names that its modules have."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rolltap._wire.hooks import Site
from rolltap.tap._norms import normalizer

# What transformers' experts modules call their second argument, the ids [tokens, k] of the experts to run.
_EXPERT_ARGUMENTS = {"top_k_index", "router_indices"}
# These classes' fused projection gives all queries, then all keys, then all values. Other classes use the same names
# and sizes, but interleave them.
_PLAINLY_FUSED = {"ErgoAttention", "GPT2Attention", "Phi3Attention", "Phi4MultimodalAttention"}
_OUT_PROJECTIONS = ("o_proj", "c_proj", "out_proj", "dense")
_DOWN_PROJECTIONS = ("down_proj", "c_proj", "dense_4h_to_h", "fc_out", "fc2", "w2")
_RESIDUAL_MULTIPLIERS = ("residual_multiplier", "residual_scale")


@dataclass(frozen=True, slots=True)
class Point:
    """A tensor that passes through a module: one of its arguments, or else its output, after the user's hooks."""

    module: nn.Module
    argument: int | None = None
    width: int | None = None  # of several outputs, the first with this last axis
    arrange: Callable[[Tensor], Tensor] | None = None  # applied to the rows that are taken
    # Take the argument as the caller passed it. A pre-hook that replaces a norm's input does not change the residual
    # stream.
    callers: bool = False
    # A module around this one that returns this output plus its own argument `residual`, as Bloom's do.
    adder: nn.Module | None = None
    # For edits: the hook's row is `factor` times this `part` of the tensor's row.
    part: slice = field(default_factory=lambda: slice(None))
    factor: float = 1
    editable: bool = True  # false if no change of the tensor would be a change of this hook alone


def find_layers(model: nn.Module, layer_count: int) -> nn.ModuleList:
    """Returns the model's decoder layers. Raises LookupError if they cannot be identified."""
    # modules() goes outside in, so the layers come before any list inside one, such as its experts.
    for module in _decoder(model).modules():
        if isinstance(module, nn.ModuleList) and len(module) == layer_count:
            return module
    raise LookupError(f"{type(model).__name__} has no list of {layer_count} layers")


def expert_argument(module: nn.Module) -> str | None:
    """The name of the argument with the chosen experts, if this is the module that runs them."""
    if not type(module).__name__.endswith("Experts"):
        return None
    return next((name for name in argument_names(module)[1:2] if name in _EXPERT_ARGUMENTS), None)


def argument_names(module: nn.Module) -> list[str]:
    return [*inspect.signature(module.forward).parameters]


def argument_key(index: int, module: nn.Module, args: Sequence[Any], options: Any) -> int | str:
    """Where a call has the argument of this number: its index in `args`, or its name in `options`."""
    if index < len(args):
        return index
    # A wrapper's forward(*args, **kwargs) has no parameter names, and transformers' layers pass their input as
    # `hidden_states`.
    name = argument_names(module)[index]
    return "hidden_states" if index == 0 and name not in options else name


def output_key(output: Any, width: int | None) -> Any:
    """The key or index of the tensor that a `Point` means among a module's several outputs, or None."""
    members = output.items() if isinstance(output, dict) else enumerate(output if isinstance(output, Sequence) else ())
    for key, each in members:
        if isinstance(each, Tensor) and (not width or (each.is_floating_point() and each.shape[-1] == width)):
            return key
    return None


def token_rows(value: Tensor, batch: int, width: int) -> Tensor | None:
    """The tensor as [batch * width, ...], or None if it does not have a row for each token of the pass."""
    if value.ndim > 2 and value.shape[0] in (1, batch) and value.shape[1] == width:
        return value.expand(batch, *value.shape[1:]).flatten(0, 1)
    return value if value.shape[:1] == (batch * width,) else None


def named_points(model: Any, layers: nn.ModuleList) -> Iterator[tuple[Site, Point]]:
    yield Site("token_ids", None), Point(model)
    yield Site("embed", None), Point(model.get_input_embeddings())
    config = model.config.get_text_config()
    for number, layer in enumerate(layers):
        for hook, point in _layer_points(layer, config):
            yield Site(hook, number), point
    owner = next(module for module in model.modules() if any(child is layers for child in module.children()))
    if factor := _multiplier(owner, "embedding_multiplier"):
        yield Site("embed_scaled", None), _scaled(Point(model.get_input_embeddings()), factor)
    if norm := _child(owner, "word_embeddings_layernorm"):
        yield Site("embed_ln", None), Point(norm)
    if norm := _child(owner, "norm", "ln_f", "norm_f", "final_layer_norm", "final_layernorm", "embedding_norm"):
        yield from ((Site(hook, None), point) for hook, point in _norm_points("final_ln", norm))
    if model.get_output_embeddings() is not None:
        yield Site("final_logits", None), Point(model, editable=False)


def path_points(model: nn.Module, layers: nn.ModuleList) -> Iterator[tuple[Site, Point]]:
    """Every module, but for those inside the experts, where rows are sorted by expert."""
    modules = dict(model.named_modules())
    prefix = next(path for path, module in modules.items() if module is layers)
    for path, module in modules.items():
        if path and ".experts." not in path:
            inside = re.fullmatch(rf"{re.escape(prefix)}\.(\d+)(.*)", path)
            yield Site(f"{prefix}.*{inside[2]}", int(inside[1])) if inside else Site(path, None), Point(module)


def _layer_points(layer: nn.Module, config: Any) -> Iterator[tuple[str, Point]]:
    yield "resid_pre", Point(layer, argument=0)
    yield "resid_post", Point(layer)
    if ln1 := _child(layer, "input_layernorm", "ln_1", "operator_norm", "norm"):
        yield from _norm_points("ln1", ln1)

    # Some families norm a block's output before they add it, and reuse the name "post_attention_layernorm" for that.
    after_mlp = _child(layer, "post_feedforward_layernorm", "post_mlp_layernorm")
    after_attention = after_mlp and _child(layer, "post_self_attn_layernorm", "post_attention_layernorm")
    ln2 = _child(layer, "pre_feedforward_layernorm", "post_attention_layernorm", "ln_2", "ffn_norm")
    mlp = _child(layer, "mlp", "feed_forward", "block_sparse_moe")
    attention = _child(layer, "self_attn", "attn", "attention", "self_attention")
    if ln2 and ln2 is not after_attention:
        yield from _norm_points("ln2", ln2)
        if not getattr(config, "use_parallel_residual", False):
            yield "resid_mid", Point(ln2, argument=0, callers=True)
    elif ln2 and mlp:
        yield "resid_mid", Point(mlp, argument=0, callers=True)
    elif ln1 and attention and mlp and [each for each in layer.children() if "Norm" in type(each).__name__] == [ln1]:
        yield "ln2_in", Point(ln1, argument=0, editable=False)  # a parallel block, whose one norm feeds the MLP too

    if attention:
        yield from _attention_points(attention)
        after = after_attention or _child(layer, "resid_attn_dropout", "post_attention_dropout")
        factor = _multiplier(layer, "attn_out_multiplier", *_RESIDUAL_MULTIPLIERS)
        yield from _output_points("attn", attention, _child(attention, *_OUT_PROJECTIONS), after, factor)
    if mlp:
        yield from _mlp_points(mlp)
        if not _child(layer, "shared_mlp"):  # with a shared MLP, the layer adds two outputs, so neither is mlp_out
            after = after_mlp or _child(layer, "resid_mlp_dropout", "post_mlp_dropout")
            factor = _multiplier(layer, *_RESIDUAL_MULTIPLIERS)
            yield from _output_points("mlp", mlp, _child(mlp, *_DOWN_PROJECTIONS), after, factor)


def _norm_points(name: str, norm: nn.Module) -> Iterator[tuple[str, Point]]:
    yield f"{name}_in", Point(norm, argument=0)
    if normalize := normalizer(norm):
        yield f"{name}_normalized", Point(norm, argument=0, arrange=normalize, editable=False)
    yield name, Point(norm)


def _output_points(
    name: str, block: nn.Module, projection: nn.Module | None, after: nn.Module | None, factor: float | None
) -> Iterator[tuple[str, Point]]:
    """The output of attention or the MLP. The layer passes it through `after` and multiplies it by `factor`."""
    yield f"{name}_raw", Point(block)
    if not after and projection and "residual" in argument_names(block):
        added = Point(projection, adder=block)
    else:
        added = Point(after or block)
    yield f"{name}_out", added
    if factor:
        yield f"{name}_out_scaled", _scaled(added, factor)


def _attention_points(attention: nn.Module) -> Iterator[tuple[str, Point]]:
    yield "attn_in", Point(attention, argument=0)
    yield "attn_pattern", Point(attention)
    if not hasattr(attention, "sinks"):  # with sinks, the softmax takes scores that are already shifted
        yield "attn_scores", Point(attention)
    out = _child(attention, *_OUT_PROJECTIONS)
    size = getattr(attention, "head_dim", None) or getattr(attention, "head_size", None)
    if out and (value_size := getattr(attention, "v_head_dim", size)):
        yield "z", Point(out, argument=0, arrange=partial(_heads, value_size, slice(None)))
    if not (out and size):
        return
    width = getattr(out, "in_features", None) or getattr(out, "nx", 0)  # of all query heads
    projections = {name: _child(attention, f"{name}_proj") for name in "qkv"}
    if all(projections.values()):
        for name, projection in projections.items():
            # A wider query projection has gates between its heads.
            if projection and (name != "q" or getattr(projection, "out_features", width) <= width):
                yield name, Point(projection, arrange=partial(_heads, size, slice(None)))
        if (keys := projections["k"]) and (factor := _multiplier(attention, "key_multiplier")):
            yield "k_scaled", Point(keys, arrange=lambda rows: _heads(size, slice(None), rows * factor), factor=factor)
    elif type(attention).__name__ in _PLAINLY_FUSED and (fused := _child(attention, "c_attn", "qkv_proj")):
        total = getattr(fused, "out_features", None) or getattr(fused, "nf", 0)
        middle = (width + total) // 2
        for name, part in zip("qkv", (slice(width), slice(width, middle), slice(middle, total)), strict=True):
            yield name, Point(fused, arrange=partial(_heads, size, part), part=part)


def _mlp_points(mlp: nn.Module) -> Iterator[tuple[str, Point]]:
    yield "mlp_in", Point(mlp, argument=0)
    if down := _child(mlp, *_DOWN_PROJECTIONS):
        yield "mlp_post", Point(down, argument=0)
    if experts := next(filter(expert_argument, mlp.children()), None):
        yield "router_experts", Point(experts, argument=1)
        yield "router_weights", Point(experts, argument=2)
        router = _child(mlp, "gate", "router")
        if router and isinstance(weight := getattr(router, "weight", None), Tensor):
            yield "router_logits", Point(router, width=len(weight))


def _scaled(point: Point, factor: float) -> Point:
    return replace(point, arrange=lambda rows: rows * factor, factor=factor)


def _heads(size: int, part: slice, rows: Tensor) -> Tensor:
    return torch.unflatten(rows[:, part], 1, (-1, size))


def _multiplier(module: nn.Module, *names: str) -> float | None:
    factors = (getattr(module, name, None) for name in names)
    return next((factor for factor in factors if isinstance(factor, int | float) and factor != 1), None)


def _decoder(model: Any) -> nn.Module:
    decoder: nn.Module = model.get_decoder() if hasattr(model, "get_decoder") else model
    return decoder


def _child(module: nn.Module, *names: str) -> nn.Module | None:
    return next((child for name in names if isinstance(child := getattr(module, name, None), nn.Module)), None)
