"""A gRPC server with standard health and reflection."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rolltap._wire.channels import SERVER_OPTIONS
from rolltap.serving.monitor import Monitor
from rolltap.serving.rpc import service_handler
from rolltap.serving.startup import StartupError, check_port, join_address

# Seconds that calls under way get to finish when a service stops.
STOP_GRACE = 2.0


class Server:
    def __init__(self, address: str, health_service: health.aio.HealthServicer, names: list[str]) -> None:
        self.address = address
        self.http_address: str | None = None  # if the service has an HTTP front too
        self.metrics_address: str | None = None
        self._health = health_service
        self._names = ["", *names]  # "" is the server as a whole

    async def set_healthy(self, healthy: bool) -> None:
        reply = health_pb2.HealthCheckResponse
        for name in self._names:
            await self._health.set(name, reply.SERVING if healthy else reply.NOT_SERVING)


@asynccontextmanager
async def listen(
    host: str, port: int, services: Mapping[ServiceDescriptor, object], *, monitor: Monitor | None = None
) -> AsyncIterator[Server]:
    """Opens the port, so call it only once the services can answer. Port 0 takes any free one."""
    check_port(host, port)
    names = [service.full_name for service in services]
    handlers = [service_handler(service, implementation) for service, implementation in services.items()]
    grpc_server = grpc.aio.server(handlers=handlers, interceptors=[monitor] if monitor else [], options=SERVER_OPTIONS)
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, grpc_server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], grpc_server)
    try:
        port = grpc_server.add_insecure_port(join_address(host, port))
    except RuntimeError:
        raise StartupError(f"cannot listen on {join_address(host, port)}: choose another --port") from None

    server = Server(join_address(host, port), health_service, names)
    server.metrics_address = monitor.metrics_address if monitor else None
    await server.set_healthy(True)
    await grpc_server.start()
    try:
        yield server
    finally:
        await health_service.enter_graceful_shutdown()
        await grpc_server.stop(STOP_GRACE)
