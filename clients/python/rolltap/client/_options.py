"""Keyword options, and how they become a request. The server checks values; this checks only names and types."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

import numpy as np
from google.protobuf.message import Message

from rolltap._wire import errors
from rolltap._wire.tensors import Array
from rolltap.v1 import generation_pb2

Prompt: TypeAlias = str | Sequence[int] | Array


@dataclass(frozen=True)
class Capture:
    """Which activations to store.

    Attributes:
        hooks: Places in the model, such as "resid_post".
        layers: Layer numbers, from 0. None means every layer.
    """

    hooks: Sequence[str]
    layers: Sequence[int] | None = None


class Options(TypedDict, total=False):
    """The keywords of `generate`. None is the same as leaving one out."""

    n: int | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    top_logprobs: int | None
    capture: Capture | None
    engine_options: Mapping[str, Any] | None


def set_options(request: Any, options: Mapping[str, Any]) -> None:
    """Puts each option in the field of its name: in the request's `sampling` or `outputs`, or in the request."""
    for name, value in options.items():
        if name not in Options.__annotations__:
            known = ", ".join(Options.__annotations__)
            raise errors.error("UNKNOWN_FIELD", f"unknown option {name!r}; the options are {known}", field=name)
        if value is None:
            continue
        part = next((part for part in ("sampling", "outputs") if _has_field(getattr(request, part), name)), None)
        with converting(f"{part}.{name}" if part else name):
            target = getattr(request, part) if part else request
            target.MergeFrom(type(target)(**{name: _CONVERTERS.get(name, _plain)(value)}))


def prompt_messages(prompts: Sequence[Prompt] | str) -> list[generation_pb2.Prompt]:
    """A lone string is one prompt, and not a prompt per character."""
    messages = []
    with converting("prompts"):
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
    for index, prompt in enumerate(listed):
        with converting(f"prompts[{index}]"):
            if isinstance(prompt, str):
                messages.append(generation_pb2.Prompt(text=prompt))
            else:
                messages.append(generation_pb2.Prompt(token_ids=token_ids_message(prompt)))
    return messages


def token_ids_message(token_ids: Any) -> generation_pb2.TokenIds:
    ids = _plain(token_ids)
    if isinstance(ids, bytes | Mapping) or not isinstance(ids, Sequence):
        raise TypeError(f"a prompt is a string or a list of token ids, not {type(ids).__name__}")
    return generation_pb2.TokenIds(ids=ids)


@contextmanager
def converting(field: str) -> Iterator[None]:
    """Names the field in protobuf's complaints about a value's type or size."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as failure:
        raise errors.invalid(field, str(failure)) from None


def _has_field(message: Message, name: str) -> bool:
    return name in message.DESCRIPTOR.fields_by_name


def _plain(value: Any) -> Any:
    """NumPy and torch values as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _capture(capture: Capture) -> generation_pb2.Capture:
    if not isinstance(capture, Capture):
        raise TypeError(f"must be a Capture, not {type(capture).__name__}")
    if capture.layers is not None and not np.size(capture.layers):
        raise errors.invalid("capture.layers", "is empty; pass None for every layer")
    hooks = [capture.hooks] if isinstance(capture.hooks, str) else capture.hooks
    return generation_pb2.Capture(hooks=hooks, layers=_plain(capture.layers))


def _engine_options(options: Mapping[str, Any]) -> dict[str, str]:
    return {name: json.dumps(value, allow_nan=False) for name, value in dict(options).items()}


_CONVERTERS: Mapping[str, Any] = {"capture": _capture, "engine_options": _engine_options}
