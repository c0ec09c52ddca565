"""Checks a request's origin and token before its body is read, meters its memory, and shapes its errors."""

from collections.abc import Mapping

from aiohttp import web
from aiohttp.typedefs import Handler

from rolltap._wire.errors import RolltapError, error
from rolltap.router.fronts.http.dialect import Dialect, Route
from rolltap.router.fronts.http.errors import error_response, explain
from rolltap.router.fronts.http.session_header import SessionHeader
from rolltap.serving.auth.access import Access, Role
from rolltap.serving.http.hosts import is_direct, needs_direct_host
from rolltap.serving.process.call_memory import metered
from rolltap.serving.process.callers import caller
from rolltap.serving.process.memory_budget import MemoryBudget

# For each route in aiohttp's router, the dialect and the route that it was made from, in the order of mounting.
Mounted = Mapping[web.AbstractRoute, tuple[Dialect, Route]]


class Guard:
    def __init__(self, mounted: Mounted, host: str, access: Access, budget: MemoryBudget) -> None:
        self._budget = budget
        self._mounted = mounted
        self._access = access
        self._session_header = SessionHeader(route for _, route in mounted.values())
        self._addresses_only = needs_direct_host(host, access)

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        _, route = self._mounted.get(request.match_info.route) or (None, self._nearest_route(request))
        try:
            self._check_origin(request)
            if missing := request.match_info.http_exception:
                return _no_route(request, missing, route)
            self.require(request, route.role, f"{route.method} {route.path}")
            self._session_header.apply(request, route)
            caller.set(request.remote or "")
            async with metered(self._budget):
                return await handler(request)
        except Exception as raised:
            return error_response(*explain(raised), route.error_shape)

    def require(self, request: web.Request, role: Role, what: str) -> None:
        """Raises unless the request's token grants `role`. A handler calls this if a field needs a higher role."""
        if (found := self._mounted.get(request.match_info.route)) is None:
            raise error("PERMISSION_DENIED", "this route belongs to no dialect, so nobody may call it")
        token = found[0].find_token(request.headers)
        self._access.require(role, None if token is None else f"Bearer {token}", what)

    def _check_origin(self, request: web.Request) -> None:
        direct = is_direct(request)
        if self._addresses_only and not direct:
            problem = "a router on loopback answers only to localhost or an IP address"
            raise RolltapError(problem, reason="FOREIGN_ORIGIN")
        origin = request.headers.get("Origin")
        if origin is not None and not (direct and origin == f"{request.scheme}://{request.host}"):
            raise RolltapError("requests from web pages are refused", reason="FOREIGN_ORIGIN")

    def _nearest_route(self, request: web.Request) -> Route:
        """Returns the route whose error shape a request gets if it matches no route.

        That is the route that shares the most leading path segments with the request, such as the same path with
        another method. In a tie, a route whose whole path matches wins, and then the route that was mounted first.
        """
        asked = request.rel_url.raw_path.split("/")

        def closeness(route: Route) -> tuple[int, bool]:
            segments, shared = route.path.split("/"), 0
            for own, given in zip(segments, asked, strict=False):
                if own != given and not own.startswith("{"):
                    break
                shared += 1
            return shared, shared == len(segments)

        return max((route for _, route in self._mounted.values()), key=closeness)


GUARD = web.AppKey("guard", Guard)


def _no_route(request: web.Request, missing: web.HTTPException, nearest: Route) -> web.Response:
    """A 404, or a 405 with the methods that the path does take."""
    failure = error("NOT_FOUND", f"there is no route {request.method} {request.path[:200]}")
    response = error_response(failure, missing.status, nearest.error_shape)
    if allowed := missing.headers.get("Allow"):
        response.headers["Allow"] = allowed
    return response
