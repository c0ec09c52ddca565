"""SGLang's routes for LoRA adapters."""

from collections.abc import Awaitable, Mapping

from aiohttp import web

from rolltap._wire.errors import InvalidRequestError, NotFoundError, error, invalid, unsupported
from rolltap.router.fronts.http.adapter_calls import load_adapter, unload_adapter
from rolltap.router.fronts.http.bodies import Strict, json_response, read_body
from rolltap.router.fronts.http.services import models_at
from rolltap.router.fronts.http.sglang.body import GenerateBody


class _Load(Strict):
    lora_name: str
    lora_path: str
    pinned: bool = False  # an adapter always stays loaded until it is removed


class _Unload(Strict):
    lora_name: str


async def load(http: web.Request) -> web.Response:
    body = await read_body(http, _Load)
    # SGLang refuses a name that is loaded, but prime-rl uses this route to replace its adapter.
    return await _reply(load_adapter(http, body.lora_name, body.lora_path, replace=True))


async def unload(http: web.Request) -> web.Response:
    return await _reply(unload_adapter(http, (await read_body(http, _Unload)).lora_name))


def take_lora_path(http: web.Request, body: GenerateBody) -> str:
    """Returns the adapter that /generate's `lora_path` names, or "", and takes that field out of the body.

    A name that the router does not know stays for a stock SGLang, which may have been launched with that adapter.
    """
    models, extra = models_at(http), body.model_extra or {}
    names = given if isinstance(given := extra.get("lora_path"), list) else [given]
    owners = [owner for name in names if isinstance(name, str) and (owner := models.owner(name))]
    if not owners:
        workers = (worker for fleet in models for worker in fleet.placement.workers)
        if any(names) and not any(worker.engine.kind == "sglang" for worker in workers):
            raise error("NOT_FOUND", f"the router has no adapter {given!r:.128}", field="lora_path")
        return ""
    if any(name != names[0] for name in names):
        raise unsupported("lora_path", "a batch shares one adapter; send a request for each")
    if body.model not in ("", names[0]) and models.find(body.model) is not owners[0]:
        raise invalid("lora_path", f"it is an adapter of {owners[0].name!r}, not of the request's model")
    del extra["lora_path"]
    return str(names[0])


async def _reply(call: Awaitable[Mapping[str, str]]) -> web.Response:
    try:
        return json_response({"success": True, "error_message": "", "loaded_adapters": await call})
    except (InvalidRequestError, NotFoundError) as refusal:
        return json_response({"success": False, "error_message": str(refusal), "loaded_adapters": None}, 400)
