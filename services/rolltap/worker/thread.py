"""Steps the engine on a thread of its own, so that the event loop stays free to answer."""

import queue
from collections.abc import Callable, Hashable, Sequence

from rolltap.worker.engine import Engine
from rolltap.worker.outputs import Report
from rolltap.worker.state import Request, Rollout

# Seconds between looks at the deadlines and the telemetry sender, while there is work but none of it can move.
_POLL_SECONDS = 0.02


class EngineLoop:
    """`run` is the engine's thread. Any other may call the rest, which takes effect before the next step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopped = False

    def submit(self, request: Request) -> None:
        self._inbox.put(lambda: self._engine.submit(request))

    def cancel(self, rollouts: Sequence[Rollout]) -> None:
        self._inbox.put(lambda: self._engine.cancel(rollouts))

    def stop(self) -> None:
        self._inbox.put(self._stop)

    def run(self, deliver: Callable[[dict[Hashable, Report]], object]) -> None:
        while not self._stopped:
            self._read_inbox(timeout=None if self._engine.idle else 0 if self._engine.moved else _POLL_SECONDS)
            if reports := self._engine.step():
                deliver(reports)

    def _read_inbox(self, timeout: float | None) -> None:
        try:
            first = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return
        first()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _stop(self) -> None:
        self._engine.cancel_all()
        self._stopped = True
