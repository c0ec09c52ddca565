"""Real services on real sockets: as processes, or on an event loop in this process."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from functools import cache

from rolltap.cli.children import Child


@contextmanager
def process(name, *arguments, port=0):
    """Runs `rolltap NAME ...`. Yields a Child with its `address`; `child.process.kill()` is kill -9."""
    child = Child(name, ["--port", port, *arguments])
    try:
        child.address = child.wait_until_ready()
        yield child
    finally:
        child.stop()


@contextmanager
def up(*arguments, **environment):
    """Runs `rolltap up`. Yields its process, with the addresses `router`, `http` and `telemetry`."""
    child = Child("up", ["--port", 0, "--telemetry-port", 0, "--http-port", 0, *arguments], environment)
    try:
        for name in ("telemetry", "http", "router"):
            setattr(child.process, name, child.wait_until_ready(name))
        assert list(child.addresses) == ["telemetry", "http", "router"]
        yield child.process
    finally:
        child.stop()


def run_command(*arguments, **environment):
    """Runs a `rolltap` command that is expected to end by itself."""
    command = [sys.executable, "-m", "rolltap.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env={**os.environ, **environment})


def one_line_error(result):
    assert result.returncode == 1, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


@cache
def _loop():
    # grpc.aio wants one event loop per process, so every test that needs one shares this.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run(coroutine):
    """Runs a coroutine on the shared loop and returns its result."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


@contextmanager
def in_process(service):
    """Enters an async context, such as a service's `serve(config)`, on the shared loop. Quicker than `process`."""
    entered = run(service.__aenter__())
    try:
        yield entered
    finally:
        run(service.__aexit__(None, None, None))


def eventually(condition):
    """Waits until `condition()` is true, and returns its value. The suite's timeout ends a wait that is in vain."""
    while not (value := condition()):
        time.sleep(0.02)
    return value


@contextmanager
def until_it_fails(service):
    """Runs a service in one task, as the command line does. Yields its server, and a future of the service's end."""
    started = Future()

    async def serve():
        async with service as server:
            started.set_result(server)
            await asyncio.Event().wait()

    ended = asyncio.run_coroutine_threadsafe(serve(), _loop())
    try:
        wait([started, ended], return_when=FIRST_COMPLETED)
        yield started.result() if started.done() else ended.result(), ended
    finally:
        ended.cancel()
