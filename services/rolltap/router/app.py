"""Builds the router from its parts, starts them in order, and stops them in reverse."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from rolltap._wire.sender import Sender
from rolltap.router.chat.families.registry import load_family
from rolltap.router.chat.replies import Chat
from rolltap.router.chat.template import read_template
from rolltap.router.config import RouterConfig
from rolltap.router.control.broadcasts import Broadcasts
from rolltap.router.control.catch_up import CatchUps
from rolltap.router.control.control import Control
from rolltap.router.control.membership import Membership
from rolltap.router.control.pause_watch import watching_pauses
from rolltap.router.control.pauses import Pauses
from rolltap.router.control.sleeps import Sleeps
from rolltap.router.control.weight_updates import WeightUpdates
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.ownership import Ownership
from rolltap.router.fleet.placement import Placement
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fronts.grpc.chat import ChatFront
from rolltap.router.fronts.grpc.fleet import FleetFront
from rolltap.router.fronts.grpc.generation import GenerationFront
from rolltap.router.fronts.grpc.health import reporting_health
from rolltap.router.fronts.grpc.sessions import SessionFront
from rolltap.router.fronts.http.server import listen_http
from rolltap.router.fronts.http.services import Services
from rolltap.router.generation.aborts import Aborts
from rolltap.router.generation.generator import Generator
from rolltap.router.generation.metrics import RolloutMetrics, read_fleet
from rolltap.router.generation.record_spool import RecordSpool
from rolltap.router.generation.recorder import Recorder
from rolltap.router.model.vocabulary import Vocabulary, load_tokenizer
from rolltap.router.served import ServedModel, ServedModels
from rolltap.router.sessions.metrics import read_sessions
from rolltap.router.sessions.sessions import Sessions
from rolltap.router.sessions.tree_cache import TreeCache
from rolltap.router.sessions.turns import Turns
from rolltap.router.sessions.unanswered import Unanswered
from rolltap.router.store import open_store
from rolltap.serving.model.checkpoints import TokenizerCheck
from rolltap.serving.monitoring.monitor import monitoring
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.serving.process.supervisor import stops_service, supervised
from rolltap.serving.server import Server, listen
from rolltap.v1 import chat_pb2, fleet_pb2, generation_pb2, session_pb2

# How many seconds a stopping router waits for its unsent records to reach telemetry.
_FLUSH_TIMEOUT = 8


@supervised
@asynccontextmanager
async def serve(config: RouterConfig) -> AsyncIterator[Server]:
    template = read_template(config.chat_template) if config.chat_template else None
    async with AsyncExitStack() as stack:
        monitor = await stack.enter_async_context(monitoring("router", config.host, config.monitoring))
        store = await stack.enter_async_context(
            open_store(
                config.data_dir,
                config.store,
                config.session_ttl,
                config.access.calling.tls,
                held_ttl=config.unfetched_session_ttl or math.inf,
            )
        )
        shared = SharedState(store.fleet, resetting=config.reset_fleet)
        members = Members(shared, config)
        stack.push_async_callback(members.close)
        placement, aborts = Placement(members, shared, config), Aborts(shared)
        read_fleet(monitor.metrics, members, placement)
        # The tokenizer loads first, so that a wrong --model is reported even while the workers are down.
        tokenizer = (
            await asyncio.to_thread(load_tokenizer, config.model, config.trust_remote_code) if config.model else None
        )
        await members.start()
        tokenizer = tokenizer or await asyncio.to_thread(load_tokenizer, members.model.path or members.model.name)
        vocabulary = await asyncio.to_thread(Vocabulary, tokenizer, members.model.vocab_size)
        ownership = Ownership(shared, members, config, vocabulary.digest)
        stack.push_async_callback(ownership.close)
        await ownership.take()
        if config.reset_fleet:
            await shared.reset()
        catch_ups = CatchUps(members, shared)
        stack.push_async_callback(catch_ups.close)
        catch_ups.start()

        recorder = None
        if config.telemetry:
            on_failure = stops_service("the telemetry sender")
            sender = Sender(config.telemetry, credentials=config.access.calling, on_failure=on_failure)
            spool = RecordSpool(config.data_dir / "spool", sender)
            stack.push_async_callback(spool.close, _FLUSH_TIMEOUT)
            monitor.metrics.read_sender(sender)
            monitor.metrics.read_gauge("spool_bytes", "The size of the spool's files.", lambda: spool.files.nbytes)
            recorder = Recorder(spool, placement, config)
            stack.push_async_callback(recorder.close)

        monitor.metrics.read_budget(budget := MemoryBudget(config.memory_budget_mb))
        generator = Generator(config, placement, aborts, vocabulary, recorder, RolloutMetrics(monitor.metrics), budget)
        family = await asyncio.to_thread(
            load_family, tokenizer, template, reasoning_parser=config.reasoning_parser, tool_parser=config.tool_parser
        )
        weights = WeightUpdates(members, shared, recorder, TokenizerCheck(tokenizer, members.model.eos_token_ids))
        broadcasts = Broadcasts(members, weights, config.update_idle_seconds)
        stack.push_async_callback(broadcasts.close)
        model = ServedModel(
            info=members.model,
            vocabulary=vocabulary,
            template=family.template,
            family=family,
            chat=Chat(generator, family),
            generator=generator,
            placement=placement,
            control=Control(
                Membership(members, shared),
                pauses := Pauses(members, shared, aborts, recorder),
                Sleeps(members, shared, pauses),
                weights,
                broadcasts,
            ),
        )
        await stack.enter_async_context(watching_pauses(model.control, placement))
        models = ServedModels(model)
        trees = TreeCache(store, config.session_cache_mb)
        unanswered = Unanswered(trees)
        stack.push_async_callback(unanswered.close)
        sessions, turns = Sessions(trees, unanswered, config), Turns(trees, unanswered, config)
        read_sessions(monitor.metrics, sessions)
        services = {
            generation_pb2.DESCRIPTOR.services_by_name["GenerationService"]: GenerationFront(models, config.access),
            chat_pb2.DESCRIPTOR.services_by_name["ChatService"]: ChatFront(models),
            session_pb2.DESCRIPTOR.services_by_name["SessionService"]: SessionFront(models, sessions, turns),
            fleet_pb2.DESCRIPTOR.services_by_name["FleetService"]: FleetFront(models, config.update_idle_seconds),
        }
        http_port, grpc_port = AsyncExitStack(), AsyncExitStack()
        stack.push_async_callback(_close_together, http_port, grpc_port)
        http_address = None
        if config.http_port is not None:
            http_services = Services(models, sessions, turns)
            http_address = await http_port.enter_async_context(
                listen_http(
                    config.host,
                    config.http_port,
                    http_services,
                    monitor,
                    budget,
                    lifecycle=config.lifecycle,
                    access=config.access,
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
            )
        )
        await stack.enter_async_context(reporting_health(server, placement))
        server.http_address = http_address
        yield server


async def _close_together(*ports: AsyncExitStack) -> None:
    """Closes the HTTP and gRPC ports together, so that neither accepts calls while the other drains."""
    await asyncio.gather(*(port.aclose() for port in ports))
