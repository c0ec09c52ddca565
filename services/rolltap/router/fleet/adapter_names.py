"""Which names stand for one model's adapters."""

import asyncio
import time
from contextlib import suppress

from rolltap._wire.errors import RolltapError, error
from rolltap._wire.stamps import adapted_stamp
from rolltap.router.fleet.fleet_adapters import MAX_REMOVED
from rolltap.router.fleet.shared import SPREAD_SECONDS, SharedState


class AdapterNames:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared

    def __contains__(self, name: str) -> bool:
        """Whether an adapter has this name, or had it."""
        return name in self._shared.adapters

    @property
    def loaded(self) -> list[str]:
        return sorted(name for name, adapter in self._shared.adapters.items() if not adapter.removed)

    @property
    def in_use(self) -> bool:
        """Whether an unknown name could be meant for an adapter: a mistyped one, or one removed long ago."""
        return len(self._shared.adapters) >= MAX_REMOVED or bool(self.loaded)

    def stamp(self, name: str) -> str:
        """The stamp of the adapter's outputs, or "" if it is not loaded."""
        return adapted_stamp(self._shared.stamp(name), self._shared.state.weight_version)

    def require(self, name: str) -> None:
        if not self._shared.stamp(name):
            raise error("NOT_FOUND", f"the adapter {name!r} has been removed", field="model")

    async def confirm_unknown(self, name: str) -> None:
        """Raises if a name that was taken for the base weights turns out to be an adapter's.

        A new adapter's update lasts until replicas have polled the store, so only a replica that is late reads it here.
        """
        if time.monotonic() - self._shared.read_at > SPREAD_SECONDS:
            with suppress(RolltapError, TimeoutError):
                async with asyncio.timeout(SPREAD_SECONDS):
                    await self._shared.refresh()
        if name in self:
            raise error("NO_WORKER", f"{name!r} has just become an adapter; send the request again", retry_after=0)
