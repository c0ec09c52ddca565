"""This replica's copy of the fleet state that all replicas share through the store. See fleet_store.proto."""

import asyncio
import logging
import time
from collections.abc import Callable

from rolltap._wire.errors import RolltapError
from rolltap.router.store.base import Value
from rolltap.v1.fleet_store_pb2 import StoredFleet

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class SharedState:
    def __init__(self, value: Value, *, resetting: bool = False) -> None:
        """While `resetting`, this replica sees the state as `reset` will leave it."""
        self.state = StoredFleet()
        self.listeners: list[Callable[[StoredFleet], None]] = []  # each gets the state that was replaced
        self._value = value
        self._resetting = resetting
        self._data = b""
        self._lock = asyncio.Lock()  # keeps a slow read from overwriting the result of a later change

    @property
    def updating(self) -> bool:
        return self.state.updating_until.seconds > time.time()

    async def refresh(self) -> None:
        async with self._lock:
            self._adopt(await self._value.get())

    async def change(self, edit: Callable[[StoredFleet], None]) -> None:
        """Applies `edit` to the stored state atomically. `edit` runs again if another replica changed it first."""
        async with self._lock:
            while True:
                old = await self._value.get()
                state = StoredFleet.FromString(old)
                edit(state)
                new = state.SerializeToString()
                if new == old or await self._value.swap(old, new):
                    return self._adopt(new)

    async def reset(self) -> None:
        """Clears the stored state, except for the model that owns the store and any challenge to it."""
        await self.change(_forget)
        self._resetting = False

    async def follow(self) -> None:
        """Polls the store for other replicas' changes. While the store is down, the last state stays in effect."""
        down = False
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self.refresh()
                down = False
            except RolltapError as failure:
                if not down:
                    log.warning("cannot read the fleet's state: %s", failure)
                down = True

    def _adopt(self, data: bytes) -> None:
        if data != self._data:
            before, self._data, self.state = self.state, data, StoredFleet.FromString(data)
            if self._resetting:
                _forget(self.state)
            for listener in self.listeners:
                listener(before)


def _forget(state: StoredFleet) -> None:
    state.CopyFrom(StoredFleet(model=state.model, challenged=state.challenged))
