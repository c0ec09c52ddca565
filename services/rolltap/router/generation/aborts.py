"""Sends an abort through the shared store, to whichever router replica runs the rollouts."""

import secrets
import time
from collections.abc import Sequence

from rolltap._wire.errors import error, invalid
from rolltap._wire.ids import MAX_NAME_BYTES
from rolltap.router.fleet.shared import SharedState
from rolltap.router.generation.dispatch import Dispatch
from rolltap.v1.fleet_store_pb2 import StoredAbort, StoredFleet

MAX_IDS = 4096
# Every replica reads the whole list of aborts several times a second, so the list must stay small. An abort stays in it
# for _USUAL_SECONDS, or for only _LEAST_SECONDS while the shared state is over _MAX_BYTES.
_MAX_BYTES = 512 * 1024
_USUAL_SECONDS, _LEAST_SECONDS = 60, 3


class Aborts:
    def __init__(self, shared: SharedState) -> None:
        self.calls: set[Dispatch] = set()  # the calls that are running on this replica
        self._shared = shared
        shared.listeners.append(self._apply)

    async def publish(self, request_ids: Sequence[str], key: str) -> None:
        """Aborts these rollouts on every replica. With no ids, it aborts every call that has begun."""
        if len(request_ids) > MAX_IDS or any(len(each.encode()) > MAX_NAME_BYTES for each in request_ids):
            raise invalid("request_ids", f"give up to {MAX_IDS} ids of up to {MAX_NAME_BYTES} bytes")
        abort = StoredAbort(key=key or secrets.token_hex(16), request_ids=request_ids)
        abort.time.GetCurrentTime()

        def edit(state: StoredFleet) -> None:
            aborts = state.aborts
            while aborts and _age(aborts[0]) > (_LEAST_SECONDS if state.ByteSize() > _MAX_BYTES else _USUAL_SECONDS):
                del aborts[0]
            if aborts and state.ByteSize() > _MAX_BYTES:
                raise error("OVERLOADED", f"over {_MAX_BYTES} bytes of aborts are still spreading", retry_after=1)
            if all(earlier.key != abort.key for earlier in aborts):
                aborts.append(abort)

        await self._shared.change(edit)

    def _apply(self, before: StoredFleet) -> None:
        """Applies the aborts that are new since the state `before` to this replica's calls."""
        seen = {abort.key for abort in before.aborts}
        for abort in self._shared.state.aborts:
            if abort.key not in seen:
                request_ids = set(abort.request_ids)
                for call in list(self.calls):
                    if request_ids:
                        call.abort(request_ids)
                    elif call.began_ns <= abort.time.ToNanoseconds():
                        call.abort_all()


def _age(abort: StoredAbort) -> float:
    return time.time() - abort.time.seconds
