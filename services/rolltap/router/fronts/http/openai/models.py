"""OpenAI's /v1/models, also under a session."""

from aiohttp import web

from rolltap._wire.errors import error
from rolltap.router.fronts.http.bodies import Json, json_response
from rolltap.router.fronts.http.services import models_at, served
from rolltap.router.served import ModelFleet


async def list_models(http: web.Request) -> web.Response:
    fleets = [(await served(http)).fleet] if "session" in http.match_info else models_at(http)
    data = [_entry(fleet, adapter) for fleet in fleets for adapter in ("", *fleet.placement.adapters.loaded)]
    return json_response({"object": "list", "data": data})


async def get_model(http: web.Request) -> web.Response:
    """Describes the model that would answer a request with this name."""
    model = await served(http, http.match_info["name"])
    if model.adapter and model.adapter not in model.placement.adapters.loaded:
        raise error("NOT_FOUND", f"the adapter {model.adapter!r} is not loaded", field="model")
    return json_response(_entry(model.fleet, model.adapter))


def _entry(fleet: ModelFleet, adapter: str) -> Json:
    return {
        "id": adapter or fleet.name,
        "object": "model",
        "created": 0,
        "owned_by": "rolltap",
        "max_model_len": fleet.members.model.context_length or None,
        **({"parent": fleet.name} if adapter else {}),
    }
