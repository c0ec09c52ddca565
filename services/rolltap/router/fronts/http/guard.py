"""What a request must pass before its body is read: the checks against web pages, and its route's role."""

import ipaddress
from collections.abc import Mapping

from aiohttp import web
from aiohttp.typedefs import Middleware

from rolltap._wire.errors import RolltapError
from rolltap.router.fronts.http.wire import Handler, error_response, json_response, miles_error, openai_error
from rolltap.serving.auth.access import Access, Role, is_loopback

ACCESS = web.AppKey("access", Access)

# Each route by name, so that a new one is closed until it is listed.
_DECLARED = {
    Role.ANYONE: ["GET /health"],
    Role.CLIENT: [
        "POST /generate",
        "POST /abort_request",  # it asks for more itself if `abort_all` is set
        "POST /v1/completions",
        "POST /v1/chat/completions",
        "POST /v1/responses",
        "GET /v1/models",
        "POST /sessions",
        "GET /sessions/{session}",
        "DELETE /sessions/{session}",
        "POST /sessions/{session}/samples",
        "POST /sessions/{session}/v1/chat/completions",
        "POST /sessions/{session}/v1/responses",
        "GET /sessions/{session}/v1/models",
    ],
    Role.ADMIN: [
        "GET /workers",
        "POST /workers",
        "DELETE /workers/{worker}",
        "POST /add_worker",
        "POST /remove_worker",
        "GET /list_workers",
    ],
}
ROUTE_ROLES: Mapping[str, Role] = {route: role for role, routes in _DECLARED.items() for route in routes}


def guard(host: str, access: Access) -> Middleware:
    # A page's own name can be pointed at 127.0.0.1, and then the browser thinks that it is the same origin. Such a
    # page has neither a token nor a certificate for its name, so with either of them any name is safe.
    addresses_only = is_loopback(host) and not (access.has_token or access.tls_cert)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        name = request.host.lower().rpartition("]")[0][1:] or request.host.lower().partition(":")[0]
        direct = name == "localhost" or _is_address(name)
        if addresses_only and not direct:
            return _refusal(403, "FOREIGN_ORIGIN", "a router on loopback answers only to localhost or an IP address")
        origin = request.headers.get("Origin")
        if origin is not None and not (direct and origin == f"{request.scheme}://{request.host}"):
            return _refusal(403, "FOREIGN_ORIGIN", "requests from web pages are refused")
        if missing := request.match_info.http_exception:
            return _refusal(missing.status, "NOT_FOUND", f"there is no route {request.method} {request.path[:200]}")
        resource = request.match_info.route.resource
        route = f"{'GET' if request.method == 'HEAD' else request.method} {resource.canonical if resource else ''}"
        try:
            access.require(ROUTE_ROLES.get(route), request.headers.get("Authorization"), route)
        except RolltapError as failure:
            return error_response(failure, miles_error if request.path.startswith("/sessions") else openai_error)
        return await handler(request)

    return check


def _refusal(status: int, reason: str, message: str) -> web.Response:
    return json_response(openai_error(RolltapError(message, reason=reason), status), status)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
