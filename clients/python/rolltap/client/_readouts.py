"""The `Readout` option, and its conversion to and from the proto message."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from rolltap._wire.errors import converting, invalid
from rolltap._wire.tensors import Array, from_tensor, to_tensor
from rolltap.v1 import generation_pb2
from rolltap.v1.generation_pb2 import SharedTensor


@dataclass(frozen=True, eq=False)
class Readout:
    """A linear probe: `weight @ row + bias` for each output token, from the hook's row in the pass that chose it.

    Attributes:
        name: Its key in `Rollout.readouts`.
        hook: A place in the model, as in `Capture`.
        layer: None for a hook that belongs to no layer, or whose name has its layer.
        weight: [width] gives a readout of [T], and [m, width] one of [T, m]. NumPy, torch or lists.
        bias: One number, or one for each of the m outputs.
    """

    name: str
    hook: str
    layer: int | None = None
    _: KW_ONLY
    weight: Any
    bias: Any = 0.0


def readout_messages(readouts: Iterable[Readout | str] | Readout | str) -> list[generation_pb2.Readout]:
    with converting("outputs.readouts"):
        listed = [readouts] if isinstance(readouts, Readout | str) else list(readouts)
    return [_message(readout, f"outputs.readouts[{index}]") for index, readout in enumerate(listed)]


def _message(readout: Readout | str, field: str) -> generation_pb2.Readout:
    if not isinstance(readout, Readout | str):
        raise invalid(field, f'must be a Readout or "entropy", not {type(readout).__name__}')
    with converting(f"{field}.name"):
        message = generation_pb2.Readout(name=readout if isinstance(readout, str) else readout.name)
    if isinstance(readout, Readout):
        with converting(f"{field}.probe.hook"):
            message.probe.hook = readout.hook
        if readout.layer is not None:
            with converting(f"{field}.probe.layer"):
                message.probe.layer = readout.layer
        message.probe.weight.CopyFrom(shared_tensor(readout.weight, f"{field}.probe.weight"))
        if readout.bias is not None:
            message.probe.bias.extend(float32_array(readout.bias, f"{field}.probe.bias").ravel().tolist())
    return message


def shared_tensor(values: Any, field: str) -> SharedTensor:
    return SharedTensor(tensor=to_tensor(float32_array(values, field)))


def read_shared(array: SharedTensor) -> Array | None:
    return from_tensor(array.tensor).copy() if array.tensor.data else None


def float32_array(values: Any, field: str) -> Array:
    """Takes NumPy, lists, or torch on any device. A value too large for float32 becomes inf, which is refused later."""
    with converting(field), np.errstate(over="ignore"):
        if values is None:
            raise TypeError("it is required")
        if hasattr(values, "detach"):
            values = values.detach().float().cpu()
        return np.asarray(values).astype(np.float32, casting="same_kind", copy=False)
