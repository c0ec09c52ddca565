"""Tells whether the holder of a lease is alive, without comparing any clocks.

A holder keeps raising a counter in the shared state, and each replica times the silence on its own monotonic clock. So
a replica that has just started waits out a whole lease, however long ago the holder died.
"""

import time

from rolltap.v1.fleet_store_pb2 import StoredFleet

LEASE_SECONDS = 20.0
_BEATS_PER_LEASE = 4


def beat_seconds() -> float:
    return LEASE_SECONDS / _BEATS_PER_LEASE


class Heartbeats:
    def __init__(self) -> None:
        self._first_seen: dict[tuple[str, int], float] = {}  # by holder and counter

    def observe(self, state: StoredFleet) -> None:
        beats = [(state.lease_id, state.lease_beat), *((pause.id, pause.beat) for pause in state.pauses)]
        now = time.monotonic()
        self._first_seen = {beat: self._first_seen.get(beat, now) for beat in beats}

    def is_alive(self, holder: str, beat: int) -> bool:
        now = time.monotonic()
        return now - self._first_seen.get((holder, beat), now) < LEASE_SECONDS
