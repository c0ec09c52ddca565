"""vLLM's control routes, applied to a model's whole fleet."""

from aiohttp import web

from rolltap.router.fronts.http.bodies import json_response
from rolltap.router.fronts.http.services import served


async def is_paused(http: web.Request) -> web.Response:
    return json_response({"is_paused": (await served(http)).placement.pause.paused})
