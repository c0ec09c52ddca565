"""How a backend takes new weights, and the checks that every backend makes of them."""

from collections.abc import AsyncIterator, Container, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from rolltap._wire.codec.weight_data import Part
from rolltap._wire.errors import invalid
from rolltap.serving.model.checkpoints import FOLDER_FIELD
from rolltap.serving.model.lora import refuse_adapter_folder
from rolltap.serving.model.same_model import TokenizerCheck, check_config
from rolltap.v1.fleet_pb2 import WeightsSource


class NewWeights(Protocol):
    """A whole set of weights that has passed its checks."""

    def swap_in(self, *, keep_old: bool) -> None:
        """Loads them, on the loop's thread. After a call with `keep_old`, a second call goes back to the old weights.

        A RolltapError means that nothing has changed. After any other exception, the model may hold parts of both.
        """

    def close(self) -> None:
        """Frees the weights that are not loaded. It may block."""


class WeightStore(Protocol):
    """The `stage` and `weights` methods of a `Backend`."""

    async def stage(self, source: WeightsSource, parts: AsyncIterator[Part]) -> NewWeights: ...

    def stream(self) -> AsyncIterator[Part]: ...


class Staging(Protocol):
    """Takes an update's tensors one by one. Each method raises RolltapError to refuse the update."""

    def check(self, name: str, shape: Sequence[int]) -> None:
        """Checks a tensor's name and shape, so that a bad tensor is refused before memory is allocated for it."""

    def add(self, name: str, value: Tensor) -> None: ...

    def check_whole(self) -> None: ...


def check_name_and_shape(
    field: str, name: str, shape: Sequence[int], own_shape: Sequence[int] | None, given: Container[str]
) -> None:
    if own_shape is None:
        raise invalid(field, f"the model has no tensor {name!r}")
    if name in given:
        raise invalid(field, f"{name!r} is given twice")
    if list(shape) != list(own_shape):
        raise invalid(field, f"{name!r} has the shape {list(shape)}, and the model's has {list(own_shape)}")


def check_finite(field: str, name: str, value: Tensor) -> None:
    """The extremes show any NaN or infinity, at a small part of the cost of `isfinite`."""
    if value.is_floating_point() and value.numel() and not all(each.isfinite() for each in value.aminmax()):
        raise invalid(field, f"{name!r} has values that are NaN or infinite in {value.dtype}")


def check_folder(folder: str, model_config: Any, tokenizer_check: TokenizerCheck | None) -> None:
    """Checks everything in an update's folder except its tensors."""
    if not Path(folder).is_dir():
        raise invalid(FOLDER_FIELD, f"the worker's host has no folder {folder!r}")
    refuse_adapter_folder(folder)
    check_config(folder, model_config)
    if tokenizer_check:
        tokenizer_check.check(folder)


def some_names(names: Sequence[str]) -> str:
    return repr(names[0]) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
