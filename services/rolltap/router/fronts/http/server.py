"""The HTTP server."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rolltap._wire.channels import MAX_REQUEST_BYTES
from rolltap.router.fronts.http.connections import CONNECTIONS, Connections
from rolltap.router.fronts.http.guard import ACCESS, guard
from rolltap.router.fronts.http.miles import sessions
from rolltap.router.fronts.http.monitor import watching
from rolltap.router.fronts.http.openai import chat, completions, responses
from rolltap.router.fronts.http.services import BACKEND, Backend
from rolltap.router.fronts.http.sglang import generate, workers
from rolltap.router.fronts.http.wire import json_response
from rolltap.serving.auth.access import Access
from rolltap.serving.auth.certificates import https_context
from rolltap.serving.monitoring.monitor import Monitor
from rolltap.serving.process.lifecycle import LINGER_SECONDS, Lifecycle
from rolltap.serving.process.startup import check_port, join_address


def _without_request_text(record: logging.LogRecord) -> bool:
    """aiohttp quotes the line of a malformed request that it stopped at, which may hold a token or a prompt."""
    if record.exc_info and isinstance(fault := record.exc_info[1], HttpProcessingError):
        record.msg, record.args, record.exc_info = "refused malformed HTTP (%s)", (type(fault).__name__,), None
    return True


log = logging.getLogger(__name__)
log.addFilter(_without_request_text)


@asynccontextmanager
async def listen_http(
    host: str, port: int, backend: Backend, monitor: Monitor, *, lifecycle: Lifecycle, access: Access
) -> AsyncIterator[str]:
    """Yields the address."""
    app = web.Application(middlewares=[watching(monitor), guard(host, access)], client_max_size=MAX_REQUEST_BYTES)
    app[BACKEND] = backend
    app[ACCESS] = access
    connections = app[CONNECTIONS] = Connections(app, lifecycle)
    app.router.add_get("/health", _health)
    for module in (chat, completions, responses, generate, sessions, workers):
        app.add_routes(module.routes)
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, logger=log, shutdown_timeout=LINGER_SECONDS / 2
    )
    await runner.setup()
    try:
        check_port(host, port, "--http-port")
        tls = access.listening
        await web.TCPSite(runner, host, port, backlog=4096, ssl_context=https_context(tls) if tls else None).start()
        yield join_address(host, runner.addresses[0][1])
    finally:
        await connections.finish(runner)
        await runner.cleanup()


async def _health(http: web.Request) -> web.Response:
    if http.app[CONNECTIONS].stopping:
        return json_response({"status": "stopping"}, 503)
    return json_response({"status": "ok"})
