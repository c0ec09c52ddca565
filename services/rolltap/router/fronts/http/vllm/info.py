"""vLLM's routes that describe the server."""

from typing import Literal

from aiohttp import web

from rolltap.router.fronts.http.bodies import Json, json_response
from rolltap.router.fronts.http.queries import Query, read_query
from rolltap.router.fronts.http.server_info import VLLM_VERSION, sglang_server_info, vllm_config
from rolltap.router.fronts.http.services import MODEL_SEGMENT, current, served


class _Format(Query):
    config_format: Literal["text", "json"] = "text"


async def server_info(http: web.Request) -> web.Response:
    """SGLang has a route of the same path. The two replies share no key, so this one has both."""
    options, model = await read_query(http, _Format), await current(http)
    config = vllm_config(model)
    own = {"vllm_config": config if options.config_format == "json" else str(config), "vllm_env": {}, "system_env": {}}
    return json_response(sglang_server_info(model) | own)


async def version(http: web.Request) -> web.Response:
    return json_response({"version": VLLM_VERSION})


async def load(http: web.Request) -> web.Response:
    return json_response({"server_load": len((await served(http)).fleet.aborts.calls)})


async def openapi(http: web.Request) -> web.Response:
    """Lists the paths and their methods, without schemas. Trainers look here for the routes that they need."""
    paths: dict[str, Json] = {}
    for route in http.app.router.routes():
        if route.resource and MODEL_SEGMENT not in route.resource.canonical and route.method != "HEAD":
            paths.setdefault(route.resource.canonical, {})[route.method.lower()] = {}
    return json_response({"openapi": "3.1.0", "info": {"title": "rolltap", "version": VLLM_VERSION}, "paths": paths})
