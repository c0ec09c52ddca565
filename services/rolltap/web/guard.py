"""Checks a request's origin and cookie, limits the pages under way, and turns failures into pages."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from rolltap.client import RolltapError
from rolltap.serving.auth.access import Access
from rolltap.serving.http.hosts import is_direct, needs_direct_host
from rolltap.web import login
from rolltap.web.problems import Problem, explain
from rolltap.web.rendering import render
from rolltap.web.store import STORE

log = logging.getLogger(__name__)

MAX_PAGES_AT_ONCE = 64

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    # Rollouts stay out of the browser's cache on disk. Assets are cached, and checked at each use.
    response.headers["Cache-Control"] = "no-cache" if request.path.startswith("/assets/") else "no-store"


class Guard:
    def __init__(self, host: str, access: Access) -> None:
        self._addresses_only = needs_direct_host(host, access)
        self._under_way = 0

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._check_origin(request)
            resource = request.match_info.route.resource
            if resource and resource.canonical in ("/health", "/login", "/logout", "/assets", "/assets/page"):
                return await handler(request)
            if not request.app[login.LOGIN].admits(request):
                if request.path.endswith(".json"):
                    raise Problem(401, "You are signed out", "Reload the page, and sign in.")
                return login.form(request, request.raw_path)
            return await self._counted(request, handler)
        except Problem as raised:
            problem = raised
        except RolltapError as failure:
            problem = explain(failure, request.app[STORE].address)
        except web.HTTPException as refusal:
            problem = Problem(refusal.status, refusal.reason, "Check the address, or start from the list of runs.")
        except Exception as failure:
            log.exception("a page failed")
            problem = Problem(500, f"The page failed with {type(failure).__name__}", "See the log of `rolltap ui`.")
        if request.path.endswith(".json"):
            return web.json_response({"title": problem.title, "advice": problem.advice}, status=problem.status)
        return render(request, "problem", problem.status, problem=problem)

    async def _counted(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._under_way >= MAX_PAGES_AT_ONCE:
            raise Problem(503, "The UI is busy", f"It makes at most {MAX_PAGES_AT_ONCE} pages at once. Try again.")
        self._under_way += 1
        try:
            return await handler(request)
        finally:
            self._under_way -= 1

    def _check_origin(self, request: web.Request) -> None:
        if self._addresses_only and not is_direct(request):
            advice = (
                "Without a token, the UI answers only to localhost or an IP address. Use one, or set ROLLTAP_TOKEN."
            )
            raise Problem(403, "This host name is refused", advice)
        # Another site may link to a page. It may not post a form, or load a page itself and time the answer.
        if site := request.headers.get("Sec-Fetch-Site"):
            followed = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
            foreign = site not in ("same-origin", "none") and not followed
        else:  # browsers send that header only over HTTPS and to loopback
            origin = request.headers.get("Origin")
            foreign = origin is not None and origin.partition("://")[2] != request.host
        if foreign:
            raise Problem(403, "Requests from other sites are refused", "Open the UI at its own address.")
