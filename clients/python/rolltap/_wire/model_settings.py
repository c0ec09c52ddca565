"""Which settings of a Hugging Face config change a forward pass, and how two configs differ in them."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

# Each setting's value as JSON text, by its dotted name, such as "rope_parameters.rope_theta".
Settings: TypeAlias = Mapping[str, str]

# A longer value, such as a list with an entry for each layer, is kept as its start and a digest.
_MAX_VALUE_LENGTH = 64

_HARMLESS_NAMES = (
    # Where the config came from, and how the weights are stored and loaded.
    r"_.*|.*_version|architectures|auto_map|transformers\.js_config|(.*_)?dtype|tie_word_embeddings|pretraining_tp",
    # What a call returns, and how the work is split.
    r"use_cache|cache_implementation|return_dict|output_(hidden_states|attentions|router_logits)|num_logits_to_keep",
    r"chunk_size_feed_forward|gradient_checkpointing|attn_implementation",
    # Training only.
    r".*dropout.*|.*pdrop|.*layerdrop|drop_path.*|initializer_.*|init_std|.*_loss_coef|.*jitter_noise",
    # Special tokens, and the heads of other tasks.
    r"(bos|eos|pad|sep|unk|decoder_start)_token_id|tokenizer_class",
    r"id2label|label2id|problem_type|summary_.*|task_specific_params",
)
_HARMLESS = re.compile("|".join(_HARMLESS_NAMES))
# `to_dict()` has every field of the config's class, so a name in only one config is usually a note left by some tool.
# Models look for these names even where their class has no such field.
_READ_IF_PRESENT = re.compile(r"rope_parameters\..*|quantization_config\..*|is_causal|sliding_window")


def forward_settings(config: Mapping[str, Any]) -> dict[str, str]:
    """The settings that change a forward pass, from a loaded config's `to_dict()`.

    A composite model's text settings go at the top level, so that it compares equal to its language model alone.
    """
    merged = {**config, **(config.get("text_config") or {})}
    merged.pop("text_config", None)
    if quantization := merged.get("quantization_config"):
        merged["quantization_config"] = {"quant_method": quantization.get("quant_method")}
    if not _scales_by_context(merged.get("rope_parameters") or {}):
        merged.pop("max_position_embeddings", None)
    return dict(sorted(_flatten(merged, "")))


def settings_text(config: Mapping[str, Any]) -> str:
    """`forward_settings`, as `ModelInfo.settings` and `RequestRecord.model_settings` hold them."""
    return json.dumps(forward_settings(config), separators=(",", ":"))


def with_overrides(text: str, overrides: object) -> str:
    """Applies the config overrides from an engine's launch flags to a `settings_text`.

    Returns "" if the overrides are not a mapping.
    """
    if not isinstance(overrides, Mapping):  # vLLM also accepts a function
        return ""
    config = {**overrides, **(overrides.get("text_config") or {}), "text_config": None}
    # Flags often have the older spellings, which loading a config would have folded into rope_parameters.
    rope = {**(config.pop("rope_scaling", None) or {}), **(config.get("rope_parameters") or {})}
    rope |= {"rope_theta": config.pop("rope_theta")} if "rope_theta" in config else {}
    rope |= {"rope_type": rope["type"]} if "type" in rope else {}
    settings = {**parse_settings(text), **forward_settings({**config, "rope_parameters": rope})}
    return json.dumps(settings, separators=(",", ":"))


@lru_cache(maxsize=16)  # every record of a model has the same text
def parse_settings(text: str) -> Settings:
    """The inverse of `settings_text`. Empty text has no settings. Raises ValueError for text of another form."""
    try:
        settings = json.loads(text or "{}")
    except RecursionError:
        settings = None
    if not isinstance(settings, dict) or not all(isinstance(value, str) for value in settings.values()):
        raise ValueError("must be a JSON object of strings")
    return settings


def differences(first: Settings, second: Settings) -> dict[str, tuple[str, str]]:
    """For each setting that differs, its value in `first` and in `second`. An unset value is "null"."""
    pairs = {
        name: (first.get(name, "null"), second.get(name, "null"))
        for name in sorted(first.keys() | second.keys())
        if (name in first and name in second) or _READ_IF_PRESENT.fullmatch(name)
    }
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _flatten(config: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if _HARMLESS.fullmatch(str(name)) or (name == "type" and "rope_type" in config):  # the older spelling
            continue
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _spell(value)


def _spell(value: Any) -> str:
    text = json.dumps(_whole_floats_as_ints(value), sort_keys=True, default=str)
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    return f"{text[:32]}... (sha256 {hashlib.sha256(text.encode()).hexdigest()[:12]})"


def _whole_floats_as_ints(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_whole_floats_as_ints(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _scales_by_context(rope: Mapping[str, Any]) -> bool:
    """Whether the rotary frequencies depend on `max_position_embeddings`, which otherwise only limits the length."""
    return any(
        each.get("rope_type") == "dynamic" or (each.get("rope_type") in ("yarn", "longrope") and not each.get("factor"))
        for each in (rope, *rope.values())  # a model may have one set of parameters for each layer type
        if isinstance(each, Mapping)
    )
