"""LoRA adapters on a worker: what one holds, how it is read and checked, and what a backend must do to run it."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rolltap._wire.codec.weight_data import Part
from rolltap._wire.errors import invalid, unsupported
from rolltap.serving.model import lora
from rolltap.serving.model.checkpoints import FOLDER_FIELD, reading
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_pb2 import WeightsPart, WeightsSource
from rolltap.worker.backends.shared.weight_streams import STREAM_FIELD, read_stream, write_stream
from rolltap.worker.backends.shared.weights import check_finite

# The [outputs, inputs] of each layer that an adapter may change, by its path in the transformers model.
Layers: TypeAlias = Mapping[str, Sequence[int]]

_numbers = itertools.count(1)


@dataclass(frozen=True, eq=False)
class Adapter:
    """One version of an adapter, in host memory."""

    name: str
    version: str
    settings: lora.LoraSettings
    pairs: Mapping[str, tuple[Tensor, Tensor]]  # by layer: A [rank, inputs] and B [outputs, rank], in float32
    # Never used twice, so it tells versions apart in prefix caches and engines even if their names repeat.
    number: int = field(default_factory=lambda: next(_numbers))


class AdapterHost(Protocol):
    """Runs adapters in a backend's model. `load` and `unload` are called on the loop's thread."""

    @property
    def layers(self) -> Layers: ...

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the adapter's products are computed."""

    def load(self, adapter: Adapter) -> None:
        """Makes the adapter ready for requests, or raises RolltapError and changes nothing."""

    def unload(self, adapter: Adapter) -> None:
        """No sequence runs with the adapter any more."""


def adaptable_layers(model: Any) -> Layers:
    """The linear layers that get a row for every token. That leaves out the head, routers and single experts."""
    head = model.get_output_embeddings()
    return {
        name: tuple(layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.shape[::-1])
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and layer is not head and ".experts." not in name
    }


async def read_adapter(source: WeightsSource, parts: AsyncIterator[Part], host: AdapterHost, max_rank: int) -> Adapter:
    if source.folder:
        staging = await run_to_end(asyncio.to_thread(_read_folder, source.folder, host, max_rank))
    else:
        staging = _Staging(lora.read_settings(source.adapter_config), host, max_rank, STREAM_FIELD)
        await read_stream(staging, parts)
    halves = staging.halves
    pairs = {module: (halves[module, "A"], halves[module, "B"]) for module, half in halves if half == "A"}
    return Adapter(source.adapter, source.version, staging.settings, pairs)


async def stream_adapter(adapter: Adapter) -> AsyncIterator[Part]:
    """Yields the adapter for another worker's `read_adapter`."""
    yield WeightsPart(source=WeightsSource(adapter_config=adapter.settings.text))
    tensors = (
        (f"{module}.lora_{half}.weight", value)
        for module, pair in adapter.pairs.items()
        for half, value in zip("AB", pair, strict=True)
    )
    async for part in write_stream(tensors):
        yield part


def _read_folder(folder: str, host: AdapterHost, max_rank: int) -> "_Staging":
    with reading(folder):
        staging = _Staging(lora.read_folder_settings(folder), host, max_rank, FOLDER_FIELD)
        with safe_open(Path(folder, lora.WEIGHTS_FILE), "pt") as file:
            for name in file.keys():  # noqa: SIM118
                staging.check(name, file.get_slice(name).get_shape())
                staging.add(name, file.get_tensor(name))
    staging.check_whole()
    return staging


class _Staging:
    def __init__(self, settings: lora.LoraSettings, host: AdapterHost, max_rank: int, field: str) -> None:
        self.settings = settings
        self.halves: dict[tuple[str, str], Tensor] = {}
        self._host, self._max_rank, self._field = host, max_rank, field

    def check(self, name: str, shape: Sequence[int]) -> None:
        module, half = lora.split_name(name, self._field)
        if (module, half) in self.halves:
            raise invalid(self._field, f"{name!r} is given twice")
        lora.check_shape(name, shape, self.settings, self._host.layers, self._field)
        if (rank := self.settings.rank(module)) > self._max_rank:
            raise unsupported(self._field, f"{name!r} has rank {rank}, over {self._max_rank} (--max-adapter-rank)")

    def add(self, name: str, value: Tensor) -> None:
        if not value.is_floating_point():
            raise invalid(self._field, f"{name!r} is {value.dtype}, and must be floating-point")
        module, half = key = lora.split_name(name, self._field)
        value = self.halves[key] = value.to(torch.float32, copy=True)  # the original may be a view of a file
        scaled = value * self.settings.scale(module) if half == "B" else value
        check_finite(self._field, name, scaled.to(self._host.dtype))

    def check_whole(self) -> None:
        lora.check_pairs(self.halves, self._field)
