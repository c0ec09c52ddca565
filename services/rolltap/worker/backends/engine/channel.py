"""The worker's end of the socket on which the engine's `PassHook` sends its results."""

import pickle
import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine.messages import Greeting, PassResult

# The engine waits once the worker is this many passes behind.
_MAX_PASSES = 4


class Channel:
    """Reads on a thread of its own, from the engine's first rank."""

    def __init__(self, folder: Path) -> None:
        """`folder` must be private to this user, because the messages are pickles."""
        self.address = str(folder / "passes")
        self.greetings: queue.SimpleQueue[Greeting] = queue.SimpleQueue()
        self.lost = False  # whether the rank has gone
        self.wanted = True  # while this is false, results are dropped, so that the engine never waits for the worker
        self.on_change: Callable[[], None] = lambda: None
        self._results: queue.Queue[PassResult] = queue.Queue(_MAX_PASSES)
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(self.address)
        except OSError as failure:
            self._listener.close()
            raise StartupError(f"cannot make a socket in {folder} ({failure}): set TMPDIR to a short path") from None
        self._listener.listen()
        self._sockets = [self._listener]
        threading.Thread(target=self._read, name="rolltap-channel", daemon=True).start()

    def take(self, timeout: float = 0) -> PassResult | None:
        try:
            return self._results.get(timeout=timeout)
        except queue.Empty:
            return None

    def drop_results(self) -> None:
        self.wanted = False
        while self.take():
            pass

    def close(self) -> None:
        self.drop_results()
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _read(self) -> None:
        try:
            with suppress(EOFError, OSError, pickle.UnpicklingError):
                self._sockets.append(connection := self._listener.accept()[0])
                with connection.makefile("rb") as file:
                    self.greetings.put(pickle.load(file))
                    while True:
                        self._keep(pickle.load(file))
        finally:
            self.lost = True
            self.on_change()

    def _keep(self, result: PassResult) -> None:
        if self.wanted:
            self._results.put(result)
            self.on_change()
