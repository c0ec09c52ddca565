"""Reads a PEFT adapter's config and tensor names, and refuses whatever is more than plain LoRA. It imports no torch."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rolltap._wire.errors import invalid, unsupported
from rolltap.serving.model.checkpoints import FOLDER_FIELD
from rolltap.v1.fleet_pb2 import WeightsSource

NAME_FIELD, CONFIG_FIELD = "part.source.adapter", "part.source.adapter_config"
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
MAX_ADAPTERS = 256  # of one model

_MAX_NAME_BYTES = 128
_MAX_CONFIG_BYTES = 64 * 1024
_TENSOR = re.compile(rf"(?:{re.escape(PREFIX)})?(.+)\.lora_([AB])\.weight")
# The settings that are read below, that only choose which tensors exist, or that matter only in training. Any other
# setting must be off, so that one from a later PEFT is refused too.
_KNOWN = frozenset(
    {
        *("peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
        *("init_lora_weights", "lora_dropout", "eva_config", "inference_mode", "runtime_config", "ensure_weight_tying"),
        *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "megatron_core", "qalora_group_size"),
    }
)
# PEFT's other ways to initialize an adapter, such as PiSSA, also change the base weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica")


@dataclass(frozen=True)
class LoraSettings:
    """A module's output gains `scale(module) * B @ A @ input`, where A has `rank(module)` rows."""

    text: str
    r: int
    alpha: float
    rslora: bool
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]

    def rank(self, module: str) -> int:
        return int(_matching(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _matching(self.alpha_pattern, module, self.alpha) / (math.sqrt(rank) if self.rslora else rank)


def check_adapter_name(name: str, field: str = NAME_FIELD) -> None:
    if not (1 <= len(name.encode(errors="replace")) <= _MAX_NAME_BYTES and name.isprintable()):
        raise invalid(field, f"must be 1 to {_MAX_NAME_BYTES} bytes of printable characters")


def check_adapter_source(source: WeightsSource) -> None:
    """Checks the fields that make an update an adapter's."""
    if source.adapter_config and not source.adapter:
        raise invalid(NAME_FIELD, "the weights are an adapter: give it a name")
    if source.adapter:
        check_adapter_name(source.adapter)
        if not source.folder:
            read_settings(source.adapter_config)
        elif source.adapter_config:
            raise invalid(CONFIG_FIELD, f"a folder has its own {CONFIG_FILE}")


def read_settings(text: str, field: str = CONFIG_FIELD) -> LoraSettings:
    """Reads the text of an adapter_config.json."""
    if len(text.encode()) > _MAX_CONFIG_BYTES:
        raise invalid(field, f"the adapter's config is over {_MAX_CONFIG_BYTES} bytes")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise invalid(field, "the adapter's config must be a JSON object, as in PEFT's adapter_config.json")
    _refuse_extras(config, field)
    ranks, alphas = (config.get(name) or {} for name in ("rank_pattern", "alpha_pattern"))
    _check_numbers("r", "rank_pattern", config.get("r"), ranks, field, whole=True)
    _check_numbers("lora_alpha", "alpha_pattern", config.get("lora_alpha"), alphas, field, whole=False)
    return LoraSettings(text, config["r"], config["lora_alpha"], bool(config.get("use_rslora")), ranks, alphas)


def read_folder_settings(folder: str) -> LoraSettings:
    """It blocks, and raises OSError if the config cannot be read."""
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not Path(folder, name).is_file():
            raise invalid(FOLDER_FIELD, f"{folder!r} has no {name}: give a folder that PEFT's save_pretrained wrote")
    with Path(folder, CONFIG_FILE).open(encoding="utf-8") as file:
        return read_settings(file.read(_MAX_CONFIG_BYTES + 1), FOLDER_FIELD)


def refuse_adapter_folder(folder: str) -> None:
    """For an update of the base weights. With PEFT installed, transformers would load such a folder's base model."""
    if os.access(Path(folder, CONFIG_FILE), os.F_OK):
        raise invalid(FOLDER_FIELD, f"{folder!r} holds a PEFT adapter: give it a name, with `adapter`")


def split_name(name: str, field: str) -> tuple[str, str]:
    """Returns the path of a tensor's module in the transformers model, and "A" or "B"."""
    if not (found := _TENSOR.fullmatch(name)):
        raise unsupported(field, f"{name!r} is not the lora_A.weight or lora_B.weight of a linear layer")
    return found[1], found[2]


def check_shape(
    name: str, shape: Sequence[int], settings: LoraSettings, layers: Mapping[str, Sequence[int]], field: str
) -> None:
    """`layers` has the [outputs, inputs] of each layer that can be adapted."""
    module, half = split_name(name, field)
    if module not in layers:
        kinds = ", ".join(sorted({each.rpartition(".")[2] for each in layers}))
        raise unsupported(field, f"{name!r}: the model has no layer {module} that can be adapted, only {kinds}")
    (outputs, inputs), rank = layers[module], settings.rank(module)
    if list(shape) != (wanted := [rank, inputs] if half == "A" else [outputs, rank]):
        raise invalid(field, f"{name!r} has the shape {list(shape)}, and the model with rank {rank} needs {wanted}")


def check_pairs(halves: Mapping[tuple[str, str], Any], field: str) -> None:
    """`halves` is keyed by the `split_name` of each tensor."""
    if not halves:
        raise invalid(field, "the adapter has no tensors")
    for module, _ in halves:
        for half in "AB":
            if (module, half) not in halves:
                raise invalid(field, f"'{module}.lora_{half}.weight' is missing")


def _refuse_extras(config: Mapping[str, Any], field: str) -> None:
    allowed: dict[str, Sequence[Any]] = {
        "peft_type": ("LORA",),
        "task_type": ("CAUSAL_LM", None),
        "bias": ("none", None),
        "init_lora_weights": (*_PLAIN_INITS, None),
    }
    for name, values in allowed.items():
        if config.get(name) not in values:
            raise unsupported(field, f"the adapter's {name} is {config.get(name)!r:.60}, and must be {values[0]!r}")
    if extras := sorted(name for name, value in config.items() if value and name not in _KNOWN):
        raise unsupported(field, f"the adapter sets {', '.join(extras)}, and only plain LoRA is supported")


def _check_numbers(name: str, pattern_name: str, value: Any, pattern: Any, field: str, *, whole: bool) -> None:
    if not isinstance(pattern, dict):
        raise invalid(field, f"the adapter's {pattern_name} must be a JSON object")
    for place, each in [(name, value), *((pattern_name, each) for each in pattern.values())]:
        if not (type(each) is int or (type(each) is float and not whole)) or not 0 < each < 2**31:
            raise invalid(field, f"the adapter's {place} must be a positive {'integer' if whole else 'number'}")
    try:
        _matching(pattern, "", 0)
    except re.error as failure:
        raise invalid(field, f"the adapter's {pattern_name} has a bad regular expression: {failure}") from None


def _matching(pattern: Mapping[str, float], module: str, default: float) -> float:
    """As in PEFT, the first key wins that matches the end of the path, from the start of one of its names."""
    return next((value for key, value in pattern.items() if re.fullmatch(rf"(?:.*\.)?(?:{key})", module)), default)
