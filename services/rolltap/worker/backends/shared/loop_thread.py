"""Steps the rollout loop on its own thread, so that the event loop stays free to answer calls."""

import queue
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future

from rolltap.v1.fleet_pb2 import PauseMode
from rolltap.worker.backend import Report
from rolltap.worker.backends.shared.rollout_loop import RolloutLoop
from rolltap.worker.backends.shared.sequences import DecodeRequest, DecodeRollout

# While there is work but none of it can advance, the thread checks deadlines and the telemetry sender this often.
_POLL_SECONDS = 0.02


class LoopThread:
    """`run` is the thread's body. Other threads call the other methods, which take effect before the next step."""

    def __init__(self, loop: RolloutLoop) -> None:
        self._loop = loop
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._pauses: list[Future[None]] = []  # pause calls that wait for the running rollouts to stop
        self._step_began: float | None = None
        self._stopped = False
        loop.wake_with(lambda: self._inbox.put(lambda: None))

    @property
    def step_seconds(self) -> float:
        """How long the forward pass under way has taken, or 0 if there is none."""
        began = self._step_began
        return max(0.0 if began is None else time.monotonic() - began, self._loop.waited_seconds)

    def submit(self, request: DecodeRequest) -> None:
        self._inbox.put(lambda: self._loop.submit(request))

    def hold(self, owner: Hashable, held: bool) -> None:
        owners = self._loop.scheduler.held_owners
        self._inbox.put(lambda: owners.add(owner) if held else owners.discard(owner))

    def cancel(self, rollouts: Sequence[DecodeRollout]) -> None:
        self._inbox.put(lambda: self._loop.cancel(rollouts))

    def abort(self, rollouts: Sequence[DecodeRollout]) -> None:
        self._inbox.put(lambda: self._loop.abort(rollouts))

    def pause(self, mode: PauseMode) -> Future[None]:
        """Returns a future that completes once no rollout can advance, or at a resume."""
        still: Future[None] = Future()

        def pause() -> None:
            self._loop.pause(mode)
            self._pauses = [*(each for each in self._pauses if not each.cancelled()), still]

        self._inbox.put(pause)
        return still

    def resume(self) -> Future[None]:
        def resume() -> None:
            self._loop.resume()
            self._answer_pauses()

        return self.call(resume)

    def flush_cache(self) -> Future[None]:
        return self.call(self._loop.scheduler.flush_cache)

    def stop(self) -> None:
        self._inbox.put(self._stop)

    def run(self, deliver: Callable[[dict[Hashable, Report]], object]) -> None:
        while not self._stopped:
            self._read_inbox(timeout=None if self._loop.idle else 0 if self._loop.moved else _POLL_SECONDS)
            self._step_began = time.monotonic()
            reports = self._loop.step()
            self._step_began = None
            if reports:
                deliver(reports)
            if self._pauses and self._loop.still:
                self._answer_pauses()

    def call(self, action: Callable[[], None]) -> Future[None]:
        """Runs `action` on the loop's thread. It runs even if the caller cancels the future."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def call() -> None:
            try:
                action()
            except Exception as failure:
                done.set_exception(failure)
            else:
                done.set_result(None)

        self._inbox.put(call)
        return done

    def _answer_pauses(self) -> None:
        for pause in self._pauses:
            if pause.set_running_or_notify_cancel():
                pause.set_result(None)
        self._pauses.clear()

    def _read_inbox(self, timeout: float | None) -> None:
        try:
            self._inbox.get(timeout=timeout)()
        except queue.Empty:
            return
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _stop(self) -> None:
        self._loop.cancel_all()
        self._stopped = True
