"""The `Capture` option, and its conversion to the proto message."""

import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any, Literal

from rolltap._wire.errors import converting, invalid
from rolltap._wire.hooks import CAPTURE_DTYPES, MAX_LAYERS
from rolltap.v1 import generation_pb2

_LAYER_RANGE = re.compile(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?")
TOKENS = {"prompt": generation_pb2.CAPTURED_TOKENS_PROMPT, "output": generation_pb2.CAPTURED_TOKENS_OUTPUT}


@dataclass(frozen=True)
class Capture:
    """Which activations to store.

    Attributes:
        hooks: Places in the model, such as "resid_post" or a module's path. "resid_post:norm" stores only norms.
        layers: Numbers from 0 and ranges, as `[0, range(4, 8)]` or `"0,4-7"`. None means every layer that has the hook.
        tokens: "prompt", "output" or a range of positions. None means all.
        fraction: The share of prompts to capture. None means all.
        dtype: "float32", "float16" or "bfloat16". None keeps the model's.
        allow_recompute: Lets SGLang or vLLM sample the rollout, and a torch worker compute its activations afterwards.
    """

    hooks: Sequence[str]
    layers: Sequence[int | range] | str | None = None
    _: KW_ONLY
    tokens: Literal["prompt", "output"] | range | None = None
    fraction: float | None = None
    dtype: str | None = None
    allow_recompute: bool = False


def capture_message(capture: Capture) -> generation_pb2.Capture:
    if not isinstance(capture, Capture):
        raise invalid("capture", f"must be a Capture, not {type(capture).__name__}")
    message = generation_pb2.Capture()
    with converting("capture.hooks"):
        message.hooks.extend([capture.hooks] if isinstance(capture.hooks, str) else capture.hooks)
    if capture.layers is not None:
        set_layers(message, capture.layers, "capture")
        if not message.layers:
            raise invalid("capture.layers", "is empty; pass None for every layer")
    set_tokens(message, capture.tokens, "capture")
    if capture.dtype is not None:
        name = str(capture.dtype).removeprefix("torch.")
        if name not in CAPTURE_DTYPES:
            raise invalid("capture.dtype", f"must be one of {', '.join(CAPTURE_DTYPES)}, not {name!r}")
        message.dtype = CAPTURE_DTYPES[name]
    if capture.fraction is not None:
        with converting("capture.fraction"):
            message.fraction = capture.fraction
    message.allow_recompute = bool(capture.allow_recompute)
    return message


def set_layers(message: generation_pb2.Capture | generation_pb2.Edit, layers: Any, field: str) -> None:
    with converting(f"{field}.layers"):
        message.layers.extend(islice(_layers(layers), MAX_LAYERS + 1))
    if len(message.layers) > MAX_LAYERS:
        raise invalid(f"{field}.layers", f"lists more than {MAX_LAYERS} layers")


def set_tokens(message: generation_pb2.Capture | generation_pb2.Edit, tokens: str | range | None, field: str) -> None:
    with converting(f"{field}.tokens"):
        if isinstance(tokens, range) and tokens.step == 1:
            message.start, message.end = tokens.start, tokens.stop
        elif tokens is not None:
            if not isinstance(tokens, str) or tokens not in TOKENS:
                raise ValueError(f'must be "prompt", "output" or a range with step 1, not {tokens!r}')
            message.tokens = TOKENS[tokens]


def _layers(layers: Any) -> Iterator[int]:
    for item in map(_layer_range, layers.split(",")) if isinstance(layers, str) else layers:
        yield from item if isinstance(item, range) else [operator.index(item)]


def _layer_range(text: str) -> range:
    match = _LAYER_RANGE.fullmatch(text)
    if not match or not (layers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError(f"{text!r} is neither a layer nor a range such as 4-7")
    return layers
