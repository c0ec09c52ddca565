"""A gRPC server with standard health and reflection."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rolltap._wire.channels import SERVER_OPTIONS
from rolltap.serving.auth.access import OPEN, Access
from rolltap.serving.auth.certificates import grpc_credentials
from rolltap.serving.auth.roles import Gate
from rolltap.serving.monitoring.monitor import Monitor
from rolltap.serving.process.lifecycle import Calls, Lifecycle
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.serving.process.startup import StartupError, check_port, join_address
from rolltap.serving.rpc.handlers import method_handlers
from rolltap.serving.rpc.shutdown import Counted, age_options, stop_in_order

# The health check names for probes. Each gRPC service can also be checked by its own name.
READINESS, LIVENESS = "", "liveness"
# gRPC answers with a bare CANCELLED once 1,000 calls wait for the event loop to accept them, or one has waited for 30
# seconds. With these limits a burst reaches the service, whose own limits refuse calls with OVERLOADED.
_BURST_OPTIONS = (
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
    ("grpc.server_max_unrequested_time_in_server", 3600),
)
_BRIEF = Lifecycle(stop_seconds=2, max_connection_age=0)


class Server:
    def __init__(
        self, host: str, port: int, health_service: health.aio.HealthServicer, names: list[str], lifecycle: Lifecycle
    ) -> None:
        self.address = join_address(host, port)
        self.http_address: str | None = None  # if the service has an HTTP front too
        self.metrics_address: str | None = None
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
) -> AsyncIterator[Server]:
    """Opens the port, so enter it only once the services can answer. Port 0 takes any free port."""
    access.check_host(host)
    check_port(host, port)
    names = [service.full_name for service in services]
    calls = Calls()
    grpc_server = grpc.aio.server(
        interceptors=[Counted(names, calls), *([monitor] if monitor else []), Gate(access)],
        options=[*SERVER_OPTIONS, *_BURST_OPTIONS, *age_options(lifecycle)],
    )
    for service, implementation in services.items():
        handlers = method_handlers(service, implementation, budget)
        # Registering gives each method its own queue of new calls, so a pause does not wait behind a burst of rollouts.
        # Older releases of grpcio ignore it, and need the generic handler.
        grpc_server.add_registered_method_handlers(service.full_name, handlers)
        grpc_server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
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
    server.metrics_address = monitor.metrics_address if monitor else None
    await server.set_healthy(True)
    await grpc_server.start()
    try:
        yield server
    finally:
        await server.withdraw(*names)
        await stop_in_order(grpc_server, calls, lifecycle.stop_seconds)
