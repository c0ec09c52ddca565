"""Finishes each pass on its own thread, so that the engine waits neither for a copy nor for the socket."""

import logging
import os
import pickle
import queue
import socket
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from rolltap.tap._host_copy import to_host

log = logging.getLogger(__name__)

# The engine waits once this many passes are unsent.
_MAX_PASSES = 4


class HostCopies:
    """One pass's copies from the device. Their values are valid after `wait`."""

    def __init__(self) -> None:
        self._arrivals: list[torch.cuda.Event] = []

    def add(self, values: Tensor) -> Tensor:
        """Nothing may write to `values` later."""
        return to_host(values, self._arrivals)

    def wait(self) -> None:
        for arrival in self._arrivals:
            arrival.synchronize()


class Outbox:
    def __init__(self, address: str | None) -> None:
        """Without an address, it builds each message and sends none."""
        self._queue: queue.Queue[Callable[[], object]] = queue.Queue(_MAX_PASSES)
        self._socket = None
        if address:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.connect(address)
        threading.Thread(target=self._send_all, name="rolltap-outbox", daemon=True).start()

    def put(self, build: Callable[[], object]) -> None:
        """Calls `build` on the outbox's thread, and sends what it returns."""
        self._queue.put(build)

    def wait(self) -> None:
        self._queue.join()

    def _send_all(self) -> None:
        file = self._socket.makefile("wb") if self._socket else None
        try:
            while True:
                message = self._queue.get()()
                if file:
                    pickle.dump(message, file, protocol=5)
                    file.flush()
                del message
                self._queue.task_done()
        except ConnectionError:
            pass  # the worker has gone, and the engine's first process ends the others
        except Exception:
            log.exception("rolltap could not finish a pass")
            os._exit(1)
