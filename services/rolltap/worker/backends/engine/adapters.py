"""Gives an engine's own LoRA support each adapter in the one form that both engines read correctly.

That form is a PEFT folder with one rank for all layers, a scale of 1, and every part of each layer that engines fuse.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from rolltap._wire.errors import error
from rolltap.serving.model.lora import CONFIG_FILE, PREFIX, WEIGHTS_FILE
from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine.interface import Engine
from rolltap.worker.backends.shared.adapters import Adapter, Layers, adaptable_layers
from rolltap.worker.config import WorkerConfig

_ATTENTION = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "o_proj": ("o_proj",)}
# Each of the engines' layers, with the layers that transformers has in its place.
_PARTS = {**_ATTENTION, "gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_FUSED = {part: fused for fused, parts in _PARTS.items() for part in (fused, *parts)}


def engine_layers(config: WorkerConfig, model_config: Any) -> Layers:
    """The layers that an engine can adapt. With experts, only attention's: the MLP's names also match experts."""
    if not config.adapter_limit:
        return {}
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                model_config, trust_remote_code=config.trust_remote_code
            )
    except Exception as failure:
        raise StartupError(f"--max-adapters needs a model that transformers can build: {failure}") from None
    found = adaptable_layers(model)
    wanted = _ATTENTION if any(".experts" in name for name, _ in model.named_modules()) else _PARTS
    layers = {
        name: shape
        for name, shape in found.items()
        if _FUSED.get(name.rpartition(".")[2]) in wanted and all(each in found for each in _siblings(name))
    }
    if not layers:
        raise StartupError(f"{config.backend} can adapt no layer of this model: leave out --max-adapters")
    return layers


def engine_targets(layers: Layers) -> tuple[str, ...]:
    """The engines' names for these layers."""
    return tuple(sorted({_FUSED[name.rpartition(".")[2]] for name in layers}))


class EngineAdapters:
    """An `AdapterHost`. An adapter's folder stays while it is loaded, since an engine may read it again."""

    def __init__(self, engine: Engine, layers: Layers, folder: Path, send_stops: Callable[[], None]) -> None:
        self.layers, self.dtype = layers, engine.dtype
        self._engine, self._folder, self._send_stops = engine, folder, send_stops

    def load(self, adapter: Adapter) -> None:
        folder = self._folder_of(adapter)
        try:
            folder.mkdir()
            self._save(adapter, folder)
            self._engine.load_adapter(adapter.number, folder)
        except Exception as failure:
            shutil.rmtree(folder, ignore_errors=True)
            raise error("WORKER_FAILED", f"the engine could not load the adapter: {failure}") from None

    def unload(self, adapter: Adapter) -> None:
        self._send_stops()
        self._engine.unload_adapter(adapter.number)
        shutil.rmtree(self._folder_of(adapter))

    def _folder_of(self, adapter: Adapter) -> Path:
        return self._folder / f"adapter-{adapter.number}"

    def _save(self, adapter: Adapter, folder: Path) -> None:
        rank = max(len(a) for a, _ in adapter.pairs.values())
        names = sorted({sibling for name in adapter.pairs for sibling in _siblings(name)})
        tensors: dict[str, Tensor] = {}
        for name in names:
            outputs, inputs = self.layers[name]
            a, b = adapter.pairs.get(name, (torch.zeros(0, inputs), torch.zeros(outputs, 0)))
            a, b = pad(a, (0, 0, 0, rank - len(a))), pad(b * adapter.settings.scale(name), (0, rank - len(a)))
            tensors[f"{PREFIX}{name}.lora_A.weight"] = a.to(self.dtype).contiguous()
            tensors[f"{PREFIX}{name}.lora_B.weight"] = b.to(self.dtype).contiguous()
        save_file(tensors, folder / WEIGHTS_FILE)
        targets = sorted({name.rpartition(".")[2] for name in names})
        settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}
        (folder / CONFIG_FILE).write_text(json.dumps(settings))


def _siblings(name: str) -> list[str]:
    """The layers that an engine fuses with this one, which is among them."""
    block, _, layer = name.rpartition(".")
    return [name] if layer in _PARTS else [f"{block}.{part}" for part in _PARTS[_FUSED[layer]]]
