"""The lease in the store that lets only one weight update run at a time, across all replicas."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from rolltap._wire.errors import RolltapError
from rolltap.router.fleet.shared import SharedState
from rolltap.v1.fleet_store_pb2 import StoredFleet

T = TypeVar("T")

# The lease expires unless it is renewed, so that a router that dies during an update does not block later updates.
_LEASE_SECONDS = 20


def is_leased(state: StoredFleet) -> bool:
    return state.updating_until.seconds > time.time()


def renew_lease(state: StoredFleet) -> None:
    state.updating_until.seconds = int(time.time()) + _LEASE_SECONDS


async def while_leased(shared: SharedState, work: Coroutine[Any, Any, T]) -> T:
    """Runs `work` while renewing a lease that the caller has taken, and then releases the lease.

    If the renewing task dies, `work` is cancelled and the task's error is raised, because another update could start.
    """
    ended = asyncio.Event()
    working, renewing = asyncio.create_task(work), asyncio.create_task(_keep(shared, ended))
    try:
        await asyncio.wait([working, renewing], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        ended.set()
        await asyncio.shield(renewing)
    return working.result()


async def _keep(shared: SharedState, ended: asyncio.Event) -> None:
    releasing = False
    while not releasing:
        with suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), _LEASE_SECONDS / 4)
        releasing = ended.is_set()
        with suppress(RolltapError):  # if the store stays down, the lease expires by itself
            await shared.change(_release if releasing else renew_lease)


def _release(state: StoredFleet) -> None:
    state.ClearField("updating_until")
