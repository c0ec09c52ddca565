"""One weight update on this worker. Until its commit, any failure leaves the old weights serving."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable, Sequence

from rolltap._wire.codec.weight_data import Part
from rolltap._wire.errors import invalid
from rolltap.serving.model.checkpoints import FOLDER_FIELD, fingerprint
from rolltap.serving.model.lora import check_adapter_source
from rolltap.serving.options.broadcasts import amend
from rolltap.serving.options.weight_check import read_check
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_pb2 import WeightsPart, WeightsSource
from rolltap.worker.backend import Backend, Staged
from rolltap.worker.rpc.broadcasts import Groups
from rolltap.worker.rpc.checker import Checker

_MAX_VERSION_BYTES = 192  # a name of 128 bytes, with the order and the id that a router adds


class Transaction:
    """Call `stage`, then perhaps `check`, then perhaps `commit`, and always `close`."""

    def __init__(
        self, backend: Backend, groups: Groups, on_switch: Callable[[], None], on_commit: Callable[[str, str], None]
    ) -> None:
        """`on_switch` is called before the loaded weights change, and `on_commit` with the adapter and its version."""
        self.checker: Checker | None = None
        self.folder_fingerprint = b""
        self.switched = False  # whether the backend has weights that are not committed
        self._backend = backend
        self._groups = groups
        self._on_switch = on_switch
        self._on_commit = on_commit
        self._staged: Staged | None = None
        self._adapter = self._version = ""
        self._revertible = False

    async def stage(
        self,
        parts: AsyncIterator[Part],
        fingerprints: Sequence[bytes] | None = None,
        on_received: Callable[[], None] = lambda: None,
    ) -> None:
        """Reads the parts up to `end`. If `fingerprints` is given, a folder must have one of them.

        `on_received` is called once the tensors of each `broadcast` part are staged.
        """
        first = await anext(parts, None)
        if not isinstance(first, WeightsPart) or not first.HasField("source"):
            raise invalid("part.source", "must come first")
        source = first.source
        self._read_source(source)
        if source.folder:
            await self._stage_folder(source, parts, fingerprints)
        else:
            async with self._groups.receiving(source, self._amending(source, parts), on_received) as tensors:
                self._staged = await self._backend.stage(source, tensors)

    async def check(self) -> None:
        """Does nothing if the update has no check, or has passed it."""
        if self.checker and not self.switched:
            await run_to_end(self._apply(self.checker))
            await self.checker.run()

    async def commit(self) -> None:
        await self.check()
        await run_to_end(self._commit())

    async def close(self) -> None:
        await run_to_end(self._close())

    def _read_source(self, source: WeightsSource) -> None:
        if not 1 <= len(source.version.encode()) <= _MAX_VERSION_BYTES:
            raise invalid("part.source.version", f"must be 1 to {_MAX_VERSION_BYTES} bytes")
        self._adapter, self._version = source.adapter, source.version
        check_adapter_source(source)
        if source.HasField("check"):
            self.checker = Checker(
                self._backend, read_check(source.check, self._backend.describe().model), source.adapter
            )

    async def _amending(self, source: WeightsSource, parts: AsyncIterator[Part]) -> AsyncIterator[Part]:
        async for part in parts:
            if isinstance(part, WeightsPart) and part.HasField("amendment"):
                amend(source, part.amendment)
                self._read_source(source)
            else:
                yield part

    async def _stage_folder(
        self, source: WeightsSource, parts: AsyncIterator[Part], fingerprints: Sequence[bytes] | None
    ) -> None:
        if (part := await anext(parts, None)) is not None and not part.end:
            raise invalid("part", "no tensors may follow a folder")
        self.folder_fingerprint = await asyncio.to_thread(fingerprint, source.folder)
        if fingerprints is not None and self.folder_fingerprint not in fingerprints:
            raise invalid(FOLDER_FIELD, f"{source.folder!r} is gone, or has changed since the update")
        self._staged = await self._backend.stage(source, parts)
        if await asyncio.to_thread(fingerprint, source.folder) != self.folder_fingerprint:
            raise invalid(FOLDER_FIELD, f"{source.folder!r} changed while it was being read")

    async def _apply(self, checker: Hashable | None) -> None:
        assert self._staged is not None
        self.switched = True
        self._on_switch()
        await self._staged.apply(checker)
        self._revertible = checker is not None

    async def _commit(self) -> None:
        if not self.switched:
            await self._apply(None)
        self._revertible = self.switched = False
        self._on_commit(self._adapter, self._version)

    async def _close(self) -> None:
        if staged := self._staged:
            self._staged = None
            try:
                if self._revertible:
                    await staged.revert()
            finally:
                await staged.close()
        self.switched = False
