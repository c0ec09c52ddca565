"""The torch.distributed groups that carry a broadcast of weights, for the trainer's end and the worker's.

A group is made straight from a store, so torch's default group and its list of groups never hear of it. torch is
imported only when a group is made.
"""

import atexit
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")

# The longest wait for a group's other ranks, to join it or to take part in one broadcast.
GROUP_TIMEOUT = timedelta(seconds=300)
# The workers put the group's size in the trainer's store under this key, since only the router knows it.
SIZE_KEY = "rolltap/size"

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.0001, 0.02
_THREAD_NAME = "rolltap-broadcast"
_EXIT_SECONDS = 1.0


def in_daemon_thread(work: Callable[[], T]) -> Future[T]:
    """A collective call cannot be interrupted, so it gets a thread that can be left behind."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as failure:
            future.set_exception(failure)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return future


@atexit.register
def _let_groups_close() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(deadline - time.monotonic(), 0))


def address_towards(host: str, port: int) -> str:
    """This machine's address on its route to `host`. It sends no packet."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def confine_nccl(own_address: str) -> None:
    """Keeps NCCL on loopback if the group is, unless the process has a default group, which shares the setting."""
    if ipaddress.ip_address(own_address).is_loopback and not import_module("torch.distributed").is_initialized():
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


class TorchGroup:
    """One rank of a group. It uses gloo if `device` is the CPU, and otherwise NCCL. Only `close` does not block."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._backend: Any = None
        self._closed = False

    def join(self, store: Any, name: str, rank: int, size: int, own_address: str) -> None:
        distributed = import_module("torch.distributed")
        # The keys are those of torch's own helper, with which trainers make their end of a group for SGLang.
        for prefix in (name, f"{name}/", f"{self.device.type}/"):
            store = distributed.PrefixStore(prefix, store)
        if self.device.type == "cpu":
            options = distributed.ProcessGroupGloo._Options()
            options._timeout = GROUP_TIMEOUT
            options._devices = [distributed.ProcessGroupGloo.create_device(hostname=own_address)]
            self._backend = distributed.ProcessGroupGloo(store, rank, size, options)
        else:
            confine_nccl(own_address)
            self._backend = _nccl_backend(distributed, store, rank, size)
        if self._closed:
            self.close()

    def broadcast(self, data: Any, root: int) -> None:
        """Sends or fills a flat tensor on the group's device."""
        options = import_module("torch.distributed").BroadcastOptions()
        options.rootRank = root
        if self.device.type == "cuda":
            import_module("torch").cuda.set_device(self.device)  # for this thread
        backend = self._backend  # freeing it waits for its calls, so this thread holds it until the call has ended
        work, pause = backend.broadcast([data], options), _FIRST_POLL_SECONDS
        try:
            # A thread that returns from torch while Python exits aborts the process, and gloo's wait cannot be ended.
            while self.device.type == "cpu" and not work.is_completed():
                time.sleep(pause := min(1.1 * pause, _LAST_POLL_SECONDS))
            work.wait()
        finally:
            del work, backend  # a traceback would keep the group's connections open

    def close(self) -> None:
        """Closes this rank's connections, which fails any call that the other ranks wait in."""
        self._closed = True
        in_daemon_thread(self._abort)

    def _abort(self) -> None:
        backend, self._backend = self._backend, None  # gloo disconnects when the last reference goes
        if backend is not None and self.device.type == "cuda":
            backend.abort()


def _nccl_backend(distributed: Any, store: Any, rank: int, size: int) -> Any:
    """By default torch ends the process when a peer dies. With a blocking wait, the call raises instead."""
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = GROUP_TIMEOUT
    before, os.environ[_BLOCKING_WAIT] = os.environ.get(_BLOCKING_WAIT), "1"  # a group reads it once, when it is made
    try:
        return distributed.ProcessGroupNCCL(store, rank, size, options)
    finally:
        if before is None:
            del os.environ[_BLOCKING_WAIT]
        else:
            os.environ[_BLOCKING_WAIT] = before
