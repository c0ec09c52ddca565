"""Runs `rolltap router --processes N`. The first process starts the others, which are replicas on the same ports."""

import asyncio
import logging
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rolltap.cli.children import Child
from rolltap.router.config import RouterConfig
from rolltap.serving.process.siblings import Siblings
from rolltap.serving.process.startup import StartupError

if TYPE_CHECKING:
    from rolltap.serving.server import Server

log = logging.getLogger(__name__)

# The first process sets this for each of the others, to INDEX:SOCKET.
_SIBLING = "ROLLTAP_SIBLING"
_POLL_SECONDS, _RESTART_SECONDS = 0.1, 1


def as_sibling(config: RouterConfig) -> RouterConfig | None:
    """The settings of this process, if the first process started it."""
    if not (place := os.environ.get(_SIBLING)):
        return None
    index, _, first_socket = place.partition(":")
    lifecycle = replace(config.lifecycle, health_port=None)
    return replace(config, siblings=Siblings(int(index), Path(first_socket)), reset_fleet=False, lifecycle=lifecycle)


@asynccontextmanager
async def serve_in_processes(
    serve: Callable[[RouterConfig], "AbstractAsyncContextManager[Server]"], config: RouterConfig, count: int
) -> AsyncIterator["Server"]:
    """Starts this process's router first, so that only it migrates or resets the store. All stop together."""
    async with AsyncExitStack() as stack:
        siblings = Siblings(0, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rolltap-"))) / "http")
        config = _with_fixed_ports(replace(config, siblings=siblings))
        others = _Others(config, siblings)
        stack.push_async_callback(others.wait)
        server = await stack.enter_async_context(serve(config))
        stack.callback(others.terminate)
        await others.start(count)
        yield server


class _Others:
    def __init__(self, config: RouterConfig, siblings: Siblings) -> None:
        self._siblings = siblings
        self._stop_seconds = config.lifecycle.stop_seconds
        self._children: dict[int, Child] = {}
        self._watch: asyncio.Task[None] | None = None
        # The last value of a flag counts.
        self._arguments = [*sys.argv[sys.argv.index("router", 1) + 1 :], f"--port={config.port}"]
        if config.http_port is not None:
            self._arguments.append(f"--http-port={config.http_port}")

    async def start(self, count: int) -> None:
        for index in range(1, count):
            self._start(index)
        while not all("router" in child.addresses for child in self._children.values()):
            if ended := self._ended():
                raise StartupError(f"the router's process {ended[0]} could not start: see the line above")
            await asyncio.sleep(_POLL_SECONDS)
        self._note_metrics()
        self._watch = asyncio.create_task(self._restart_ended())

    def terminate(self) -> None:
        if self._watch:
            self._watch.cancel()
        for child in self._children.values():
            child.process.terminate()

    async def wait(self) -> None:
        for child in self._children.values():
            await asyncio.to_thread(child.wait_for_exit, self._stop_seconds)

    async def _restart_ended(self) -> None:
        while True:
            await asyncio.sleep(_RESTART_SECONDS)
            for index in self._ended():
                child = self._children[index]
                log.error("process %d ended with status %d, and starts again", index, child.process.returncode)
                await asyncio.to_thread(child.wait_for_exit)
                try:
                    self._start(index)
                except OSError as failure:
                    log.error("cannot start process %d: %s", index, failure)
            self._note_metrics()

    def _start(self, index: int) -> None:
        self._children[index] = Child("router", self._arguments, {_SIBLING: f"{index}:{self._siblings.first_socket}"})

    def _ended(self) -> list[int]:
        return [index for index, child in self._children.items() if child.process.poll() is not None]

    def _note_metrics(self) -> None:
        for index, child in self._children.items():
            if address := child.addresses.get("metrics"):
                self._siblings.metrics[index] = address
            else:
                self._siblings.metrics.pop(index, None)


def _with_fixed_ports(config: RouterConfig) -> RouterConfig:
    """Chooses a free port for each 0. A socket that allows sharing could be given a port that another has shared."""
    family = socket.getaddrinfo(config.host, 0, type=socket.SOCK_STREAM)[0][0]
    with socket.socket(family) as grpc_port, socket.socket(family) as http_port:
        for each in (grpc_port, http_port):
            each.bind((config.host, 0))
        http = http_port.getsockname()[1] if config.http_port == 0 else config.http_port
        return replace(config, port=config.port or grpc_port.getsockname()[1], http_port=http)
