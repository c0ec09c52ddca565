"""What this replica knows of the fleet's pause, for errors, health, metrics and the log."""

import time

from rolltap._wire.errors import RolltapError, error
from rolltap.router.fleet.shared import SharedState
from rolltap.v1.fleet_pb2 import PAUSE_MODE_KEEP
from rolltap.v1.fleet_store_pb2 import StoredFleet


class PauseStatus:
    """Times count from when this replica first saw the pause."""

    def __init__(self, shared: SharedState, alarm_seconds: float) -> None:
        self.alarm_seconds = alarm_seconds
        self._shared = shared
        self._began = self._last_activity = time.monotonic()
        shared.listeners.append(self._state_changed)

    @property
    def paused(self) -> bool:
        return self._shared.state.paused

    @property
    def asleep(self) -> bool:
        return self._shared.asleep

    @property
    def suspends_rollouts(self) -> bool:
        """Whether rollouts that are already on a worker stand still."""
        return any(pause.mode == PAUSE_MODE_KEEP for pause in self._shared.state.pauses[-1:])

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began if self.paused else 0.0

    @property
    def overdue(self) -> bool:
        """Whether the trainer seems to have died: it has made no pause or update call for --pause-alarm-seconds."""
        return self.paused and time.monotonic() - self._last_activity > self.alarm_seconds

    def __str__(self) -> str:
        text = "the fleet is asleep" if self.asleep else "the fleet is paused"
        for pause in self._shared.state.pauses[:1]:
            if pause.caller:
                text += f" since {pause.time.ToDatetime():%Y-%m-%d %H:%M:%S} UTC, by {pause.caller}"
        if self.overdue:
            end = "wake" if self.asleep else "resume"
            silence = f"no update or {end} has come for over {self.alarm_seconds:g} s (--pause-alarm-seconds)"
            text += f", and {silence}: if its trainer died, call {end}()"
        return text

    def deadline_error(self) -> RolltapError:
        return error("DEADLINE_EXCEEDED", f"the call ran out of time because {self}", paused_seconds=int(self.seconds))

    def _state_changed(self, before: StoredFleet) -> None:
        state, now = self._shared.state, time.monotonic()
        earlier = {pause.id for pause in before.pauses}
        # A resume and a new pause can both fall between two polls of the store.
        if not before.paused or (earlier and earlier.isdisjoint(pause.id for pause in state.pauses)):
            self._began = self._last_activity = now
        elif before.pauses != state.pauses or (before.lease_beat != state.lease_beat and not state.catching_up):
            self._last_activity = now
