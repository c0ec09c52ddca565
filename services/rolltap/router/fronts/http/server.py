"""The HTTP server, and its guard against web pages."""

import ipaddress
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from rolltap._wire.channels import MAX_REQUEST_BYTES
from rolltap._wire.errors import RolltapError
from rolltap.router.fronts.http import chat, completions, generate, miles, responses, workers
from rolltap.router.fronts.http.backend import BACKEND, Backend
from rolltap.router.fronts.http.connections import CONNECTIONS, Connections
from rolltap.router.fronts.http.wire import Handler, json_response, openai_error
from rolltap.serving.lifecycle import LINGER_SECONDS, Lifecycle
from rolltap.serving.startup import check_port, join_address


@asynccontextmanager
async def listen_http(host: str, port: int, backend: Backend, *, lifecycle: Lifecycle) -> AsyncIterator[str]:
    """Yields the address."""
    local = host == "localhost" or (_is_address(host) and ipaddress.ip_address(host).is_loopback)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        # A page's own name can be pointed at 127.0.0.1, and then the browser thinks that it is the same origin.
        name = request.host.lower().rpartition("]")[0][1:] or request.host.lower().partition(":")[0]
        direct = name == "localhost" or _is_address(name)
        if local and not direct:
            return _refusal(403, "FOREIGN_ORIGIN", "a router on loopback answers only to localhost or an IP address")
        if "Origin" in request.headers and not (direct and request.headers["Origin"] == f"http://{request.host}"):
            return _refusal(403, "FOREIGN_ORIGIN", "requests from web pages are refused")
        try:
            return await handler(request)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as missing:
            return _refusal(missing.status, "NOT_FOUND", f"there is no route {request.method} {request.path[:200]}")

    app = web.Application(middlewares=[guard], client_max_size=MAX_REQUEST_BYTES)
    app[BACKEND] = backend
    connections = app[CONNECTIONS] = Connections(app, lifecycle)
    app.router.add_get("/health", _health)
    for module in (chat, completions, responses, generate, miles, workers):
        app.add_routes(module.routes)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=LINGER_SECONDS / 2)
    await runner.setup()
    try:
        check_port(host, port, "--http-port")
        await web.TCPSite(runner, host, port, backlog=4096).start()
        yield join_address(host, runner.addresses[0][1])
    finally:
        await connections.finish(runner)
        await runner.cleanup()


async def _health(http: web.Request) -> web.Response:
    if http.app[CONNECTIONS].stopping:
        return json_response({"status": "stopping"}, 503)
    return json_response({"status": "ok"})


def _refusal(status: int, reason: str, message: str) -> web.Response:
    return json_response(openai_error(RolltapError(message, reason=reason), status), status)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
