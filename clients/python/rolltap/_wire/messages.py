"""Converts between OpenAI-style chat dicts and the messages of chat.proto."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rolltap._wire.chunks import Delta
from rolltap._wire.errors import converting, error, invalid, unsupported
from rolltap.v1.chat_pb2 import Message, ToolCall

ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_KEYS = ("role", "name", "tool_call_id")
_KEYS = {*_TEXT_KEYS, "content", "reasoning_content", "reasoning", "tool_calls"}
_PART_KEYS = {"type", "text", "cache_control", "prompt_cache_breakpoint"}  # the last two are hints to hosted caches
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


def to_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    return [_message(message, f"messages[{index}]") for index, message in enumerate(_list(messages, "messages"))]


def assistant_dict(reply: Delta | Message) -> dict[str, Any]:
    """The assistant message to append to a history. Empty fields are left out, except for `content`."""
    message: dict[str, Any] = {"role": "assistant", "content": reply.content}
    if reply.reasoning_content:
        message["reasoning_content"] = reply.reasoning_content
    if reply.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in reply.tool_calls
        ]
    return message


def message_dict(message: Message) -> dict[str, Any]:
    """The reverse of `to_messages`, for one message."""
    return assistant_dict(message) | {key: text for key in _TEXT_KEYS if (text := getattr(message, key))}


def to_json(value: Any) -> str:
    return _ENCODER.encode(value)


def json_values(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: to_json(value) for name, value in dict(values).items()}


def _message(message: Any, path: str) -> Message:
    _check_keys(message, _KEYS, path)
    calls = _list(message.get("tool_calls") or [], f"{path}.tool_calls")
    with converting(path):
        return Message(
            **{key: message.get(key) for key in _TEXT_KEYS},
            content=_text(message.get("content"), f"{path}.content"),
            reasoning_content=message.get("reasoning_content") or message.get("reasoning"),
            tool_calls=[_call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(calls)],
        )


def _text(content: Any, path: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for index, part in enumerate(_list(content, path)):
        if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise unsupported(f"{path}[{index}]", 'a part must be {"type": "text", "text": ...}')
        _check_keys(part, _PART_KEYS, f"{path}[{index}]")
        texts.append(part["text"])
    return "".join(texts)


def _call(call: Any, path: str) -> ToolCall:
    _check_keys(call, {"id", "type", "function", "index"}, path)
    function = call.get("function")
    # OpenAI's SDK adds `parsed_arguments`, a parsed copy of `arguments`.
    _check_keys(function, {"name", "arguments", "parsed_arguments"}, f"{path}.function")
    arguments = function.get("arguments")
    with converting(path):
        text = arguments if arguments is None or isinstance(arguments, str) else to_json(arguments)
        return ToolCall(id=call.get("id"), name=function.get("name"), arguments=text)


def _list(value: Any, path: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise invalid(path, f"must be a list, not {type(value).__name__}")
    return value


def _check_keys(value: Any, known: set[str], path: str) -> None:
    if not isinstance(value, Mapping):
        raise invalid(path, f"must be a dict, not {type(value).__name__}")
    for key in value.keys() - known:
        if value[key] not in (None, []):  # SDKs write out the fields that they did not use, such as "refusal"
            raise error("UNKNOWN_FIELD", f"unknown field {path}.{key}", field=f"{path}.{key}")
