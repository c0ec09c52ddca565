"""Builds the UI from its config, and starts and stops it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace

from aiohttp import web
from grpc_health.v1 import health

from rolltap.client import TelemetryClient
from rolltap.serving.http.monitor import watching
from rolltap.serving.http.site import open_site
from rolltap.serving.monitoring.monitor import monitoring
from rolltap.serving.process.supervisor import supervised
from rolltap.serving.server import Server
from rolltap.web.config import UiConfig
from rolltap.web.guard import Guard, add_headers
from rolltap.web.login import LOGIN, Login
from rolltap.web.rendering import HAS_LOGIN
from rolltap.web.routes import ROUTES
from rolltap.web.store import STORE, Store

# The only request with a body is the sign-in form. Its token may have 4,096 characters, and its address 8,190.
_MAX_BODY_BYTES = 64 << 10


@supervised
@asynccontextmanager
async def serve(config: UiConfig) -> AsyncIterator[Server]:
    """Serves until the block ends. It starts whether or not the telemetry service answers."""
    config.access.check_host(config.host)
    async with monitoring("ui", config.host, config.monitoring) as monitor:
        with closing(Store(_client(config), config.telemetry, config.tokens)) as store:
            guard = Guard(config.host, config.access)
            app = web.Application(middlewares=[watching(monitor), guard.check], client_max_size=_MAX_BODY_BYTES)
            app[STORE], app[LOGIN], app[HAS_LOGIN] = store, Login(config.access), config.access.has_token
            app.on_response_prepare.append(add_headers)
            app.add_routes(ROUTES)
            async with open_site(app, config.host, config.port, "--port", config.lifecycle, config.access) as port:
                server = Server(config.host, port, health.aio.HealthServicer(), [], config.lifecycle)
                server.metrics_address = monitor.metrics_address
                await server.set_healthy(True)
                try:
                    yield server
                finally:
                    await server.withdraw()


def _client(config: UiConfig) -> TelemetryClient:
    access = config.access
    tls = access.calling.tls
    if tls and not (access.has_token or access.tls_client_ca):
        # Visitors prove nothing here, so they must not get what the UI's certificate would open.
        tls = replace(tls, cert=None, key=None)
    return TelemetryClient(config.telemetry, token=access.calling.token or "", tls=tls or False, retry_seconds=3)
