"""Starts and stops a worker."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from rolltap._wire.sender import Sender
from rolltap.serving.monitoring.monitor import monitoring
from rolltap.serving.process.lifecycle import LINGER_SECONDS
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.serving.process.startup import check_port
from rolltap.serving.process.supervisor import stops_service, supervised
from rolltap.serving.server import Server, listen
from rolltap.v1 import worker_pb2
from rolltap.worker.backend import Backend, find_backend
from rolltap.worker.capture.options import capture_bytes
from rolltap.worker.config import WorkerConfig
from rolltap.worker.rpc.monitor import WorkerMonitor
from rolltap.worker.rpc.service import WorkerService

log = logging.getLogger(__name__)

# Seconds that captured rows get to reach the telemetry service when the worker stops.
_FLUSH_SECONDS = 15.0
# Seconds between two checks of the backend's health.
_WATCH_SECONDS = 0.25


@supervised
@asynccontextmanager
async def serve(config: WorkerConfig) -> AsyncIterator[Server]:
    check_port(config.host, config.port)
    open_backend = find_backend(config.backend)
    async with AsyncExitStack() as stack:
        monitor = await stack.enter_async_context(monitoring("worker", config.host, config.monitoring))
        sender = None
        if config.telemetry:
            sender = Sender(
                config.telemetry,
                capture_bytes(config),
                config.when_full,
                credentials=config.access.calling,
                on_failure=stops_service("the telemetry sender"),
            )
            stack.push_async_callback(asyncio.to_thread, sender.close, LINGER_SECONDS)

        worker_monitor = WorkerMonitor(monitor, sender)
        backend = await stack.enter_async_context(open_backend(config, sender, worker_monitor.first_token))
        worker_monitor.export(backend.statistics)
        monitor.metrics.read_budget(budget := MemoryBudget(config.memory_budget_mb))
        service = WorkerService(config, backend, worker_monitor, budget)

        services = {worker_pb2.DESCRIPTOR.services_by_name["WorkerService"]: service}
        # `service.drain` uses up --stop-seconds with the port still open, because routers go on checking the worker.
        closing = replace(config.lifecycle, stop_seconds=LINGER_SECONDS)
        server = await stack.enter_async_context(
            listen(config.host, config.port, services, monitor=monitor, lifecycle=closing, access=config.access)
        )
        running = asyncio.create_task(_run(backend, service, server))
        stack.push_async_callback(asyncio.wait, [running])
        stack.callback(running.cancel)
        stack.push_async_callback(service.drain, config.lifecycle.stop_seconds, _FLUSH_SECONDS)
        stack.push_async_callback(server.withdraw)
        yield server


async def _run(backend: Backend, service: WorkerService, server: Server) -> None:
    """Runs the backend and its health check. If either ends, the worker fails its streams and stays unhealthy."""
    try:
        async with asyncio.TaskGroup() as tasks:
            checking = tasks.create_task(_check_health(backend, server))
            await backend.run(service.deliver)
            checking.cancel()
    except Exception:
        log.exception("the engine has stopped; restart the worker")
    else:
        log.error("the engine has stopped; restart the worker")
    service.lose_backend()
    await server.set_healthy(False)


async def _check_health(backend: Backend, server: Server) -> None:
    """Keeps the worker unhealthy for as long as the backend reports a problem."""
    known = None
    while True:
        if (problem := backend.problem()) != known:
            known = problem
            if problem:
                log.error("%s", problem)
            await server.set_healthy(problem is None)
        await asyncio.sleep(_WATCH_SECONDS)
