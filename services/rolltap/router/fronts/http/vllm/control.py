"""vLLM's routes for pauses, caches, sleep and aborts, applied to a model's whole fleet."""

from typing import Literal

import pydantic
from aiohttp import web

from rolltap._wire.errors import from_message
from rolltap.router.control.worker_calls import some_succeeded
from rolltap.router.fronts.http.bodies import Strict, json_response, read_body
from rolltap.router.fronts.http.queries import Query, read_query
from rolltap.router.fronts.http.services import caller_of, current, models_at, request_key, served
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PAUSE_MODE_WAIT

_MODES = {"abort": PAUSE_MODE_ABORT, "wait": PAUSE_MODE_WAIT, "keep": PAUSE_MODE_KEEP}
_Mode = Literal["abort", "wait", "keep"]
_Tags = list[Literal["weights", "kv_cache", "scheduling"]]


class _Pause(Query):
    mode: _Mode = "abort"
    clear_cache: bool = True


class _Reset(Query):
    """A flush always does what both ask for."""

    reset_running_requests: bool = False
    reset_external: bool = False


class _Release(Query):
    reset_connector: bool = True  # a sleep always empties the whole cache


class _Sleep(_Release):
    level: int = pydantic.Field(1, ge=0, le=2)
    mode: _Mode = "abort"
    tags: _Tags = pydantic.Field(default_factory=list)  # SkyRL sends them, and vLLM frees everything all the same


class _Wake(Query):
    tags: _Tags = pydantic.Field(default_factory=list)


class _Abort(Strict):
    request_ids: list[str] = pydantic.Field(default_factory=list)


async def pause(http: web.Request) -> web.Response:
    options, pauses = await read_query(http, _Pause), (await served(http)).control.pauses
    await pauses.pause(_MODES[options.mode], caller_of(http), None)
    if options.clear_cache:
        some_succeeded(await pauses.flush_cache())
    return json_response({"status": "paused"})


async def resume(http: web.Request) -> web.Response:
    await read_query(http, Query)
    some_succeeded(await (await served(http)).control.pauses.resume())
    return json_response({"status": "resumed"})


async def is_paused(http: web.Request) -> web.Response:
    return json_response({"is_paused": (await current(http)).placement.pause.paused})


async def reset_prefix_cache(http: web.Request) -> web.Response:
    await read_query(http, _Reset)
    results = some_succeeded(await (await served(http)).control.pauses.flush_cache())
    # A worker that is down serves no prefix, and a caller that sees a failure tries again.
    reasons = {from_message(result.error).reason for result in results if result.HasField("error")}
    return json_response({"success": reasons <= {"WORKER_LOST"}})


async def reset_media_cache(http: web.Request) -> web.Response:
    """The router takes no images or sound, so these caches are always empty."""
    await read_query(http, Query)
    return web.Response()


async def sleep(http: web.Request) -> web.Response:
    """Level 2 would discard the weights. It keeps them in host memory here, as level 1 does."""
    options, control = await read_query(http, _Sleep), (await served(http)).control
    stop = control.sleeps.sleep if options.level else control.pauses.pause
    await stop(_MODES[options.mode], caller_of(http), None)
    return json_response({"status": "sleeping", "level": options.level})


async def release_kv_cache_memory(http: web.Request) -> web.Response:
    await read_query(http, _Release)
    await (await served(http)).control.sleeps.sleep(PAUSE_MODE_KEEP, caller_of(http), None)
    return json_response({"status": "kv_cache_released"})


async def wake_up(http: web.Request) -> web.Response:
    """The fleet wakes with the KV cache, since an update needs no wake. As in vLLM, a whole wake also ends a pause."""
    tags, model = (await read_query(http, _Wake)).tags, await current(http)
    if not tags or "kv_cache" in tags:
        await model.control.sleeps.wake()
    if not (asleep := model.placement.pause.asleep):
        some_succeeded(await model.control.pauses.resume())
    return json_response({"status": "sleeping" if asleep else "awake", "tags": tags or None})


async def is_sleeping(http: web.Request) -> web.Response:
    """vLLM counts a pause as the sleep of level 0."""
    return json_response({"is_sleeping": (await current(http)).placement.pause.paused})


async def abort_requests(http: web.Request) -> web.Response:
    ids, models = (await read_body(http, _Abort)).request_ids, models_at(http)
    count = len(ids or models.default.aborts.calls)
    if ids:
        await models.abort(ids, request_key(http))
    else:
        await models.default.aborts.publish([], request_key(http))
    return json_response({"status": "aborted", "aborted": count})
