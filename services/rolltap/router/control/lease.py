"""The lease in the store that lets only one weight update run at a time, across all replicas.

It expires unless it is renewed, so that a router that dies during an update does not block later updates.
"""

import asyncio
import secrets
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from rolltap._wire.errors import RolltapError
from rolltap.router.fleet.heartbeats import beat_seconds
from rolltap.router.fleet.shared import SharedState
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_store_pb2 import StoredFleet

T = TypeVar("T")

_POLL_SECONDS = 0.2


class Lease:
    """One holder's claim. A holder that was frozen past its lease cannot renew or release the next holder's."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._id = secrets.token_hex(8)

    def take(self, state: StoredFleet, *, catching_up: bool = False) -> None:
        """Call it in an edit of the shared state that has found the lease free."""
        state.lease_id, state.catching_up = self._id, catching_up
        self._renew(state)

    async def try_for_upkeep(self) -> bool:
        """Takes the lease if it is free, for a catch-up, a sleep or a wake. An update then waits instead of failing."""

        def begin(state: StoredFleet) -> None:
            if not self._shared.is_leased(state):
                self.take(state, catching_up=True)

        await self._shared.change(begin)
        return self.is_held(self._shared.state)

    async def wait_for_upkeep(self) -> None:
        while not await self.try_for_upkeep():
            await asyncio.sleep(_POLL_SECONDS)

    def is_held(self, state: StoredFleet) -> bool:
        return state.lease_id == self._id

    async def hold(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work` while renewing the lease, and releases the lease once `work` has ended.

        If the renewing task dies, `work` is cancelled and the task's error is raised, because another update could
        start.
        """
        working = asyncio.create_task(work)
        renewing = asyncio.create_task(self._keep(working))
        try:
            await asyncio.wait([working, renewing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            working.cancel()
            await run_to_end(asyncio.gather(working, renewing, return_exceptions=True))
        renewing.result()
        return working.result()

    async def _keep(self, working: asyncio.Task[Any]) -> None:
        releasing = False
        while not releasing:
            await asyncio.wait([working], timeout=beat_seconds())
            releasing = working.done()
            with suppress(RolltapError):  # if the store stays down, the lease expires by itself
                await self._shared.change(self._release if releasing else self._renew)

    def _renew(self, state: StoredFleet) -> None:
        if self.is_held(state):
            state.lease_beat += 1

    def _release(self, state: StoredFleet) -> None:
        if self.is_held(state):
            for name in ("lease_id", "catching_up"):
                state.ClearField(name)
