"""This replica's copy of the fleet state that all replicas share through the store. See fleet_store.proto."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Mapping

from rolltap._wire.errors import RolltapError
from rolltap.router.fleet.fleet_adapters import by_name, keep_later_adapters, last_stamp, later_adapters, set_adapter
from rolltap.router.fleet.fleet_weights import is_later, keep_later_weights, set_weights
from rolltap.router.fleet.heartbeats import Heartbeats
from rolltap.router.store.base import Value
from rolltap.v1.fleet_store_pb2 import StoredAdapter, StoredFleet

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
# After this long, every replica that can read the store has seen a change.
SPREAD_SECONDS = 0.5


class SharedState:
    def __init__(self, value: Value, *, resetting: bool = False) -> None:
        """While `resetting`, this replica sees the state as `finish_reset` will leave it."""
        self.state = StoredFleet()
        self.adapters: Mapping[str, StoredAdapter] = {}  # those of `state`, by name
        self.read_at = 0.0  # when the last successful `refresh` asked the store
        self.listeners: list[Callable[[StoredFleet], None]] = []  # each gets the state that was replaced
        self.owned = False  # whether the store is known to be this model's, so that this replica may repair it
        self.heartbeats = Heartbeats()
        self._value = value
        self._reset_id = secrets.token_hex(8) if resetting else ""  # set until `finish_reset`
        self._ahead = False  # whether `state` has what the store lacks
        self._data = b""
        self.state.reset_id = self._reset_id
        self._lock = asyncio.Lock()  # keeps a slow read from overwriting the result of a later change

    @property
    def updating(self) -> bool:
        return self.is_leased(self.state)

    @property
    def asleep(self) -> bool:
        return any(pause.sleep and pause.done for pause in self.state.pauses)

    def is_leased(self, state: StoredFleet) -> bool:
        return bool(state.lease_id) and self.heartbeats.is_alive(state.lease_id, state.lease_beat)

    def stamp(self, adapter: str) -> str:
        """The stamp that workers must have for an adapter, or for the base weights. Empty if there is none."""
        if not adapter:
            return self.state.weight_version
        stored = self.adapters.get(adapter)
        return "" if stored is None or stored.removed else last_stamp(stored)

    async def refresh(self) -> None:
        async with self._lock:
            began = time.monotonic()
            self._adopt(await self._value.get())
            self.read_at = began

    async def change(self, edit: Callable[[StoredFleet], None]) -> None:
        """Applies `edit` to the stored state atomically. `edit` runs again if another replica changed it first."""
        async with self._lock:
            while True:
                old = await self._value.get()
                state = StoredFleet.FromString(old)
                if self.owned:
                    _restore(state, self.state)
                edit(state)
                new = state.SerializeToString()
                if new == old or await self._value.swap(old, new):
                    return self._adopt(new)

    async def finish_reset(self) -> None:
        """If `resetting`, clears the stored state, except for the model that owns the store and any challenge to it."""
        if self._reset_id:
            await self.change(lambda state: _forget(state, self._reset_id))
            self._reset_id = ""

    def note_weights(self, stamp: str) -> None:
        """Takes a worker's weights as the fleet's, if they are later. The store gets them by the next poll."""
        if is_later(stamp, self.state):
            state = StoredFleet.FromString(self.state.SerializeToString())
            set_weights(state, stamp)
            self._ahead = True
            self._replace(state)

    def note_adapters(self, stamps: Mapping[str, str]) -> None:
        """Does for a worker's adapters what `note_weights` does."""
        if later := later_adapters(stamps, self.state, self.adapters):
            state = StoredFleet.FromString(self.state.SerializeToString())
            for name, stamp in later.items():
                set_adapter(state, name, stamp)
            self._ahead = True
            self._replace(state)

    async def follow(self) -> None:
        """Polls the store for other replicas' changes. While the store is down, the last state stays in effect."""
        down = False
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self.refresh()
                if self._ahead and self.owned:
                    await self.change(lambda _: None)
                down = False
            except RolltapError as failure:
                if not down:
                    log.warning("cannot read the fleet's state: %s", failure)
                down = True

    def _adopt(self, data: bytes) -> None:
        if data != self._data:
            self._data, state = data, StoredFleet.FromString(data)
            if self._reset_id:
                _forget(state, self._reset_id)
            else:
                _restore(state, self.state)
                self._ahead = state != StoredFleet.FromString(data)
            self._replace(state)

    def _replace(self, state: StoredFleet) -> None:
        before, self.state = self.state, state
        self.adapters = by_name(state)
        self.heartbeats.observe(state)
        for listener in self.listeners:
            listener(before)


def _restore(stored: StoredFleet, known: StoredFleet) -> None:
    """Adds what a replica knows and the store has lost, as when Valkey is emptied or fails over to an older copy."""
    if known.model.tokenizer_digest and not stored.model.tokenizer_digest:
        stored.CopyFrom(known)
    elif stored.reset_id in ("", known.reset_id):
        keep_later_weights(stored, known)
        names = {other.name for other in stored.other_models}  # only a reset takes a name out
        stored.other_models.extend(other for other in known.other_models if other.name not in names)
        keep_later_adapters(stored, known)


def _forget(state: StoredFleet, reset_id: str) -> None:
    state.CopyFrom(StoredFleet(model=state.model, challenged=state.challenged, reset_id=reset_id))
