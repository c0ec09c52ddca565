"""Keyword options, and how they become a request. The server checks values; this checks only names and types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

import numpy as np
from google.protobuf.message import Message

from rolltap._wire import errors
from rolltap._wire.errors import converting
from rolltap._wire.labels import Labels, label_texts
from rolltap._wire.logit_bias import bias_by_token
from rolltap._wire.messages import json_values, to_json, to_messages
from rolltap._wire.tensors import Array, to_tensor
from rolltap.client._capture import Capture, capture_message
from rolltap.client._edits import Edit, edit_messages
from rolltap.client._readouts import Readout, readout_messages
from rolltap.v1 import generation_pb2
from rolltap.v1.chat_pb2 import ChatRequest
from rolltap.v1.tensor_pb2 import Tensor

M = TypeVar("M", bound=Message)
Prompt: TypeAlias = str | Sequence[int] | Array


class _SharedOptions(TypedDict, total=False):
    """The keywords that scoring, sampling and sessions all take. None is the same as leaving one out."""

    model: str | None
    temperature: float | None
    top_logprobs: int | None
    routed_experts: bool | None
    routed_experts_start: int | None
    indexer_topk: bool | None
    capture: Capture | None
    weight_version: str | None
    cache_salt: str | None
    labels: Labels | None
    readouts: Sequence[Readout | str] | None
    edits: Sequence[Edit] | None


class ScoreOptions(_SharedOptions, total=False):
    """The keywords of `score`."""

    chosen_token_ids: Sequence[int] | Sequence[Sequence[int] | Sequence[Sequence[int]] | Array] | Array | None
    ranks: bool | None


class SessionOptions(_SharedOptions, total=False):
    """The defaults that `create_session` takes."""

    max_tokens: int | None
    min_tokens: int | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | Sequence[int] | Array | None  # only `generate` and `stream` take a seed for each prompt
    stop: Sequence[str] | str | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    sampling_mask: Literal["selected", "support", "none"] | None
    engine_options: Mapping[str, Any] | None


class Options(SessionOptions, ScoreOptions, total=False):
    """The keywords of `generate`."""

    n: int | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    choices: Sequence[str] | None


class ChatOptions(Options, total=False):
    """The keywords of `chat`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None
    stop_in_reasoning: bool | None
    parallel_tool_calls: bool | None
    continue_final_message: bool | None


def chat_request(messages: Sequence[Mapping[str, Any]], options: ChatOptions, *, stream: bool) -> ChatRequest:
    request = ChatRequest(messages=to_messages(messages), stream=stream)
    set_options(request, options, ChatOptions)
    return request


def generate_request(
    prompts: Sequence[Prompt] | str, options: Options, *, stream: bool
) -> generation_pb2.GenerateRequest:
    request = generation_pb2.GenerateRequest(prompts=prompt_messages(prompts), stream=stream)
    if isinstance(seeds := _plain(options.get("seed")), list | tuple | range):
        if len(seeds) != len(request.prompts):
            raise errors.invalid("seed", f"there are {len(seeds)} for {len(request.prompts)} prompts")
        with converting("seed"):
            request.seeds.extend(map(_plain, seeds))
        options = {**options, "seed": None}
    set_options(request, options, Options)
    return request


def score_request(
    prompts: Sequence[Prompt] | str, completions: Sequence[Prompt] | str, options: ScoreOptions
) -> generation_pb2.ScoreRequest:
    before, after = prompt_messages(prompts), prompt_messages(completions, "completions")
    if len(before) != len(after):
        raise errors.invalid("completions", f"there are {len(after)} for {len(before)} prompts")
    items = [generation_pb2.ScoreItem(prompt=p, completion=c) for p, c in zip(before, after, strict=True)]
    with converting("chosen_token_ids"):
        chosen: Any = options.get("chosen_token_ids")
        if chosen is not None and len(chosen) and isinstance(_plain(chosen[0]), Sequence):
            if len(chosen) != len(items):
                raise ValueError(f"give one list of ids, or an entry for each of the {len(items)} prompts")
            for item, own in zip(items, chosen, strict=True):
                item.chosen_token_ids.CopyFrom(_ids_tensor(own))
            options = {**options, "chosen_token_ids": None}
    request = generation_pb2.ScoreRequest(items=items)
    set_options(request, options, ScoreOptions)
    return request


