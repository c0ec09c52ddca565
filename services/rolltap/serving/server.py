"""A gRPC server with standard health and reflection."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rolltap._wire.channels import SERVER_OPTIONS
from rolltap._wire.codec.shared_calls import SHARED_METHODS
from rolltap.serving.auth.access import OPEN, Access
from rolltap.serving.auth.certificates import grpc_credentials
from rolltap.serving.auth.roles import Gate
from rolltap.serving.monitoring.monitor import Monitor
from rolltap.serving.process.lifecycle import Calls, Lifecycle
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.serving.process.siblings import Siblings
from rolltap.serving.process.startup import StartupError, check_port, join_address
from rolltap.serving.rpc.handlers import method_handlers
from rolltap.serving.rpc.shared_calls import Handler, SharedCalls
from rolltap.serving.rpc.shutdown import Counted, age_options, stop_in_order
from rolltap.v1 import shared_calls_pb2

# The health check names for probes. Each gRPC service can also be checked by its own name.
READINESS, LIVENESS = "", "liveness"
# gRPC answers with a bare CANCELLED once 1,000 calls wait for the event loop to accept them, or one has waited for 30
# seconds. With these limits a burst reaches the service, whose own limits refuse calls with OVERLOADED.
_BURST_OPTIONS = (
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
    ("grpc.server_max_unrequested_time_in_server", 3600),
)
_SHARING = shared_calls_pb2.DESCRIPTOR.services_by_name["SharedCallService"]
_BRIEF = Lifecycle(stop_seconds=2, max_connection_age=0)


class Server:
    def __init__(
        self, host: str, port: int, health_service: health.aio.HealthServicer, names: list[str], lifecycle: Lifecycle
    ) -> None:
        self.address = join_address(host, port)
        self.http_address: str | None = None  # if the service has an HTTP front too
        self.metrics_address: str | None = None
        self.private_metrics_address: str | None = None  # see Monitor
        self._host = host
        self._health = health_service
        self._health_port = lifecycle.health_port
        self._names = {READINESS, LIVENESS, *names}  # the names that `set_healthy` updates

    async def set_healthy(self, healthy: bool, *names: str) -> None:
        """Sets the health of these services, or else of the whole server."""
        reply = health_pb2.HealthCheckResponse
        for name in self._names.intersection(names or self._names):
            await self._health.set(name, reply.SERVING if healthy else reply.NOT_SERVING)

    async def withdraw(self, *names: str) -> None:
        """Marks the server as not ready, and these services as not serving, whatever `set_healthy` says later."""
        for name in (READINESS, *names):
            self._names.discard(name)
            await self._health.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)

    @asynccontextmanager
    async def probes(self) -> AsyncIterator[None]:
        """Serves health alone on --health-port, if that is set. It has no TLS, since kubelet's probes have none."""
        if self._health_port is None:
            yield
            return
        check_port(self._host, self._health_port, "--health-port")
        plain = grpc.aio.server(options=SERVER_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, plain)
        plain.add_insecure_port(join_address(self._host, self._health_port))
        await plain.start()
        try:
            yield
        finally:
            await plain.stop(None)


@asynccontextmanager
async def listen(
    host: str,
    port: int,
    services: Mapping[ServiceDescriptor, object],
    *,
    monitor: Monitor | None = None,
    lifecycle: Lifecycle = _BRIEF,
    access: Access = OPEN,
    budget: MemoryBudget | None = None,
    siblings: Siblings | None = None,
) -> AsyncIterator[Server]:
    """Opens the port, so enter it only once the services can answer. Port 0 takes any free port."""
    access.check_host(host)
    if siblings is None or siblings.is_first:
        check_port(host, port)
    options = dict(
        [*SERVER_OPTIONS, *_BURST_OPTIONS, *age_options(lifecycle), ("grpc.so_reuseport", int(bool(siblings)))]
    )
    names = [service.full_name for service in services]
    handlers = {service.full_name: method_handlers(service, each, budget) for service, each in services.items()}
    calls = Calls()
    if shared := _shared_handlers(handlers, monitor):
        handlers[_SHARING.full_name] = method_handlers(_SHARING, SharedCalls(shared, calls), budget)
    grpc_server = grpc.aio.server(
        interceptors=[Counted(handlers.keys(), calls), *([monitor] if monitor else []), Gate(access)],
        options=[*options.items()],
    )
    for name, methods in handlers.items():
        # Registering gives each method its own queue of new calls, so a pause does not wait behind a burst of rollouts.
        # Older releases of grpcio ignore it, and need the generic handler.
        grpc_server.add_registered_method_handlers(name, methods)
        grpc_server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, grpc_server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], grpc_server)
    try:
        if tls := access.listening:
            port = grpc_server.add_secure_port(join_address(host, port), grpc_credentials(tls))
        else:
            port = grpc_server.add_insecure_port(join_address(host, port))
    except RuntimeError:
        raise StartupError(f"cannot listen on {join_address(host, port)}: choose another --port") from None

    server = Server(host, port, health_service, names, lifecycle)
    if monitor:
        server.metrics_address, server.private_metrics_address = (
            monitor.metrics_address,
            monitor.private_metrics_address,
        )
    await server.set_healthy(True)
    await grpc_server.start()
    try:
        yield server
    finally:
        await server.withdraw(*names)
        await stop_in_order(grpc_server, calls, lifecycle.stop_seconds)


def _shared_handlers(handlers: Mapping[str, Mapping[str, Any]], monitor: Monitor | None) -> dict[str, Handler]:
    """The handlers of this server's methods whose calls may share a stream. No interceptor sees such a call."""
    shared = {}
    for method in SHARED_METHODS:
        service, _, name = (rpc := f"rolltap.v1.{method}").partition("/")
        if service in handlers:
            run = handlers[service][name].unary_stream
            shared[method] = partial(monitor.watch, rpc, run) if monitor else run
    return shared
