"""Loads, replaces and removes a worker's adapters. Every change goes through the loop's thread."""

from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from functools import partial
from typing import TypeAlias

from rolltap._wire.codec.weight_data import Part
from rolltap._wire.errors import error, invalid, unsupported
from rolltap.serving.model.lora import NAME_FIELD
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_pb2 import WeightsSource
from rolltap.worker.backend import Staged
from rolltap.worker.backends.shared.adapters import Adapter, AdapterHost, read_adapter, stream_adapter
from rolltap.worker.backends.shared.rollout_loop import RolloutLoop
from rolltap.worker.config import WorkerConfig

OnThread: TypeAlias = Callable[[Callable[[], None]], Awaitable[None]]


class AdapterUpdates:
    """The caller makes one change at a time."""

    def __init__(self, loop: RolloutLoop, host: AdapterHost, on_thread: OnThread, config: WorkerConfig) -> None:
        self._loop, self._host, self._on_thread, self._config = loop, host, on_thread, config

    async def stage(self, source: WeightsSource, parts: AsyncIterator[Part]) -> Staged:
        if not (limit := self._config.adapter_limit):
            raise unsupported(NAME_FIELD, "the worker takes no adapters: start it with --max-adapters")
        old = self._loop.adapters.get(source.adapter)
        if old is None and len(self._loop.adapters) >= limit:
            raise invalid(NAME_FIELD, f"the worker holds {limit} adapters already (--max-adapters): remove one")
        new = await read_adapter(source, parts, self._host, self._config.adapter_rank_limit)
        staged = _StagedAdapter(self._loop, self._host, self._on_thread, old, new)
        try:
            await run_to_end(self._on_thread(staged.load))
        except BaseException:
            await run_to_end(staged.close())
            raise
        return staged

    async def remove(self, name: str) -> None:
        def remove() -> None:
            if old := self._loop.adapters.get(name):
                self._loop.set_adapter(name, None)
                _unload(self._loop, self._host, old)

        await self._on_thread(remove)

    def stream(self, name: str) -> AsyncIterator[Part]:
        if not (adapter := self._loop.adapters.get(name)):
            raise error("OTHER_WEIGHTS", f"the worker has no adapter {name!r}")
        return stream_adapter(adapter)


class _StagedAdapter:
    """The host holds both versions until `close`, so going back cannot fail."""

    def __init__(
        self, loop: RolloutLoop, host: AdapterHost, on_thread: OnThread, old: Adapter | None, new: Adapter
    ) -> None:
        self._loop, self._host, self._on_thread = loop, host, on_thread
        self._old, self._new = old, new
        self._loaded = False

    def load(self) -> None:
        with self._loop.residency.loading():
            self._host.load(self._new)
        self._loaded = True

    async def apply(self, checker: Hashable | None) -> None:
        await self._on_thread(partial(self._loop.set_adapter, self._new.name, self._new, checker))

    async def revert(self) -> None:
        await self._on_thread(partial(self._loop.set_adapter, self._new.name, self._old))

    async def close(self) -> None:
        await self._on_thread(self._close)

    def _close(self) -> None:
        self._loop.end_check()
        unused = self._old if self._loop.adapters.get(self._new.name) is self._new else self._new
        if unused and self._loaded:
            _unload(self._loop, self._host, unused)


def _unload(loop: RolloutLoop, host: AdapterHost, adapter: Adapter) -> None:
    with loop.residency.loading():
        host.unload(adapter)
