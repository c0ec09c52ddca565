"""SGLang's routes for pauses, the cache and memory, applied to a model's whole fleet."""

from typing import Literal

import pydantic
from aiohttp import web

from rolltap._wire.errors import RolltapError, unsupported
from rolltap.router.control.worker_calls import some_succeeded
from rolltap.router.fronts.http.bodies import Strict, json_response, read_body
from rolltap.router.fronts.http.queries import Query, read_query
from rolltap.router.fronts.http.services import caller_of, served
from rolltap.router.fronts.http.sglang.weights import finish_before_resume
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP


class _Pause(Strict):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class _Continue(Strict):
    torch_empty_cache: bool = True  # it changes no result


class _Flush(Query):
    timeout: float = pydantic.Field(0, ge=0)  # how long SGLang waits to be idle, which a flush here does not need


class _Memory(Strict):
    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] = pydantic.Field(default_factory=list)

    @property
    def has_cache(self) -> bool:
        return not self.tags or "kv_cache" in self.tags


async def pause_generation(http: web.Request) -> web.Response:
    mode = PAUSE_MODE_ABORT if (await read_body(http, _Pause)).mode == "abort" else PAUSE_MODE_KEEP
    await (await served(http)).control.pauses.pause(mode, caller_of(http), None)
    return json_response({"message": "Generation paused successfully.", "status": "ok"})


async def continue_generation(http: web.Request) -> web.Response:
    await read_body(http, _Continue)
    model = await served(http)
    await finish_before_resume(model)
    some_succeeded(await model.control.pauses.resume())
    return json_response({"message": "Generation continued successfully.", "status": "ok"})


async def flush_cache(http: web.Request) -> web.Response:
    if http.headers.get("Sec-Fetch-Site", "none") != "none":  # a page's GET, as for an image, has no Origin header
        raise RolltapError("requests from web pages are refused", reason="FOREIGN_ORIGIN")
    await read_query(http, _Flush)
    some_succeeded(await (await served(http)).control.pauses.flush_cache())
    return web.Response(text="Cache flushed.\n")


async def release_memory_occupation(http: web.Request) -> web.Response:
    if not (await read_body(http, _Memory)).has_cache:
        raise unsupported("tags", 'the fleet sleeps and wakes with its KV cache, so include "kv_cache"')
    await (await served(http)).control.sleeps.sleep(PAUSE_MODE_KEEP, caller_of(http), None)
    return json_response(None)


async def resume_memory_occupation(http: web.Request) -> web.Response:
    """The fleet wakes with the KV cache, since an update needs no wake."""
    if (await read_body(http, _Memory)).has_cache:
        await (await served(http)).control.sleeps.wake()
    return json_response(None)
