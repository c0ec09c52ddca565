"""SGLang's routes for weight updates, applied to a model's whole fleet. Each worker is one rank."""

from typing import Any, Literal

from aiohttp import web

from rolltap._wire.errors import RolltapError, error, invalid, unsupported
from rolltap.router.fronts.http.bodies import Json, Strict, json_response, read_body
from rolltap.router.fronts.http.dialect import Route
from rolltap.router.fronts.http.errors import plain_error
from rolltap.router.fronts.http.services import caller_of, models_at
from rolltap.router.fronts.http.weight_fields import Port, Rank, Shape, VersionFields, refusing, tensor_headers
from rolltap.router.served import ServedModel
from rolltap.serving.auth.access import Role
from rolltap.serving.options.broadcasts import tensor_sizes
from rolltap.v1.fleet_pb2 import (
    GROUP_KIND_GLOO,
    GROUP_KIND_NCCL,
    PAUSE_MODE_KEEP,
    WeightsBroadcast,
    WeightsGroup,
    WeightsSource,
)


class GroupBody(Strict):
    group_name: str = "weight_update_group"


class InitBody(GroupBody):
    master_address: str
    master_port: Port
    rank_offset: Rank
    world_size: Rank
    backend: Literal["nccl", "gloo"] = "nccl"


class BeginBody(Strict):
    selector: Literal["target", "all"] = "all"  # no worker runs a draft model


class LoadFields(VersionFields):
    abort_all_requests: bool = False
    # An update always empties the prefix cache, and holds no memory afterwards.
    flush_cache: bool = True
    torch_empty_cache: bool = False


class DistributedBody(LoadFields, GroupBody, BeginBody):
    names: list[str]
    dtypes: list[str]
    shapes: list[Shape]
    load_format: Literal["flattened_bucket"] | None = None


class DiskBody(LoadFields):
    model_path: str
    load_format: Literal["auto", "safetensors"] | None = None
    keep_pause: bool = False
    manifest: dict[str, Any] | None = None
    # None of these changes what the weights compute.
    is_async: bool = False
    recapture_cuda_graph: bool = False
    token_step: int = 0


class VersionBody(Strict):
    new_version: str
    abort_all_requests: bool = False  # vLLM has this route too, and aborts nothing


def failure_body(failure: RolltapError, status: int) -> Json:
    return {"success": False, "message": plain_error(failure, status)["error"]}


async def from_disk(http: web.Request) -> web.Response:
    body, model = await read_body(http, DiskBody), _model(http)
    if body.manifest is not None:
        raise unsupported("manifest", "a folder must hold the whole model")
    if not body.model_path:
        raise invalid("model_path", "it is empty")
    source = body.source(body.model_path)
    await _abort_if(body.abort_all_requests, model)
    await model.control.weights.load_folder(source)
    if body.keep_pause:
        await model.control.pauses.pause(PAUSE_MODE_KEEP, caller_of(http), None)
    return _success("Succeeded to update model weights.", num_paused_requests=0)


async def init_group(http: web.Request) -> web.Response:
    body = await read_body(http, InitBody)
    kind = GROUP_KIND_GLOO if body.backend == "gloo" else GROUP_KIND_NCCL
    group = WeightsGroup(name=body.group_name, kind=kind, host=body.master_address, port=body.master_port)
    group.rank, group.size = body.rank_offset, body.world_size
    await _model(http).control.broadcasts.join(group, WeightsBroadcast())
    return _success("The workers have joined the group.")


async def destroy_group(http: web.Request) -> web.Response:
    await _model(http).control.broadcasts.leave((await read_body(http, GroupBody)).group_name)
    return _success("The workers have left the group.")


async def begin_update(http: web.Request) -> web.Response:
    await read_body(http, BeginBody)
    await _model(http).control.broadcasts.begin()
    return _success("Success")


async def from_distributed(http: web.Request) -> web.Response:
    body, model = await read_body(http, DistributedBody), _model(http)
    broadcasts, amendment = model.control.broadcasts, body.source()
    broadcasts.group(body.group_name)
    tensors = tensor_headers(body.names, body.dtypes, body.shapes, "dtypes")
    broadcast = WeightsBroadcast(group=body.group_name, tensors=tensors)
    if body.load_format:
        broadcast.chunk_bytes = sum(tensor_sizes(broadcast))
    if not broadcasts.begun:  # older trainers mark an update's two ends only by pausing and continuing
        if not model.placement.pause.paused:
            raise error("NOT_FOUND", "no update has begun: call /begin_weight_update or /pause_generation first")
        await broadcasts.begin(ends_at_resume=True)
    await _abort_if(body.abort_all_requests, model)
    await broadcasts.amend(amendment)
    await broadcasts.receive(broadcast)
    return _success("The workers have staged the tensors.")


async def end_update(http: web.Request) -> web.Response:
    body = await read_body(http, VersionFields)
    await _model(http).control.broadcasts.finish(body.source())
    return _success("Success")


async def finish_before_resume(model: ServedModel) -> None:
    if model.control.broadcasts.ends_at_resume:
        await model.control.broadcasts.finish(WeightsSource())


async def update_version(http: web.Request) -> web.Response:
    body, model = await read_body(http, VersionBody), _model(http)
    source = VersionFields(weight_version=body.new_version).source()
    await _abort_if(body.abort_all_requests, model)
    if model.control.broadcasts.begun:
        await model.control.broadcasts.amend(source)
    else:
        await model.control.weights.rename(source.version)
    return _success(f"Weight version updated to {body.new_version}", new_version=body.new_version)


async def _abort_if(asked: bool, model: ServedModel) -> None:
    if asked:
        await model.generator.aborts.publish([], "")


def _success(message: str, **more: object) -> web.Response:
    return json_response({"success": True, "message": message, **more})


def _model(http: web.Request) -> ServedModel:
    return models_at(http).resolve()


_NO_PICKLES = refusing("its tensors come as pickles, which could run code: broadcast them, or give a folder")
ROUTES = [
    Route("POST", path, Role.ADMIN, handler, failure_body)
    for path, handler in [
        ("/update_weights_from_disk", from_disk),
        ("/init_weights_update_group", init_group),
        ("/destroy_weights_update_group", destroy_group),
        ("/begin_weight_update", begin_update),
        ("/update_weights_from_distributed", from_distributed),
        ("/end_weight_update", end_update),
        ("/update_weight_version", update_version),
        ("/update_weights_from_tensor", _NO_PICKLES),
        ("/update_weights_from_ipc", _NO_PICKLES),
    ]
]
