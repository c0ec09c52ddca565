"""What ends a rollout, according to a model's transformers configs: its end tokens and its context length."""

from collections.abc import Mapping
from typing import Any

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length")
# The context length for models whose config states none, such as Mamba and BLOOM.
_DEFAULT_CONTEXT = 32768


def eos_token_ids(config: Any, generation_config: Any) -> list[int]:
    """Every end token that any of the configs names. `generation_config` may be None."""
    text = config.get_text_config()
    found: set[int] = set()
    for source in (config, text, generation_config):
        ids = getattr(source, "eos_token_id", None)
        found.update([ids] if isinstance(ids, int) else ids or ())
    return sorted(token for token in found if 0 <= token < text.vocab_size)


def context_length(config: Any) -> int:
    """The context length that the config states, or the longer length that YaRN or linear rope scaling gives.

    `llama3` and `longrope` configs state the scaled length. `dynamic` scaling is left out, because past the stated
    length it changes every position's encoding at each step, and so every cached key.
    """
    text = config.get_text_config()
    stated = positive_setting(text, *_CONTEXT_NAMES) or _DEFAULT_CONTEXT
    by_layer_type = ropes(text)
    # Gemma 3 scales one layer type linearly, and states the scaled length.
    scalings = ("yarn", "linear") if "" in by_layer_type else ("yarn",)
    lengths = [
        (rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)
        if rope.get("rope_type") in scalings
        else stated
        for layer_type, rope in by_layer_type.items()
        if layer_type != "sliding_attention"  # a sliding window never attends over long distances
    ]
    return max(stated, int(min(lengths, default=0)))


def ropes(text_config: Any) -> dict[str, Mapping[str, Any]]:
    """The rope parameters of each layer type. Parameters that all layers share are under the empty name."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    return {name: each for name, each in parameters.items() if isinstance(each, Mapping)} or {"": parameters}


def positive_setting(config: Any, *names: str) -> int:
    """The first of these settings that is a positive integer, or 0."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)
