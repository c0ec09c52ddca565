"""Keyword options, and how they become a request. The server checks values; this checks only names and types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

from google.protobuf.message import Message

from rolltap._wire import errors
from rolltap._wire.errors import converting
from rolltap._wire.logit_bias import bias_by_token
from rolltap._wire.messages import json_values, to_json, to_messages
from rolltap._wire.tensors import Array
from rolltap.client._capture import Capture, capture_message
from rolltap.v1 import generation_pb2
from rolltap.v1.chat_pb2 import ChatRequest

M = TypeVar("M", bound=Message)
Prompt: TypeAlias = str | Sequence[int] | Array


class ScoreOptions(TypedDict, total=False):
    """The keywords of `score`. None is the same as leaving one out."""

    model: str | None
    temperature: float | None
    top_logprobs: int | None
    routed_experts: bool | None
    routed_experts_start: int | None
    indexer_topk: bool | None
    capture: Capture | None
    weight_version: str | None


class SessionOptions(ScoreOptions, total=False):
    """The defaults that `create_session` takes."""

    max_tokens: int | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: Sequence[str] | str | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    sampling_mask: Literal["selected", "support", "none"] | None
    engine_options: Mapping[str, Any] | None


class Options(SessionOptions, total=False):
    """The keywords of `generate`."""

    n: int | None


class ChatOptions(Options, total=False):
    """The keywords of `chat`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None


def chat_request(messages: Sequence[Mapping[str, Any]], options: ChatOptions, *, stream: bool) -> ChatRequest:
    request = ChatRequest(messages=to_messages(messages), stream=stream)
    set_options(request, options, ChatOptions)
    return request


def set_options(request: Any, options: Mapping[str, Any], allowed: type) -> None:
    """Puts each option in the field of its name: in the request's `sampling` or `outputs`, or in the request."""
    parts = [part for part in ("sampling", "outputs") if _has_field(request, part)]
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


def _has_field(message: Message, name: str) -> bool:
    return name in message.DESCRIPTOR.fields_by_name


def _plain(value: Any) -> Any:
    """Converts NumPy and torch values to Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _mask_mode(mode: str) -> str:
    if mode not in ("selected", "support", "none"):
        raise ValueError(f'must be "selected", "support" or "none", not {mode!r}')
    return f"SAMPLING_MASK_MODE_{mode.upper()}"


_CONVERTERS: Mapping[str, Callable[[Any], Any]] = {
    "capture": capture_message,
    "sampling_mask": _mask_mode,
    "stop": lambda stop: [stop] if isinstance(stop, str) else stop,
    # JSON has only string keys, so a bias that was loaded from JSON has its token ids as strings.
    "logit_bias": lambda bias: bias_by_token(dict(bias).items()),
    "tools": lambda tools: [to_json(tool) for tool in tools],
    "tool_choice": lambda choice: choice if isinstance(choice, str) else to_json(choice),
    "chat_template_kwargs": json_values,
    "engine_options": json_values,
}
