"""Checks the messages of a broadcast of weights, for both the router and the worker."""

import math

from rolltap._wire.errors import invalid
from rolltap._wire.tensors import DTYPES, is_possible_shape
from rolltap.v1.fleet_pb2 import GROUP_KIND_VLLM, WeightsBroadcast, WeightsGroup, WeightsSource

MAX_GROUPS = 64  # a trainer makes one for each of its pipeline stages
_MAX_NAME_BYTES = 255
_MAX_CHUNKS = 1 << 20
_NCCL_ID_BYTES = 128


def check_group(group: WeightsGroup) -> None:
    if not group.kind:
        raise invalid("group.kind", "must be set")
    for field in ("name", "host"):
        if len(getattr(group, field).encode()) > _MAX_NAME_BYTES:
            raise invalid(f"group.{field}", f"must be at most {_MAX_NAME_BYTES} bytes")
    if group.nccl_id:
        if group.kind != GROUP_KIND_VLLM or len(group.nccl_id) != _NCCL_ID_BYTES or group.host or group.port:
            raise invalid("group.nccl_id", f"must be {_NCCL_ID_BYTES} bytes, for a vLLM group with no host or port")
    elif not (group.host and 0 < group.port < 1 << 16):
        raise invalid("group", "needs the host and the port of the trainer's store")


def tensor_sizes(broadcast: WeightsBroadcast) -> list[int]:
    """The bytes of each tensor. It refuses a broadcast whose layout cannot be worked out."""
    sizes = []
    for tensor in broadcast.tensors:
        if tensor.dtype not in DTYPES or not is_possible_shape(tensor.shape):
            raise invalid("part.broadcast.tensors", f"{tensor.name[:200]!r} has no dtype, or an impossible shape")
        sizes.append(math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize)
    if chunk := broadcast.chunk_bytes:
        if chunk % (broadcast.alignment or 1):
            raise invalid("part.broadcast.chunk_bytes", "must be a multiple of the alignment")
        if sum(sizes) // chunk > _MAX_CHUNKS:
            raise invalid("part.broadcast.chunk_bytes", f"it would cut the tensors into over {_MAX_CHUNKS} chunks")
    return sizes


def amend(source: WeightsSource, amendment: WeightsSource) -> None:
    if others := [field.name for field, _ in amendment.ListFields() if field.name not in ("version", "check")]:
        raise invalid(f"part.amendment.{others[0]}", "only the version and the check can be amended")
    source.version = amendment.version or source.version
    if amendment.HasField("check"):
        source.check.CopyFrom(amendment.check)
