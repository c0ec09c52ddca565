"""Starts and stops a worker."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from rolltap._wire.sender import Sender
from rolltap.serving.monitoring.monitor import monitoring
from rolltap.serving.process.lifecycle import LINGER_SECONDS
from rolltap.serving.process.startup import check_port
from rolltap.serving.server import Server, listen
from rolltap.v1 import worker_pb2
from rolltap.worker.backends.torch.backend import EngineLoop
from rolltap.worker.backends.torch.build import build_engine, build_tokenizer_check, capture_bytes
from rolltap.worker.backends.torch.decode_loop import Engine
from rolltap.worker.config import WorkerConfig
from rolltap.worker.rpc.monitor import Watch
from rolltap.worker.rpc.service import WorkerService

log = logging.getLogger(__name__)

# Seconds that captured rows get to reach the telemetry service when the worker stops.
_FLUSH_SECONDS = 15.0
# Seconds between looks at the engine's health.
_WATCH_SECONDS = 0.25


@asynccontextmanager
async def serve(config: WorkerConfig) -> AsyncIterator[Server]:
    check_port(config.host, config.port)
    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        monitor = await stack.enter_async_context(monitoring("worker", config.host, config.monitoring))
        sender = None
        if config.telemetry:
            sender = Sender(
                config.telemetry, capture_bytes(config), config.when_full, credentials=config.access.calling
            )
            stack.push_async_callback(asyncio.to_thread, sender.close, LINGER_SECONDS)

        # The model loads on the thread that will run it, since each thread that uses torch gets a pool of its own.
        thread = stack.enter_context(ThreadPoolExecutor(1, "engine"))
        engine = await loop.run_in_executor(thread, build_engine, config, sender)
        engine_loop = EngineLoop(engine)
        tokenizer_check = await loop.run_in_executor(thread, build_tokenizer_check, config, engine)
        service = WorkerService(config, engine, engine_loop, Watch(monitor, engine, sender), tokenizer_check)
        running = loop.run_in_executor(
            thread, engine_loop.run, lambda reports: loop.call_soon_threadsafe(service.deliver, reports)
        )
        stack.push_async_callback(asyncio.wait, [running])
        stack.callback(engine_loop.stop)

        services = {worker_pb2.DESCRIPTOR.services_by_name["WorkerService"]: service}
        # The port stays open while the worker drains, since routers go on checking it.
        closing = replace(config.lifecycle, stop_seconds=LINGER_SECONDS)
        server = await stack.enter_async_context(
            listen(config.host, config.port, services, monitor=monitor, lifecycle=closing, access=config.access)
        )
        stack.callback(
            asyncio.create_task(_watch(running, engine, engine_loop, server, config.max_step_seconds)).cancel
        )
        stack.push_async_callback(service.drain, config.lifecycle.stop_seconds, _FLUSH_SECONDS)
        stack.push_async_callback(server.withdraw)
        yield server


async def _watch(
    running: "asyncio.Future[None]", engine: Engine, engine_loop: EngineLoop, server: Server, max_step_seconds: float
) -> None:
    """A worker whose engine is stuck, dead or without its device must not look healthy."""
    stuck = False
    while not (running.done() or engine.broken):
        if stuck != (engine_loop.step_seconds > max_step_seconds):
            stuck = not stuck
            if stuck:
                log.error("a step has taken over %g seconds (--max-step-seconds)", max_step_seconds)
            await server.set_healthy(not stuck)
        await asyncio.wait([running], timeout=_WATCH_SECONDS)
    if running.done():
        log.error("the engine has stopped; restart the worker", exc_info=running.exception())
    else:
        log.error("the device has failed; restart the worker")
    await server.set_healthy(False)
