"""The HTTP server, and the list of dialects that it mounts."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from aiohttp import web

from rolltap._wire.errors import NotFoundError
from rolltap.router.fronts.http.anthropic.routes import ANTHROPIC
from rolltap.router.fronts.http.bodies import Json, json_response
from rolltap.router.fronts.http.dialect import Dialect, Route
from rolltap.router.fronts.http.errors import openai_error
from rolltap.router.fronts.http.forwarding import as_first_received, with_admin_routes_forwarded
from rolltap.router.fronts.http.guard import GUARD, Guard, Mounted
from rolltap.router.fronts.http.miles.routes import MILES
from rolltap.router.fronts.http.openai.routes import OPENAI
from rolltap.router.fronts.http.services import MODEL_SEGMENT, SERVICES, Services, models_at
from rolltap.router.fronts.http.sglang.routes import SGLANG
from rolltap.router.fronts.http.vllm.routes import VLLM
from rolltap.router.served import ModelFleet
from rolltap.serving.auth.access import Access, Role
from rolltap.serving.http.connections import CONNECTIONS
from rolltap.serving.http.monitor import watching
from rolltap.serving.http.site import open_site
from rolltap.serving.monitoring.monitor import Monitor
from rolltap.serving.process.lifecycle import Lifecycle
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.serving.process.siblings import Siblings
from rolltap.serving.process.startup import join_address


async def _health(http: web.Request) -> web.Response:
    if http.app[CONNECTIONS].stopping:
        return json_response({"status": "stopping"}, 503)
    try:
        models = models_at(http)
    except NotFoundError:  # its message lists the models, and this route takes no token
        return json_response({"status": "no_model"}, 404)
    # A paused model counts as healthy, since a probe that failed would cut off the call to resume.
    return json_response(_model_health(models.default), 200 if any(fleet.can_serve for fleet in models) else 503)


def _model_health(fleet: ModelFleet) -> Json:
    if not fleet.can_serve:
        return {"status": "no_worker", "detail": "no worker can serve; see `rolltap workers`"}
    if (pause := fleet.placement.pause).paused:
        return {"status": "pause_overdue" if pause.overdue else "paused", "paused_seconds": int(pause.seconds)}
    return {"status": "ok"}


# Health is mounted first, so a path that resembles no route gets its error shape.
_HEALTH = Dialect("health", [Route("GET", "/health", Role.ANYONE, _health, openai_error)])
DIALECTS = (_HEALTH, OPENAI, ANTHROPIC, SGLANG, VLLM, MILES)


def _with_model_prefix(dialect: Dialect) -> Dialect:
    """Repeats each route under /models/NAME, so that a client which takes only a base URL can reach any model."""
    prefixed = [replace(route, path=f"/models/{{{MODEL_SEGMENT}}}{route.path}") for route in dialect.routes]
    return replace(dialect, routes=[*dialect.routes, *prefixed])


def mount(app: web.Application, dialects: Sequence[Dialect]) -> Mounted:
    """Adds the dialects' routes to `app`. Raises ValueError if two dialects share a path, or a route is repeated."""
    mounted: dict[web.AbstractRoute, tuple[Dialect, Route]] = {}
    resources: dict[str, tuple[Dialect, web.Resource]] = {}
    for dialect in dialects:
        for route in dialect.routes:
            pattern = re.sub(r"{[^/]*}", "{}", route.path)  # /a/{x} and /a/{y} match the same requests
            if pattern not in resources:
                path = route.path.removesuffix("}") + ":.+}" if route.open_ended else route.path
                resources[pattern] = dialect, app.router.add_resource(path)
            owner, resource = resources[pattern]
            if owner is not dialect:
                raise ValueError(f"the path {route.path} has two owners: the dialects {owner.name} and {dialect.name}")
            if resource.canonical != route.path or any(added.method == route.method for added in resource):
                raise ValueError(f"{route.method} {route.path} clashes with another route of {dialect.name}")
            for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
                mounted[resource.add_route(method, route.handler)] = dialect, route
    return mounted


@asynccontextmanager
async def listen_http(
    host: str,
    port: int,
    services: Services,
    monitor: Monitor,
    budget: MemoryBudget,
    *,
    lifecycle: Lifecycle,
    access: Access,
    siblings: Siblings | None = None,
) -> AsyncIterator[str]:
    """Serves every dialect until the context exits, and yields the address that it listens on."""
    dialects = list(DIALECTS)
    if siblings and not siblings.is_first:
        for engine in (SGLANG, VLLM):
            dialects[dialects.index(engine)] = with_admin_routes_forwarded(engine, siblings.first_socket)
    app = web.Application(middlewares=[watching(monitor)])
    if siblings and siblings.is_first:
        app.middlewares.insert(0, as_first_received)
    app[SERVICES] = services
    guard = app[GUARD] = Guard(mount(app, [*map(_with_model_prefix, dialects)]), host, access, budget)
    app.middlewares.append(guard.check)
    async with open_site(app, host, port, "--http-port", lifecycle, access, siblings) as bound:
        yield join_address(host, bound)
