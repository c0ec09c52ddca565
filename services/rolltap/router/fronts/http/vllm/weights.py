"""vLLM's routes for weight updates, applied to a model's whole fleet. Each worker stands for one of vLLM's ranks."""

import base64
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from rolltap._wire.errors import invalid, unsupported
from rolltap.router.control.control import Control
from rolltap.router.fronts.http.bodies import Strict, json_response, read_body
from rolltap.router.fronts.http.dialect import Route
from rolltap.router.fronts.http.errors import vllm_error
from rolltap.router.fronts.http.services import models_at
from rolltap.router.fronts.http.weight_fields import Port, Rank, Shape, VersionFields, refusing, tensor_headers
from rolltap.serving.auth.access import Role
from rolltap.v1.fleet_pb2 import GROUP_KIND_VLLM, WeightsBroadcast, WeightsGroup, WeightsSource

_GROUP = "vLLM"
_NO_CHECKSUMS = "checksums are of vLLM's own tensors: give `check` to /finish_weight_update instead"
_ALIGNMENT = 16  # of each tensor in vLLM's packed buffers


class InitInfo(Strict):
    master_address: str | None = None
    master_port: Port | None = None
    nccl_unique_id_b64: str | None = None
    rank_offset: Rank
    world_size: Rank
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Field(ge=_ALIGNMENT, lt=1 << 40)] = 1 << 30
    # These only tune how vLLM's ranks load what they receive.
    packed_num_buffers: int = 2
    use_load_plan: bool = False
    metadata: list[Any] | None = None


class InitBody(Strict):
    init_info: InitInfo


class StartBody(Strict):
    is_checkpoint_format: bool = True


class UpdateInfo(Strict):
    names: list[str] = Field(default_factory=list)
    dtype_names: list[str] = Field(default_factory=list)
    shapes: list[Shape] = Field(default_factory=list)
    src: Annotated[int, Field(ge=0)] = 0
    packed: bool = False  # only older trainers say this here


class UpdateBody(VersionFields):
    update_info: UpdateInfo | None = None
    # prime-rl's server has these in its place.
    weight_dir: str | None = None
    skip_prefix_cache_reset: bool = False


class FinishBody(VersionFields):
    baseline: dict[str, str] | None = None


class RpcBody(Strict):
    method: str
    args: list[Any] = Field(default_factory=list)
    kwargs: dict[str, Any] = Field(default_factory=dict)
    timeout: float | None = None


async def get_world_size(http: web.Request) -> web.Response:
    return json_response({"world_size": len(_control(http).weights.receivers())})


async def weight_info(http: web.Request) -> web.Response:
    return json_response({"weight_version": await _control(http).weights.version_name()})


async def init_engine(http: web.Request) -> web.Response:
    info = (await read_body(http, InitBody)).init_info
    try:
        nccl_id = base64.b64decode(info.nccl_unique_id_b64 or "", validate=True)
    except ValueError:
        raise invalid("init_info.nccl_unique_id_b64", "must be standard base64") from None
    group = WeightsGroup(name=_GROUP, kind=GROUP_KIND_VLLM, rank=info.rank_offset, size=info.world_size)
    group.host, group.port, group.nccl_id = info.master_address or "", info.master_port or 0, nccl_id
    chunk_bytes = info.packed_buffer_size_bytes // _ALIGNMENT * _ALIGNMENT if info.packed else 0
    await _control(http).broadcasts.join(group, WeightsBroadcast(chunk_bytes=chunk_bytes, alignment=_ALIGNMENT))
    return json_response({"message": "Weight transfer initialized"})


async def shut_down_engine(http: web.Request) -> web.Response:
    await read_body(http, Strict)
    await _control(http).broadcasts.close()
    await _control(http).broadcasts.leave(_GROUP)
    return json_response({"message": "Weight transfer shut down"})


async def start_update(http: web.Request) -> web.Response:
    if not (await read_body(http, StartBody)).is_checkpoint_format:
        raise unsupported("is_checkpoint_format", "tensors must have the names and shapes of the checkpoint")
    await _control(http).broadcasts.begin()
    return json_response({"message": "Weight update started"})


async def update_weights(http: web.Request) -> web.Response:
    body, control = await read_body(http, UpdateBody), _control(http)
    if body.weight_dir and not body.update_info:
        await control.weights.load_folder(body.source(body.weight_dir))
        return json_response({"status": "ok"})
    if body.weight_dir or not (info := body.update_info):
        raise invalid("update_info", "give either this or weight_dir")
    if info.packed:
        raise unsupported("update_info.packed", "vLLM before 0.28 packs tensors in another way: upgrade the trainer's")
    group = control.broadcasts.group(_GROUP)
    if info.src >= group.senders:
        raise invalid("update_info.src", f"must be below the group's rank_offset, which is {group.senders}")
    if tensors := tensor_headers(info.names, info.dtype_names, info.shapes, "update_info.dtype_names"):
        group.last_tensors[info.src] = tensors
    broadcast = WeightsBroadcast(root=info.src, tensors=group.last_tensors.get(info.src))  # none means as last time
    broadcast.MergeFrom(group.packing)
    await control.broadcasts.amend(body.source())
    await control.broadcasts.receive(broadcast)
    return json_response({"message": "Weights updated"})


async def finish_update(http: web.Request) -> web.Response:
    body = await read_body(http, FinishBody)
    if body.baseline is not None:
        raise unsupported("baseline", _NO_CHECKSUMS)
    await _control(http).broadcasts.finish(body.source())
    return json_response({"message": "Weight update finished"})


async def collective_rpc(http: web.Request) -> web.Response:
    """vLLM would call any method of its workers. The router takes only the calls that load a folder."""
    body = await read_body(http, RpcBody)
    if body.method == "reload_weights" and not body.args and list(body.kwargs) == ["weights_path"]:
        folder = body.kwargs["weights_path"]
    elif body.method == "update_weights_from_path" and len(body.args) == 1 and not body.kwargs:
        folder = body.args[0]
    else:
        served = "reload_weights with the keyword weights_path, and update_weights_from_path with a folder"
        raise unsupported("method", f"the router runs no method of a worker; it takes only {served}")
    if not (folder and isinstance(folder, str)):
        raise invalid("kwargs.weights_path" if body.kwargs else "args", "must be a folder")
    reply = await _control(http).weights.load_folder(WeightsSource(folder=folder))
    return json_response({"results": [None] * len(reply.results)})


def _control(http: web.Request) -> Control:
    return models_at(http).resolve().control


ROUTES = [
    Route(method, path, Role.ADMIN, handler, vllm_error)
    for method, path, handler in [
        ("GET", "/get_world_size", get_world_size),
        ("GET", "/weight_info", weight_info),
        ("POST", "/init_weight_transfer_engine", init_engine),
        ("POST", "/shutdown_weight_transfer_engine", shut_down_engine),
        ("POST", "/start_weight_update", start_update),
        ("POST", "/update_weights", update_weights),
        ("POST", "/finish_weight_update", finish_update),
        ("POST", "/collective_rpc", collective_rpc),
        ("POST", "/start_draft_weight_update", refusing("no worker runs a draft model")),
        ("POST", "/weight_checker", refusing(_NO_CHECKSUMS)),
        ("POST", "/init_broadcaster", refusing("prime-rl's broadcast sends pickles: use its filesystem broadcast")),
    ]
]
