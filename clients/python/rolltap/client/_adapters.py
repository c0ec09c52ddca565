"""LoRA adapters in the client: what the router says of one, and how one is read from a PEFT model."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rolltap._wire import errors
from rolltap._wire.module_names import unwrapped


@dataclass(frozen=True)
class AdapterStatus:
    name: str
    weight_version: str
    update_id: str
    """As in WeightSpan. It also changes when the base weights are updated."""
    update_order: int
    workers: list[str]
    """The URLs of the healthy workers that have this version."""


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    """An adapter for `update_weights`, for a trainer that holds its tensors and no PEFT model."""

    config: Any
    """PEFT's `LoraConfig`, or a dict with the contents of adapter_config.json."""
    tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]
    """Named as by PEFT's `get_peft_model_state_dict`."""

    @property
    def config_text(self) -> str:
        with errors.converting("weights.config"):
            config = self.config if isinstance(self.config, Mapping) else self.config.to_dict()
            return json.dumps(
                dict(config), default=lambda value: sorted(value) if isinstance(value, set) else str(value)
            )


def as_adapter(weights: Any) -> AdapterWeights | None:
    """Returns the adapter that `weights` is or holds. A PEFT model gives its active adapter."""
    if isinstance(weights, AdapterWeights):
        return weights
    while not hasattr(weights, "peft_config") and hasattr(weights, "module"):  # as in DistributedDataParallel
        weights = weights.module
    if not getattr(weights, "peft_config", None):
        return None
    active = weights.active_adapters
    active = active() if callable(active) else active  # it is a method on a transformers model
    if len(active) != 1:
        raise errors.invalid("weights", f"the model must have one active adapter, not {len(active)}")
    return AdapterWeights(weights.peft_config[active[0]], dict(_tensors(weights, active[0])))


def _tensors(model: Any, adapter: str) -> Iterator[tuple[str, Any]]:
    """Takes them from the state_dict, since only there does FSDP give each parameter its own shape."""
    own = re.compile(rf"(.*\.lora_\w+)\.{re.escape(adapter)}((?:\.\w+)?)")
    for name, tensor in model.state_dict().items():
        if found := own.fullmatch(unwrapped(name)):
            yield found[1] + found[2], tensor
