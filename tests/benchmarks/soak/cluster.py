"""The soak's processes."""

import asyncio
import random
import shutil
import socket
import sys
import time
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from rolltap.cli.children import Child
from tests.support.models import tiny_model
from tests.support.templates import template_path
from tests.support.valkey import valkey

# Below the range that the kernel hands out, or a client's socket could take the port of a service that is down.
_PORTS = random.sample(range(20_000, 30_000), 1000)
# Caches and buffers are small, so that they fill early and what grows later is a leak.
_WORKER_FLAGS = ("--device", "cpu", "--threads", 1, "--kv-cache-mb", 8)
_ROUTER_FLAGS = ("--session-cache-mb", 1, "--max-unread-mb", 4, "--memory-budget-mb", 32, "--record-all")
# Neither a run of bad luck nor busy cores may fail a call.
_PATIENT_FLAGS = ("--max-attempts", 20, "--health-timeout", 300)


class _CannedChild(Child):
    def __init__(self, model, port, stderr):
        super().__init__("worker", [model, port], {"PYTHONPATH": str(Path(__file__).parents[3])}, stderr)

    def _program(self):
        return [sys.executable, "-m", "tests.benchmarks.soak.canned"]


def _rolltap(command, arguments, port, stderr):
    return Child(command, [*arguments, "--port", port, "--log-format", "json"], stderr=stderr)


class Service:
    """One address, and the processes that have it in turn."""

    def __init__(self, kind, number, launch, logs):
        self.kind, self.name = kind, f"{kind} {number}"
        self.log = logs / f"{kind}-{number}.log".replace(" ", "-")
        self.process = None
        self.ready = False
        self.kills = []  # when each process was gone
        self._launch = launch
        self._port = _unused_port()
        self.address = f"127.0.0.1:{self._port}"
        self.log.write_text("")

    async def start(self):
        with self.log.open("a") as log:
            child = self._launch(self._port, log)
        self.process = child.process
        await asyncio.to_thread(child.wait_until_ready)
        self.ready = True

    def kill(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the {self.name} ended by itself with status {self.process.poll()}: see {self.log}")
        self.close()
        self.kills.append(time.monotonic())

    def killed_since(self, moment):
        return any(gone >= moment for gone in self.kills)

    def close(self):
        if process := self.process:
            self.process, self.ready = None, False
            process.kill()
            process.wait()
            process.stdin.close()


class Cluster:
    """The first router, real worker and canned worker are never killed, so every call has somewhere to go."""

    def __init__(self, model, folder, store, logs):
        self.model, self.store, self.spool = model, store, folder / "spool"
        self.metrics_port = _unused_port()  # the first router's
        self.telemetry = Service("telemetry", 0, partial(_rolltap, "telemetry", ["--data-dir", folder]), logs)
        shared = ["--model", model, "--telemetry", self.telemetry.address]
        self.real = [
            Service("real worker", i, partial(_rolltap, "worker", [*shared, *_WORKER_FLAGS]), logs) for i in range(2)
        ]
        self.canned = [Service("canned worker", i, partial(_CannedChild, model), logs) for i in range(3)]
        flags = [*shared, "--store", store, "--data-dir", folder, *_ROUTER_FLAGS, *_PATIENT_FLAGS]
        flags += [f"--worker=grpc://{worker.address}" for worker in (*self.real, *self.canned)]
        self.routers = [
            Service("router", i, partial(_rolltap, "router", [*flags, *own]), logs)
            for i, own in enumerate([["--metrics-port", self.metrics_port], []])
        ]
        self.services = [self.telemetry, *self.real, *self.canned, *self.routers]
        self.mortal = [self.telemetry, *self.real[1:], *self.canned[1:], *self.routers[1:]]


@asynccontextmanager
async def running(folder, logs):
    disable_progress_bar()
    model = tiny_model(folder / "model")
    shutil.copy(template_path("qwen3"), folder / "model/chat_template.jinja")
    with ExitStack() as stack:
        cluster = Cluster(model, folder, stack.enter_context(valkey(folder / "valkey")), logs)
        for service in cluster.services:
            stack.callback(service.close)
        async with asyncio.TaskGroup() as starts:
            for service in cluster.services:
                starts.create_task(service.start())
        yield cluster


def _unused_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := _PORTS.pop())):
            return port
