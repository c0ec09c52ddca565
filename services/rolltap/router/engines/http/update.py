"""One weight update on a stock server. The server loads a folder in place, so staging only checks that folder."""

import asyncio
from collections.abc import AsyncIterator
from typing import Protocol

from rolltap._wire import errors
from rolltap._wire.codec.weight_data import Part
from rolltap.serving.model.checkpoints import FOLDER_FIELD, fingerprint
from rolltap.v1.fleet_pb2 import WeightsSource
from rolltap.v1.fleet_store_pb2 import StoredUpdate
from rolltap.v1.worker_pb2 import CatchUp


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
        """Does nothing, since staging leaves nothing on the server."""
