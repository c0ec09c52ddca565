"""An edit as a forward pass needs it: one site, a window of positions, and the arithmetic on its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rolltap._wire import edits, hooks
from rolltap._wire.hooks import Site
from rolltap._wire.shared_tensors import NO_ARRAYS, SharedArray, SharedArrays, array_of
from rolltap.tap._device_arrays import DeviceArrays
from rolltap.v1.generation_pb2 import Edit
from rolltap.v1.worker_pb2 import Hook


@dataclass(frozen=True, slots=True)
class Change:
    """What happens to a row: "steer" adds scale * array, and "project" removes its component along the array."""

    kind: Literal["steer", "project", "zero"]
    array: SharedArray | None = None  # [width]
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class RowEdit:
    site: Site
    change: Change
    window: range  # positions over prompt and output; never empty


def row_edits(
    messages: Sequence[Edit], edit_hooks: Sequence[Hook], prompt_length: int, kept: SharedArrays = NO_ARRAYS
) -> tuple[RowEdit, ...]:
    """Resolves checked edits, in order, with one entry for each layer. It leaves out those whose window is empty."""
    found: list[RowEdit] = []
    for edit, sites in zip(messages, edits.sites(messages, edit_hooks), strict=True):
        if window := hooks.window(edit, prompt_length):
            change = _change(edit, kept)
            found += (RowEdit(site, change, window) for site in sites)
    return tuple(found)


def _change(edit: Edit, kept: SharedArrays) -> Change:
    if edit.HasField("steer"):
        return Change("steer", array_of(edit.steer.vector, kept), edits.scale_of(edit))
    if edit.ablate.HasField("direction"):
        return Change("project", array_of(edit.ablate.direction, kept))
    return Change("zero")


def changed(rows: Tensor, change: Change, arrays: DeviceArrays) -> Tensor:
    """Returns new rows [n, width], computed in float32 and rounded once to the dtype of `rows`."""
    if change.array is None:
        return torch.zeros_like(rows)
    vector = arrays.get(change.array, rows.device)
    values = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if change.kind == "steer":
        return (values + change.scale * vector).to(rows.dtype)
    direction = unit(vector)
    return (values - (values * direction).sum(1, keepdim=True) * direction).to(rows.dtype)


def unit(vector: Tensor) -> Tensor:
    """The vector at length 1. Dividing by its largest value first keeps the squares within float32."""
    vector = vector / vector.abs().amax()
    scaled: Tensor = vector / torch.linalg.vector_norm(vector)
    return scaled
