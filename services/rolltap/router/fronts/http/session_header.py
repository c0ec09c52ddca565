"""Lets the header X-Session-ID stand for a path's prefix /sessions/ID, for agents whose base URL is fixed."""

from collections.abc import Iterable

from aiohttp import web

from rolltap._wire.errors import invalid
from rolltap.router.fronts.http.dialect import Route
from rolltap.router.fronts.http.services import SERVICES

SESSION_HEADER = "X-Session-ID"
_PREFIX = "/sessions/{session}"


def named_session(http: web.Request) -> str | None:
    """The header's value, or None if there is no such header or the router ignores it."""
    named = set(http.headers.getall(SESSION_HEADER, ()))
    if not named or http.app[SERVICES].catalog.models.default.config.ignore_session_header:
        return None
    if len(named) > 1 or "" in named:
        raise invalid(SESSION_HEADER, "it must name one session")
    return named.pop()


class SessionHeader:
    """A route takes the header if the same route exists under the prefix.

    Other routes ignore it, because trainers' clients send that header to the token routes as a hint for routing. So
    does a route under the prefix: the agent may have a session id of its own.
    """

    def __init__(self, routes: Iterable[Route]) -> None:
        self._paths = {route.path.replace(_PREFIX, "") for route in routes if _PREFIX in route.path}

    def apply(self, request: web.Request, route: Route) -> None:
        """Puts the header's session in `match_info`, so that no handler can tell the two ways apart."""
        if route.path in self._paths and (session_id := named_session(request)):
            request.match_info["session"] = session_id
