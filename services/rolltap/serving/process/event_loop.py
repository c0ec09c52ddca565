"""The services' event loop: uvloop, with a remedy for a stall in gRPC's asyncio layer.

gRPC's polling thread writes a byte to a socket for each finished operation. The loop's reader handles all the
operations that are ready, but reads only one byte. After a few hundred operations at once the socket is full, and the
thread blocks until the loop has made some 200 more turns. No call advances meanwhile, which under load takes seconds.
"""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import uvloop

_MOST_BYTES = 4096


class ServiceLoop(uvloop.Loop):
    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        if isinstance(callback, partial) and callback.func.__qualname__ == "PollerCompletionQueue._handle_events":
            callback = partial(_after_emptying, fd, callback)
        super().add_reader(fd, callback, *args)


def _after_emptying(wakeups: socket.socket, handle_events: Callable[[], None]) -> None:
    """Reads all bytes but the one that `handle_events` reads."""
    if (surplus := len(wakeups.recv(_MOST_BYTES, socket.MSG_PEEK)) - 1) > 0:
        wakeups.recv(surplus)
    handle_events()
