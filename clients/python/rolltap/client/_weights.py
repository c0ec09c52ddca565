"""Turns a trainer's weights, and its check of them, into the parts of an update."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.codec.weight_data import WeightData
from rolltap._wire.tensors import Array, to_tensor
from rolltap.client._adapters import as_adapter
from rolltap.client._options import set_fields
from rolltap.client._tensors import Tensors, flat_bytes
from rolltap.client._transport import Uploaded
from rolltap.v1 import fleet_pb2 as pb

Weights: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class WeightCheck:
    """The trainer's own logprobs on the new weights. Each worker must reproduce them before it serves those weights."""

    token_ids: Any
    """One sequence of 2 to 4,096 tokens: a list, a NumPy array or a torch tensor."""
    logprobs: Any
    """The logprobs of `token_ids[1:]`, at temperature 1."""
    tolerance: float | None = None
    """The largest mean absolute difference that passes, in nats. None means 0.1."""


def read_update(
    weights: Weights, version: str, check: WeightCheck | None, model: str | None = None, adapter: str | None = None
) -> tuple[pb.WeightsSource, Tensors | None]:
    """Checks the arguments. It returns no tensors for a folder."""
    source = set_fields(pb.WeightsSource(), version=version, model=model, adapter=adapter)
    if adapter == "":
        raise errors.invalid("adapter", "it is empty")
    if given := as_adapter(weights):
        if not adapter:
            raise errors.invalid("adapter", "the weights are a LoRA adapter: give it a name")
        source.adapter_config, weights = given.config_text, given.tensors
    elif adapter and not isinstance(weights, str | bytes | os.PathLike):
        kinds = "a PEFT folder, a PEFT model or AdapterWeights"
        raise errors.invalid("weights", f"an adapter must be {kinds}, not {type(weights).__name__}")
    if check is not None:
        source.check.CopyFrom(_check_message(check))
    if isinstance(weights, str | bytes | os.PathLike):
        with errors.converting("weights"):
            source.folder = os.fsdecode(weights)
        if not source.folder:
            raise errors.invalid("weights", "it is empty")
        return source, None
    if not isinstance(weights, Iterable):
        kinds = "a folder, a state_dict or an iterable of (name, tensor)"
        raise errors.invalid("weights", f"must be {kinds}, not {type(weights).__name__}")
    return source, Tensors(weights)


def stream_requests(source: pb.WeightsSource, tensors: Tensors | None) -> Iterator[Uploaded]:
    """The requests of an UpdateWeights call. Each tensor is taken only when the previous one has been sent."""
    yield pb.UpdateWeightsRequest(part=pb.WeightsPart(source=source))
    if tensors is None:
        return
    for header, tensor in tensors:
        yield pb.UpdateWeightsRequest(part=pb.WeightsPart(tensor=header))
        yield from _data_requests(flat_bytes(tensor))
        del tensor  # before the next is gathered
    yield pb.UpdateWeightsRequest(part=pb.WeightsPart(end=True))


def _data_requests(data: Any) -> Iterator[bytes]:
    """A tensor on a GPU comes to the host a piece at a time."""
    for start in range(0, len(data), MAX_REPLY_BYTES):
        piece = data[start : start + MAX_REPLY_BYTES]
        yield WeightData((piece.cpu().numpy() if hasattr(piece, "detach") else piece).data).message()


def _check_message(check: WeightCheck) -> pb.WeightCheck:
    if not isinstance(check, WeightCheck):
        raise errors.invalid("check", f"must be a WeightCheck, not {type(check).__name__}")
    token_ids, logprobs = _vector(check.token_ids, "check.token_ids"), _vector(check.logprobs, "check.logprobs")
    if token_ids.dtype.kind not in "iu" or (token_ids != token_ids.astype(np.int32)).any():
        raise errors.invalid("check.token_ids", "must be integers that fit int32")
    with errors.converting("check.logprobs"):
        message = pb.WeightCheck(
            token_ids=to_tensor(token_ids.astype(np.int32)), logprobs=to_tensor(logprobs.astype(np.float32))
        )
    if check.tolerance is not None:
        with errors.converting("check.tolerance"):
            message.tolerance = check.tolerance
    return message


def _vector(values: Any, field: str) -> Array:
    with errors.converting(field):
        array = np.array(values.tolist() if hasattr(values, "detach") else values)
    if array.ndim != 1:
        raise errors.invalid(field, f"must have one axis, not the shape {list(array.shape)}")
    return array
