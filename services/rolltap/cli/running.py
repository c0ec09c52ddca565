"""Runs a service as a process: checks its extra, handles signals, and prints the line that says it is ready."""

import asyncio
import os
import signal
import sys
import threading
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import TYPE_CHECKING

from rolltap.cli.extras import check_extra
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.monitoring.logs import start_logging
from rolltap.serving.process.allocator import collect_less, reuse_buffers, switch_threads_sooner

if TYPE_CHECKING:
    from rolltap.serving.server import Server

# A command sets this for the services that it starts, and holds their standard input open for as long as it lives.
STOP_WITH_STDIN = "ROLLTAP_STOP_WITH_STDIN"
# Set for a service that another command started. systemd and Slurm signal every process, so such a service gets their
# signal and then its parent's, and must not take the second as an order to end at once.
PATIENT = "ROLLTAP_PATIENT"


def prepare_service(name: str, monitoring: MonitoringConfig) -> None:
    """Sets up signals and logging. Call it before importing the service, since those imports take seconds."""
    _end_on_signals()  # a service that is still starting has nothing to flush
    check_extra(name)
    start_logging(name, monitoring)
    watch_parent()


def watch_parent() -> None:
    if os.environ.get(STOP_WITH_STDIN):
        threading.Thread(target=_stop_with_stdin, daemon=True).start()


def run_service(name: str, service: "AbstractAsyncContextManager[Server]") -> None:
    """Serves until SIGINT or SIGTERM, then stops in order. A second signal ends it at once, unless PATIENT is set."""
    import uvloop

    from rolltap.serving.process.event_loop import ServiceLoop

    uvloop.run(_serve(name, service), loop_factory=ServiceLoop)


def ready_prefix(name: str) -> str:
    return f"rolltap {name} is ready on "


async def _serve(name: str, service: "AbstractAsyncContextManager[Server]") -> None:
    stop = asyncio.Event()
    async with AsyncExitStack() as last, service as server:
        await last.enter_async_context(server.probes())  # keeps the health port open until the service has flushed
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        reuse_buffers()
        if name in ("router", "worker"):
            collect_less()
        if name != "worker":
            switch_threads_sooner()
        if server.private_metrics_address:
            print(ready_prefix("metrics") + server.private_metrics_address, flush=True)
        if server.http_address:
            print(ready_prefix("http") + server.http_address, flush=True)
        print(ready_prefix(name) + server.address, flush=True)
        await stop.wait()
        if not os.environ.get(PATIENT):
            _end_on_signals()


def _end_on_signals() -> None:
    # The kernel ignores a signal to process 1, as in a container, unless the process has a handler for it.
    action = _exit if os.getpid() == 1 else signal.SIG_DFL
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, action)


def _exit(number: int, _frame: object) -> None:
    os._exit(128 + number)


def _stop_with_stdin() -> None:
    try:
        while os.read(sys.stdin.fileno(), 1):
            pass
    finally:  # also if the read fails, because the service could then outlive its parent
        os.kill(os.getpid(), signal.SIGTERM)
