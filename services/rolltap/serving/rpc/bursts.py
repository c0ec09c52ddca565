"""Keeps one caller's burst of calls from delaying the calls that other callers send meanwhile.

gRPC hands calls to the event loop in order of arrival, one every few turns of the loop. If each call of a burst started
its work at once, the loop's turns would grow long, and a later call would wait for the whole burst to be served. So a
burst's calls are held while gRPC hands the rest over, and then start a few at a time.

A steady flow of calls is no burst. It leaves the loop idle at times, which shows that gRPC has no backlog.
"""

import asyncio
import time
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field

# A caller may send this many calls back to back before any is held.
FREE_CALLS = 64
# A tick lasts this long, or one turn of a busy loop. A burst has ended once a few ticks bring no call of it.
_TICK_SECONDS, _QUIET_TICKS = 0.001, 8
# While no call is held, ticks only lower the counts, and need not wake the loop so often.
_SLOW_TICK_SECONDS = 0.01
_STARTS_PER_TICK = 4
# Calls that have been held for this long start, even if the burst goes on.
_HOLD_SECONDS = 3.0
# For each second that the loop is idle, this many calls are taken off every caller's count.
_CALLS_PER_IDLE_SECOND = 1000

# Set for calls that did not come through gRPC's queue, and whose starts are spread out already.
paced: ContextVar[bool] = ContextVar("paced", default=False)


@dataclass(slots=True)
class _Burst:
    calls: float = 0
    quiet_ticks: int = 0
    held: deque[tuple[float, asyncio.Future[None]]] = field(default_factory=deque)  # with the time of arrival

    def start(self, count: int) -> None:
        for _ in range(min(count, len(self.held))):
            if not (started := self.held.popleft()[1]).cancelled():
                started.set_result(None)


class Bursts:
    def __init__(self) -> None:
        self._bursts: dict[str, _Burst] = {}
        self._idle_at_last_tick = 0.0

    async def let_in(self, caller: str) -> None:
        """Returns when a new call may start."""
        if paced.get():
            return
        if not self._bursts:
            self._schedule()
        burst = self._bursts.setdefault(caller, _Burst())
        burst.calls += 1
        burst.quiet_ticks = 0
        if burst.calls > FREE_CALLS or burst.held:
            burst.held.append((time.monotonic(), started := asyncio.get_running_loop().create_future()))
            await started

    def _schedule(self) -> None:
        self._idle_at_last_tick = _idle_seconds()
        holding = any(burst.held for burst in self._bursts.values())
        asyncio.get_running_loop().call_later(_TICK_SECONDS if holding else _SLOW_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        now, idle = time.monotonic(), _idle_seconds() - self._idle_at_last_tick
        for caller, burst in list(self._bursts.items()):
            burst.quiet_ticks += 1
            burst.calls = max(burst.calls - _CALLS_PER_IDLE_SECOND * idle, 0)
            ended = burst.quiet_ticks >= _QUIET_TICKS
            if ended or burst.calls <= FREE_CALLS or (burst.held and now - burst.held[0][0] > _HOLD_SECONDS):
                burst.start(_STARTS_PER_TICK)
            if ended and not burst.held:
                del self._bursts[caller]
        if self._bursts:
            self._schedule()


def _idle_seconds() -> float:
    """A clock that runs while this thread does not."""
    return time.monotonic() - time.thread_time()
