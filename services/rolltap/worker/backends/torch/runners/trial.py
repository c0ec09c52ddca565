"""Finds out at start whether packed attention serves a model correctly, and what shape its keys and values have.

It makes three checks, because each misses some faults: it reads the config, watches what the layers pass to attention,
and compares a packed run with the model's own forward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rolltap.worker.backends.torch.model import ATTENTION_NAME, context_length, forward
from rolltap.worker.backends.torch.runners.kv_pages import PAGE_TOKENS
from rolltap.worker.backends.torch.runners.packed_attention import PackedAttention, Piece

# Arguments to attention that PackedAttention honours, or that change nothing. The window is checked in the config.
_HARMLESS = {"scaling", "dropout", "is_causal", "sliding_window", "position_ids", "cache_position", "use_cache"}
_OPTION_NAMES = {"softcap": "soft-capped attention", "s_aux": "attention sinks", "sinks": "attention sinks"}
_TRIAL_TOKENS = 8


class UnsupportedModelError(Exception):
    """The message completes "the model has ..."."""


class KVShape(NamedTuple):
    layers: int
    heads: int
    head_size: int


@torch.inference_mode()
def use_packed_attention(model: Any) -> KVShape:
    """Switches the model to packed attention, or leaves it as it was and raises UnsupportedModelError."""
    config = model.config.get_text_config()
    if problem := _config_problem(model, config):
        raise UnsupportedModelError(problem)
    before = model.config._attn_implementation
    try:
        with trial_run():
            tokens = trial_tokens(model, _TRIAL_TOKENS)
            expected = model(input_ids=tokens, use_cache=False).logits
            model.set_attn_implementation(ATTENTION_NAME)
            shape = _survey(model, config.num_hidden_layers)
            if distance(_trial(model, shape, tokens.tolist()), expected) > tolerance(model.dtype):
                raise UnsupportedModelError("outputs that change when sequences are packed together")
    except UnsupportedModelError:
        model.set_attn_implementation(before)
        raise
    return shape


@contextmanager
def trial_run() -> Iterator[None]:
    """Turns whatever the model raises into UnsupportedModelError."""
    try:
        yield
    except UnsupportedModelError:
        raise
    except Exception as failure:
        cause = str(failure).strip().partition("\n")[0]
        raise UnsupportedModelError(f"failed a trial run ({type(failure).__name__}: {cause})") from failure


def trial_tokens(model: Any, length: int) -> Tensor:
    """Returns the same random token ids at every call, as [2, length]."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.get_text_config().vocab_size, (2, length), generator=generator)
    return tokens.to(model.device)


def distance(logits: Tensor, expected: Tensor) -> float:
    """Returns the total variation distance between two sets of logits, at the median position.

    The maximum would be too strict: in half precision, rounding alone can send a token to another expert.
    """
    return float((logits.float().softmax(-1) - expected.float().softmax(-1)).abs().sum(-1).nanmedian() / 2)


def tolerance(dtype: torch.dtype) -> float:
    return 1e-3 if dtype == torch.float32 else 0.2


def new_pool(model: Any, shape: KVShape, page_count: int) -> Tensor:
    size = (shape.layers, page_count * PAGE_TOKENS, 2, shape.heads, shape.head_size)
    return torch.empty(size, dtype=model.dtype, device=model.device)


def _config_problem(model: Any, config: Any) -> str | None:
    def setting(name: str) -> Any:
        return getattr(config, name, None)

    context, window = context_length(model), setting("sliding_window")
    kinds = set(setting("layer_types") or ["sliding_attention"])
    convolves = any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules())
    if convolves or kinds - {"full_attention", "sliding_attention"}:
        return "layers other than plain attention"
    if setting("alibi"):
        return "ALiBi"
    if "sliding_attention" in kinds and window and window < context:
        return f"a sliding window of {window} tokens"
    if setting("kv_lora_rank"):
        return "latent attention"
    if setting("attn_temperature_tuning"):
        return "a position encoding that depends on the sequence's length"
    return None


def _survey(model: Any, layer_count: int) -> KVShape:
    """Checks what each layer passes to attention, and returns the shape of the keys and values."""
    shapes = []

    def watch(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        for name, option in options.items():
            if name not in _HARMLESS and option is not None and option is not False:
                raise UnsupportedModelError(_OPTION_NAMES.get(name, f"attention with the option {name}"))
        causal = options.get("is_causal")
        if mask is not None or not (getattr(module, "is_causal", True) if causal is None else causal):
            raise UnsupportedModelError("an attention mask of its own")
        shapes.extend([key.shape, value.shape])
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    logits = forward(model, watch, [0, 0], [0, 1], keep=[1])
    if not shapes:
        raise UnsupportedModelError("no attention that goes through transformers' AttentionInterface")
    if len(shapes) != 2 * layer_count:
        raise UnsupportedModelError("layers other than plain attention")
    if len(set(shapes)) > 1:
        raise UnsupportedModelError("keys and values of several shapes")
    if len(logits) != 1:
        raise UnsupportedModelError("no way to compute logits for chosen tokens only")
    return KVShape(layer_count, heads=shapes[0][1], head_size=shapes[0][3])


def _trial(model: Any, shape: KVShape, tokens: list[list[int]]) -> Tensor:
    """Logits [2, tokens, vocabulary] of two sequences packed together: a prefill, then a token at a time."""
    pool = new_pool(model, shape, page_count=2)
    steps = []
    for start, end in [(0, 2), *((position, position + 1) for position in range(2, _TRIAL_TOKENS))]:
        attention = PackedAttention(pool, [Piece([0], start, end), Piece([1], start, end)])
        ids = tokens[0][start:end] + tokens[1][start:end]
        logits = forward(model, attention, ids, [*range(start, end)] * 2, keep=[*range(len(ids))])
        steps.append(logits.unflatten(0, (2, -1)))
    return torch.cat(steps, dim=1)
