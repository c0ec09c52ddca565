"""Builds the router from its parts, starts them in order, and stops them in reverse."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from rolltap._wire.sender import Sender
from rolltap.router.assembly import Commons, read_files, serving_model
from rolltap.router.catalog.catalog import Catalog
from rolltap.router.config import RouterConfig
from rolltap.router.fronts.grpc.chat import ChatFront
from rolltap.router.fronts.grpc.fleet import FleetFront
from rolltap.router.fronts.grpc.generation import GenerationFront
from rolltap.router.fronts.grpc.health import reporting_health
from rolltap.router.fronts.grpc.sessions import SessionFront
from rolltap.router.fronts.http.server import listen_http
from rolltap.router.fronts.http.services import Services
from rolltap.router.generation.adoption import adopting
from rolltap.router.generation.captures import Captures
from rolltap.router.generation.metrics import read_fleet
from rolltap.router.generation.record_spool import RecordSpool
from rolltap.router.served import ModelFleet, ServedModels
from rolltap.router.sessions.metrics import read_sessions
from rolltap.router.sessions.rewards import RewardSender
from rolltap.router.sessions.sessions import Sessions
from rolltap.router.sessions.tree_cache import TreeCache
from rolltap.router.sessions.turns import Turns
from rolltap.router.sessions.unanswered import Unanswered
from rolltap.router.store import open_store
from rolltap.serving.monitoring.monitor import monitoring
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.serving.process.startup import StartupError
from rolltap.serving.process.supervisor import stops_service, supervised
from rolltap.serving.server import Server, listen
from rolltap.v1 import chat_pb2, fleet_pb2, generation_pb2, session_pb2

log = logging.getLogger(__name__)

# How many seconds a stopping router waits for its unsent records to reach telemetry.
_FLUSH_TIMEOUT = 8


@supervised
@asynccontextmanager
async def serve(config: RouterConfig) -> AsyncIterator[Server]:
    files = await read_files(config.of_model())
    async with AsyncExitStack() as stack:
        monitor = await stack.enter_async_context(monitoring("router", config.host, config.monitoring, config.siblings))
        store = await stack.enter_async_context(
            open_store(
                config.data_dir,
                config.store,
                config.session_ttl,
                config.access.calling.tls,
                held_ttl=config.unfetched_session_ttl or math.inf,
            )
        )
        spool = None
        if config.telemetry:
            on_failure = stops_service("the telemetry sender")
            sender = Sender(config.telemetry, credentials=config.access.calling, on_failure=on_failure)
            spool = RecordSpool(config.data_dir / "spool", sender)
            stack.push_async_callback(spool.close, _FLUSH_TIMEOUT)
            monitor.metrics.read_sender(sender)
            spool_files = spool.files
            monitor.metrics.read_gauge("spool_bytes", "The size of the spool's files.", lambda: spool_files.nbytes)
        monitor.metrics.read_budget(budget := MemoryBudget(config.memory_budget_mb))
        commons = Commons(monitor.metrics, budget, spool)

        default = ModelFleet(config.of_model(), store.value("fleet"), resetting=config.reset_fleet)
        stack.push_async_callback(default.members.close)
        metrics = stack.enter_context(monitor.metrics.part(model=config.model_name or ""))
        read_fleet(metrics, default.members, default.placement)
        await _identify(default, config)
        default.served = await stack.enter_async_context(serving_model(default, files, commons))
        models = ServedModels(default)
        catalog = Catalog(models, config, store, commons)
        stack.push_async_callback(catalog.close)
        await catalog.start()
        if spool:
            await stack.enter_async_context(adopting(spool, partial(_captures, models)))

        trees = TreeCache(store, config.session_cache_mb)
        unanswered = Unanswered(trees)
        stack.push_async_callback(unanswered.close)
        rewards = RewardSender(spool, record_all=config.record_all)
        sessions, turns = Sessions(trees, unanswered, rewards, config), Turns(trees, unanswered, rewards, config)
        read_sessions(monitor.metrics, sessions)
        services = {
            generation_pb2.DESCRIPTOR.services_by_name["GenerationService"]: GenerationFront(models, config.access),
            chat_pb2.DESCRIPTOR.services_by_name["ChatService"]: ChatFront(models),
            session_pb2.DESCRIPTOR.services_by_name["SessionService"]: SessionFront(models, sessions, turns),
            fleet_pb2.DESCRIPTOR.services_by_name["FleetService"]: FleetFront(catalog, config.update_idle_seconds),
        }
        http_port, grpc_port = AsyncExitStack(), AsyncExitStack()
        stack.push_async_callback(_close_together, http_port, grpc_port)
        http_address = None
        if config.http_port is not None:
            http_services = Services(catalog, sessions, turns)
            http_address = await http_port.enter_async_context(
                listen_http(
                    config.host,
                    config.http_port,
                    http_services,
                    monitor,
                    budget,
                    lifecycle=config.lifecycle,
                    access=config.access,
                    siblings=config.siblings,
                )
            )
        server = await grpc_port.enter_async_context(
            listen(
                config.host,
                config.port,
                services,
                monitor=monitor,
                lifecycle=config.lifecycle,
                access=config.access,
                budget=budget,
                siblings=config.siblings,
            )
        )
        await stack.enter_async_context(reporting_health(server, models))
        server.http_address = http_address
        yield server


async def _identify(default: ModelFleet, config: RouterConfig) -> None:
    """Waits until the default model is known. The store belongs to that model, so nothing is served before."""
    await default.members.start()
    if not (default.members.workers or config.workers or config.model):
        if config.other_models:
            raise StartupError("the default model has no --worker: choose one of the named models with --model-name")
        raise StartupError("give the router a --worker, or else a --model if its workers will be added later")
    if not await default.members.identify():
        log.warning("waiting for a healthy worker before opening the port")
    while not default.members.model.name:
        await asyncio.sleep(0.05)


def _captures(models: ServedModels, name: str) -> Captures | None:
    """The captures of a model that is not served go to the default model, which sends their records without rows."""
    model = models.others.get(name, models.default).served
    return model.generator.recorder.captures if model and model.generator.recorder else None


async def _close_together(*ports: AsyncExitStack) -> None:
    """Closes the HTTP and gRPC ports together, so that neither accepts calls while the other drains."""
    await asyncio.gather(*(port.aclose() for port in ports))