def set_options(request: Any, options: Mapping[str, Any], allowed: type) -> None:
    """Puts each option in the field of its name: in the request, or in one of the messages inside it."""
    parts = [part for part in ("sampling", "outputs", "constraint") if _has_field(request, part)]
    for name, value in options.items():
        if name not in allowed.__annotations__:
            known = ", ".join(allowed.__annotations__)
            raise errors.error("UNKNOWN_FIELD", f"unknown option {name!r}; the options are {known}", field=name)
        if value is None:
            continue
        part = next((part for part in parts if _has_field(getattr(request, part), name)), None)
        with converting(f"{part}.{name}" if part else name):
            target = getattr(request, part) if part else request
            target.MergeFrom(type(target)(**{name: _CONVERTERS.get(name, _plain)(value)}))


def set_fields(message: M, **fields: object) -> M:
    """Sets the fields whose values are not None. A value of the wrong type raises an error that names its field."""
    for name, value in fields.items():
        if value is not None:
            with converting(name):
                setattr(message, name, _plain(value))
    return message


def prompt_messages(prompts: Sequence[Prompt] | str, field: str = "prompts") -> list[generation_pb2.Prompt]:
    """Converts prompts to messages. A lone string is one prompt, and not a prompt per character."""
    messages = []
    with converting(field):
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
    for index, prompt in enumerate(listed):
        with converting(f"{field}[{index}]"):
            if isinstance(prompt, str):
                messages.append(generation_pb2.Prompt(text=prompt))
            else:
                messages.append(generation_pb2.Prompt(token_ids=_token_ids(prompt)))
    return messages


def _token_ids(token_ids: Any) -> generation_pb2.TokenIds:
    ids = _plain(token_ids)
    if isinstance(ids, bytes | Mapping) or not isinstance(ids, Sequence):
        raise TypeError(f"a prompt is a string or a list of token ids, not {type(ids).__name__}")
    return generation_pb2.TokenIds(ids=ids)


def _ids_tensor(token_ids: Any) -> Tensor:
    given = np.asarray(token_ids.cpu() if hasattr(token_ids, "cpu") else token_ids)
    if (given.size and given.dtype.kind not in "iu") or ((ids := given.astype(np.int32)) != given).any():
        raise TypeError("token ids must be 32-bit integers")
    return to_tensor(ids)


def _has_field(message: Message, name: str) -> bool:
    return name in message.DESCRIPTOR.fields_by_name


def _plain(value: Any) -> Any:
    """Converts NumPy and torch values to Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _mask_mode(mode: str) -> str:
    if mode not in ("selected", "support", "none"):
        raise ValueError(f'must be "selected", "support" or "none", not {mode!r}')
    return f"SAMPLING_MASK_MODE_{mode.upper()}"


def _choices(choices: Sequence[str]) -> Sequence[str]:
    if isinstance(choices, str) or not len(choices):
        raise ValueError("must be a list of one or more strings")
    return choices


_CONVERTERS: Mapping[str, Callable[[Any], Any]] = {
    "capture": capture_message,
    "labels": label_texts,
    "readouts": readout_messages,
    "edits": edit_messages,
    "sampling_mask": _mask_mode,
    "chosen_token_ids": _ids_tensor,
    "stop": lambda stop: [stop] if isinstance(stop, str) else stop,
    # JSON has only string keys, so a bias that was loaded from JSON has its token ids as strings.
    "logit_bias": lambda bias: bias_by_token(dict(bias).items()),
    "tools": lambda tools: [to_json(tool) for tool in tools],
    "tool_choice": lambda choice: choice if isinstance(choice, str) else to_json(choice),
    "json_schema": lambda schema: schema if isinstance(schema, str) else to_json(schema),
    "choices": _choices,
    "chat_template_kwargs": json_values,
    "engine_options": json_values,
}
