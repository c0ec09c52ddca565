"""vLLM's routes for LoRA adapters."""

from aiohttp import web

from rolltap._wire.errors import unsupported
from rolltap.router.fronts.http.adapter_calls import load_adapter, unload_adapter
from rolltap.router.fronts.http.bodies import Strict, read_body


class _Load(Strict):
    lora_name: str
    lora_path: str
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


class _Unload(Strict):
    lora_name: str
    lora_int_id: int | None = None  # vLLM too finds the adapter by its name alone


async def load(http: web.Request) -> web.Response:
    body = await read_body(http, _Load)
    if body.is_3d_lora_weight:
        raise unsupported("is_3d_lora_weight", "an adapter cannot change a model's experts")
    await load_adapter(http, body.lora_name, body.lora_path, replace=body.load_inplace)
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def unload(http: web.Request) -> web.Response:
    body = await read_body(http, _Unload)
    await unload_adapter(http, body.lora_name)
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
