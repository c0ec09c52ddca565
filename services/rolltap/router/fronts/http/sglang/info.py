"""SGLang's routes that describe the server. vLLM's dialect has /server_info, which the two engines share."""

from aiohttp import web

from rolltap.router.fronts.http.bodies import json_response
from rolltap.router.fronts.http.server_info import sglang_model_info, sglang_server_info
from rolltap.router.fronts.http.services import current, models_at, served


async def model_info(http: web.Request) -> web.Response:
    return json_response(sglang_model_info(await current(http)))


async def server_info(http: web.Request) -> web.Response:
    return json_response(sglang_server_info(await current(http)))


async def health_generate(http: web.Request) -> web.Response:
    """The workers' own health checks stand in for a sampled token."""
    return web.Response(status=200 if models_at(http).default.can_serve else 503)


async def ready(http: web.Request) -> web.Response:
    placement = (await current(http)).placement
    return web.Response(status=200 if placement.can_serve and not placement.pause.paused else 503)


async def loads(http: web.Request) -> web.Response:
    """Counts this replica's work. slime aborts until it reads no request here."""
    placement = (await served(http)).placement
    running = sum(worker.load for worker in placement.workers)
    own = {"dp_rank": 0, "num_running_reqs": running, "num_waiting_reqs": placement.queued_calls}
    return json_response({"loads": [own]})
