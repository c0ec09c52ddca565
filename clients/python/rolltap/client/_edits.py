"""The `Steer` and `Ablate` options, and their conversion to and from the proto message."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

from rolltap._wire.edits import scale_of
from rolltap._wire.errors import converting, invalid
from rolltap.client._capture import TOKENS, set_layers, set_tokens
from rolltap.client._readouts import read_shared, shared_tensor
from rolltap.v1 import generation_pb2


@dataclass(frozen=True, eq=False)
class _Place:
    hook: str
    layer: int | Sequence[int | range] | str | None = None
    _: KW_ONLY
    tokens: Literal["prompt", "output"] | range | None = None
    start: int = 0
    end: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Steer(_Place):
    """Adds `scale * vector` to a hook's rows.

    Attributes:
        hook: A place in the model, as in `Capture`.
        layer: One layer, or several as in `Capture`. None for a hook of no layer, or whose name has its layer.
        tokens: "prompt", "output" or a range of positions. None means all.
        start, end: Narrow `tokens` to the positions in [start, end).
        vector: [width], as NumPy, torch or a list.
    """

    vector: Any
    scale: float = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Ablate(_Place):
    """Removes from a hook's rows their component along `direction`, or zeroes the rows if that is None.

    The other attributes are as in `Steer`.
    """

    direction: Any = None


Edit: TypeAlias = Steer | Ablate


def edit_messages(edits: Iterable[Edit] | Edit) -> list[generation_pb2.Edit]:
    with converting("edits"):
        listed = [edits] if isinstance(edits, Edit) else list(edits)
    return [_message(edit, f"edits[{index}]") for index, edit in enumerate(listed)]


def _message(edit: Edit, field: str) -> generation_pb2.Edit:
    if not isinstance(edit, Edit):
        raise invalid(field, f"must be a Steer or an Ablate, not {type(edit).__name__}")
    message = generation_pb2.Edit()
    with converting(f"{field}.hook"):
        message.hook = edit.hook
    if (layer := edit.layer) is not None:
        layer = layer.tolist() if hasattr(layer, "tolist") else layer
        set_layers(message, [layer] if isinstance(layer, int) else layer, field)
        if not message.layers:
            raise invalid(f"{field}.layers", "is empty")
    set_tokens(message, edit.tokens, field)
    with converting(f"{field}.start"):
        message.start = max(message.start, edit.start) if edit.start >= 0 else edit.start
    if edit.end is not None:
        with converting(f"{field}.end"):
            message.end = min(message.end, edit.end) if message.HasField("end") else edit.end
    if isinstance(edit, Steer):
        message.steer.vector.CopyFrom(shared_tensor(edit.vector, f"{field}.steer.vector"))
        with converting(f"{field}.steer.scale"):
            message.steer.scale = edit.scale
    elif edit.direction is None:
        message.ablate.SetInParent()
    else:
        message.ablate.direction.CopyFrom(shared_tensor(edit.direction, f"{field}.ablate.direction"))
    return message


def read_edit(message: generation_pb2.Edit) -> Edit:
    layers = list(message.layers)
    place: dict[str, Any] = {
        "hook": message.hook,
        "layer": layers[0] if len(layers) == 1 else layers or None,
        "tokens": next((name for name, value in TOKENS.items() if value == message.tokens), None),
        "start": message.start,
        "end": message.end if message.HasField("end") else None,
    }
    if message.HasField("steer"):
        return Steer(**place, vector=read_shared(message.steer.vector), scale=scale_of(message))
    return Ablate(**place, direction=read_shared(message.ablate.direction))
