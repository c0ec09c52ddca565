"""What the engines' routes for LoRA adapters do on the router: they act on a model's whole fleet."""

from collections.abc import Mapping

from aiohttp import web

from rolltap._wire.errors import error, invalid
from rolltap.router.control.upload import no_tensors
from rolltap.router.fronts.http.services import SERVICES, models_at
from rolltap.serving.model.lora import check_adapter_name
from rolltap.v1.fleet_pb2 import WeightsSource


async def load_adapter(http: web.Request, name: str, folder: str, *, replace: bool) -> Mapping[str, str]:
    """The name is also the version, since these routes give none. Returns the folder of each loaded adapter."""
    check_adapter_name(name, "lora_name")
    if not folder:
        raise invalid("lora_path", "it is empty")
    # An adapter's name is unique on the whole router, also when the path limits the call to one model.
    model = http.app[SERVICES].catalog.models.for_update(models_at(http).default.config.model_name or "", name)
    if name in await model.control.adapters.folders() and not replace:
        raise invalid("lora_name", f"the adapter {name!r} is loaded already")
    await model.control.weights.update(WeightsSource(version=name, adapter=name, folder=folder), no_tensors())
    return await model.control.adapters.folders()


async def unload_adapter(http: web.Request, name: str) -> Mapping[str, str]:
    """Returns the folder of each adapter that is still loaded."""
    adapters = models_at(http).with_adapter(name).control.adapters
    if name not in await adapters.folders():
        raise error("NOT_FOUND", f"no adapter {name[:128]!r} is loaded", field="lora_name")
    await adapters.remove(name)
    return await adapters.folders()
