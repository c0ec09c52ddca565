"""Passes the engines' control routes to the router's first process.

A trainer drives one weight update through several requests, on any connections, and one process must see them all.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from rolltap._wire.errors import error
from rolltap.router.fronts.http.dialect import Dialect
from rolltap.serving.auth.access import Role

# These describe one connection, or a body that aiohttp has already decoded.
_NOT_PASSED = frozenset({"connection", "content-length", "content-encoding", "transfer-encoding", "expect", "origin"})
_FORWARDED = "rolltap-forwarded"  # the header with the caller's scheme and address


def with_admin_routes_forwarded(dialect: Dialect, socket: Path) -> Dialect:
    forward = partial(_forward, socket)
    routes = [replace(route, handler=forward) if route.role is Role.ADMIN else route for route in dialect.routes]
    return replace(dialect, routes=routes)


@web.middleware
async def as_first_received(request: web.Request, handler: Handler) -> web.StreamResponse:
    """In the first process, gives a forwarded request its caller's scheme and address back."""
    on_unix_socket = isinstance(request.get_extra_info("sockname"), str)  # only the other processes can connect there
    if on_unix_socket and (forwarded := request.headers.getall(_FORWARDED, ())):
        scheme, _, remote = forwarded[-1].partition(" ")
        request = request.clone(scheme=scheme, remote=remote)
    return await handler(request)


async def _forward(socket: Path, request: web.Request) -> web.Response:
    headers = [(name, value) for name, value in request.headers.items() if name.lower() not in _NOT_PASSED]
    headers.append((_FORWARDED, f"{request.scheme} {request.remote}"))
    body = request.content if request.body_exists else None
    connector, no_timeout = aiohttp.UnixConnector(str(socket)), aiohttp.ClientTimeout(total=None)
    try:
        async with (
            aiohttp.ClientSession("http://localhost", connector=connector, timeout=no_timeout) as session,
            session.request(request.method, request.rel_url, headers=headers, data=body) as reply,
        ):
            kept = [(name, value) for name, value in reply.headers.items() if name.lower() not in _NOT_PASSED]
            return web.Response(status=reply.status, headers=kept, body=await reply.read())
    except aiohttp.ClientError:
        raise error("STOPPING", "the router's first process did not answer", retry_after=1) from None
