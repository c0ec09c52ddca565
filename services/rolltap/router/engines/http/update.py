"""One weight update on a stock server. The server loads a folder in place, so staging only checks that folder."""

import asyncio
import math
from collections.abc import AsyncIterator
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np
from safetensors import safe_open

from rolltap._wire import errors
from rolltap._wire.codec.weight_data import Part
from rolltap.serving.model.checkpoints import FOLDER_FIELD, fingerprint, reading
from rolltap.v1.fleet_pb2 import WeightsSource
from rolltap.v1.fleet_store_pb2 import StoredUpdate
from rolltap.v1.worker_pb2 import CatchUp

_BLOCK_ELEMENTS = 1 << 22
_FLOATS = ("F64", "F32", "F16", "BF16")


class FolderLoader(Protocol):
    async def check_source(self, source: WeightsSource) -> None: ...

    async def update_weights(self, source: WeightsSource, previous: WeightsSource | None) -> None: ...


class FolderUpdate:
    def __init__(
        self, engine: FolderLoader, source: WeightsSource, previous: StoredUpdate, catch_up: CatchUp | None
    ) -> None:
        self._engine = engine
        self._source = source
        self._previous = previous
        self._catch_up = catch_up
        self._fingerprint = b""

    async def stage(self, parts: AsyncIterator[Part]) -> bytes:
        folder = self._source.folder
        self._fingerprint = await asyncio.to_thread(fingerprint, folder) if folder else b""
        if self._catch_up and self._fingerprint not in self._catch_up.folder_fingerprints:
            raise errors.invalid(FOLDER_FIELD, f"{folder!r} is gone, or has changed since the update")
        await self._engine.check_source(self._source)
        return self._fingerprint

    async def check(self) -> None:
        """`stage` has refused any check."""

    async def commit(self) -> None:
        folder, previous = self._source.folder, self._previous
        if await asyncio.to_thread(fingerprint, folder) != self._fingerprint:
            raise errors.invalid(FOLDER_FIELD, f"{folder!r} changed while it was being checked")
        known = previous.folder_fingerprints
        intact = known and await asyncio.to_thread(fingerprint, previous.source.folder) in known
        await self._engine.update_weights(self._source, previous.source if intact else None)

    def close(self) -> None:
        """The server holds nothing."""


def check_values(folder: str, *, quantized: bool) -> None:
    """Refuses NaN, infinity and integer weights, all of which a stock server would load. It blocks."""
    with reading(folder):
        _check_values(folder, fingerprint(folder), quantized)


@lru_cache(maxsize=2)  # every worker of an update asks about the same files
def _check_values(folder: str, _fingerprint: bytes, quantized: bool) -> None:
    for path in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_slice(name)
                dtype, shape = tensor.get_dtype(), tensor.get_shape()
                if dtype.startswith(("I", "U", "BOOL")) and name.endswith(".weight") and not quantized:
                    raise errors.invalid(FOLDER_FIELD, f"{name!r} is {dtype}, and the model's is floating-point")
                if dtype in _FLOATS and math.prod(shape):
                    rows = max(_BLOCK_ELEMENTS // math.prod(shape[1:]), 1)
                    blocks = (tensor[at : min(at + rows, shape[0])] for at in range(0, shape[0], rows)) if shape else ()
                    if not all(np.isfinite(block).all() for block in blocks):
                        raise errors.invalid(FOLDER_FIELD, f"{name!r} has values that are NaN or infinite")
