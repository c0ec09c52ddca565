"""Checks edits and says when two requests' edits are equal, for the tap, the worker and the router alike."""

import hashlib
from collections.abc import Sequence

import numpy as np

from rolltap._wire import hooks, shared_tensors
from rolltap._wire.errors import invalid
from rolltap._wire.hooks import MAX_LAYERS, Site
from rolltap._wire.shared_tensors import NONE_KEPT, Kept
from rolltap.v1.generation_pb2 import Edit, SharedTensor
from rolltap.v1.worker_pb2 import Hook

MAX_EDITS = 256
MAX_ARRAY_BYTES = 8 << 20  # a vector for each of 126 layers of 16,384 values

_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MAX_SHIFT_FLOAT16 = 16384.0  # a quarter of its range, which leaves room for the model's own values
_MAX_SHIFT = 1e15  # a norm sums a row's squares in float32


def check(edits: Sequence[Edit], kept: Kept = NONE_KEPT) -> None:
    """Makes the checks that do not depend on the model. `kept` has the arrays that references name."""
    if len(edits) > MAX_EDITS:
        raise invalid("edits", f"has {len(edits)}; the most is {MAX_EDITS}")
    size = 0
    for index, edit in enumerate(edits):
        field = f"edits[{index}]"
        hooks.check_row_hook(edit.hook, f"{field}.hook")
        if len(edit.layers) > MAX_LAYERS or len(set(edit.layers)) < len(edit.layers):
            raise invalid(f"{field}.layers", f"give each layer once, and at most {MAX_LAYERS}")
        if edit.HasField("end") and edit.end <= edit.start:
            raise invalid(f"{field}.end", f"the window [{edit.start}, {edit.end}) is empty")
        if not edit.WhichOneof("kind"):
            raise invalid(field, "set steer or ablate")
        if named := _array(edit):
            field += f".{named[0]}"
            values = shared_tensors.read(named[1], field, kept)
            if values.ndim != 1 or not values.size:
                raise invalid(field, f"must be [width], not {list(values.shape)}")
            largest = float(np.abs(values).max())
            if edit.HasField("ablate") and not largest:
                raise invalid(field, "it is all zeros, so it has no direction")
            if not abs(scale_of(edit)) * max(largest, 1) <= _MAX_FLOAT32:
                raise invalid(f"edits[{index}].steer.scale", "it and scale * vector must be finite in float32")
            size += values.nbytes
    if size > MAX_ARRAY_BYTES:
        raise invalid("edits", f"the arrays take {size} bytes; the most is {MAX_ARRAY_BYTES >> 20} MiB")


def sites(edits: Sequence[Edit], edit_hooks: Sequence[Hook]) -> list[tuple[Site, ...]]:
    """The sites that each edit changes. Refuses a hook, layer or width that the model lacks."""
    found = []
    for index, edit in enumerate(edits):
        hook, own = hooks.named_sites(edit.hook, edit.layers, edit_hooks, f"edits[{index}]", "layers")
        if named := _array(edit):
            hooks.check_width(hook, named[1].tensor.shape, f"edits[{index}].{named[0]}")
        found.append(own)
    return found


def check_size(edits: Sequence[Edit], dtype: str, kept: Kept = NONE_KEPT) -> None:
    """Refuses checked edits that together add enough to overflow a model of this dtype.

    An overflow leaves NaN in the KV cache, and an engine's attention may read it in a page that another request reuses.
    """
    limit, total = _MAX_SHIFT_FLOAT16 if dtype == "float16" else _MAX_SHIFT, 0.0
    # A projection can move all of a vector's length into one channel.
    order = 2 if any(edit.ablate.HasField("direction") for edit in edits) else np.inf
    for index, edit in enumerate(edits):
        if edit.HasField("steer"):
            vector = shared_tensors.read(edit.steer.vector, f"edits[{index}].steer.vector", kept).astype(np.float64)
            total += abs(scale_of(edit)) * float(np.linalg.norm(vector, order)) * max(len(edit.layers), 1)
            if total > limit:
                problem = f"over all their layers, the edits can add {total:.3g} to a value"
                raise invalid(f"edits[{index}].steer.scale", f"{problem}; the most in {dtype} is {limit:g}")


def scale_of(edit: Edit) -> float:
    return edit.steer.scale if edit.steer.HasField("scale") else 1.0


def digest(edits: Sequence[Edit], prompt_length: int, before: int = hooks.NO_END) -> bytes:
    """Two requests edit the positions below `before` alike if this is equal. It is empty if they edit none.

    Windows count as absolute positions, so `tokens="output"` gives another digest after a prompt of another length.
    """
    parts = []
    for edit in edits:
        whole = hooks.window(edit, prompt_length)
        if window := range(whole.start, min(whole.stop, before)):
            array = shared_tensors.digest_of(named[1]) if (named := _array(edit)) else b""
            place = edit.hook, sorted(edit.layers), window.start, window.stop
            parts.append((place, edit.WhichOneof("kind"), scale_of(edit), array))
    return hashlib.sha256(repr(parts).encode()).digest() if parts else b""


def _array(edit: Edit) -> tuple[str, SharedTensor] | None:
    """The edit's array with its field's path, or None if the edit zeroes its rows."""
    if edit.HasField("steer"):
        return "steer.vector", edit.steer.vector
    return ("ablate.direction", edit.ablate.direction) if edit.ablate.HasField("direction") else None
