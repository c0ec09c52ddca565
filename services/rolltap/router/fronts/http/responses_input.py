"""A Responses request, and the chat that it stands for."""

from collections.abc import Mapping
from itertools import groupby
from typing import Annotated, Any

import pydantic

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.messages import json_values, to_json, to_messages
from rolltap.router.chat.conversation import Conversation, read_conversation
from rolltap.router.fronts.http.options import Int32, Int64, ReplayFields, SamplingFields, engine_options
from rolltap.router.fronts.http.wire import Json
from rolltap.router.request import Request
from rolltap.v1.chat_pb2 import ChatRequest

_LOGPROBS = "message.output_text.logprobs"
_ROLES = ("system", "developer", "user", "assistant")
_NO_STORE = "responses are not stored, so send the whole history in input"
_NO_LIMIT = "nothing constrains what the model writes"

# Standard fields that work only at their defaults: the values that pass, and why no other does.
_FIXED: Mapping[str, tuple[tuple[Any, ...], str]] = {
    "previous_response_id": ((), _NO_STORE),
    "conversation": ((), _NO_STORE),
    "prompt": ((), "prompts are not stored, so send instructions"),
    "background": ((False,), "a response lasts only as long as its request"),
    "context_management": (([],), "the history is never compacted"),
    "truncation": (("disabled",), "the history is never truncated"),
    "moderation": ((), "nothing is moderated"),
    "max_tool_calls": ((), _NO_LIMIT),
    "tool_choice": (("auto", "none"), 'only "auto" and "none" are honoured: nothing forces a model to call'),
    "text.format": (({"type": "text"},), _NO_LIMIT),
    "text.verbosity": (("medium",), _NO_LIMIT),
}


class ResponseFields(SamplingFields, ReplayFields):
    input: str | list[Any]
    instructions: str | None = None
    tools: list[Json] = pydantic.Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = pydantic.Field(default_factory=dict)
    max_output_tokens: Annotated[Int32, pydantic.Field(ge=1)] | None = None
    top_logprobs: Int32 | None = None
    include: list[str] = pydantic.Field(default_factory=list)
    stream: bool = False

    seed: Int64 | None = None
    chat_template_kwargs: Json = pydantic.Field(default_factory=dict)
    input_ids: list[Int32] | None = None
    return_meta_info: bool = False

    # No effect on sampling.
    model: str = ""
    metadata: Json = pydantic.Field(default_factory=dict)
    user: str | None = None
    safety_identifier: str | None = None
    store: bool | None = None
    service_tier: str | None = None
    stream_options: Json | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Json | None = None

    # See _FIXED.
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    prompt: Json | None = None
    background: bool | None = None
    context_management: list[Json] | None = None
    truncation: str | None = None
    moderation: Json | None = None
    max_tool_calls: int | None = None
    text: Json = pydantic.Field(default_factory=dict)

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or _LOGPROBS in self.include


def translate(fields: ResponseFields, template_source: str) -> tuple[Request, Conversation]:
    for path, (allowed, reason) in _FIXED.items():
        name, _, key = path.partition(".")
        value = getattr(fields, name).get(key) if key else getattr(fields, name)
        if value is not None and value not in allowed:
            raise unsupported(path, reason)
    if fields.tools and not fields.parallel_tool_calls:
        raise unsupported("parallel_tool_calls", _NO_LIMIT)
    variables, effort = dict(fields.chat_template_kwargs), fields.reasoning.get("effort")
    if effort is not None and "reasoning_effort" in template_source:
        variables["reasoning_effort"] = effort
    elif effort not in (None, "medium"):
        raise unsupported("reasoning.effort", "the chat template has no such setting")
    chat = ChatRequest(
        messages=to_messages(_messages(fields)),
        tools=[_tool(tool, f"tools[{index}]") for index, tool in enumerate(fields.tools)],
        tool_choice=str(fields.tool_choice),
        chat_template_kwargs=json_values(variables),
    )
    request = Request(
        experts_cut=fields.experts_cut,
        named_mask_mode=fields.named_mask_mode,
        sampling=fields.sampling(max_tokens=fields.max_output_tokens, seed=fields.seed),
        outputs=fields.outputs(fields.top_logprobs),
        stream=fields.stream,
        engine_options=engine_options(fields),
    )
    return request, read_conversation(chat)


def _tool(tool: Json, path: str) -> str:
    if tool.get("type") != "function":
        raise unsupported(f"{path}.type", f'only "function" tools are served, not {tool.get("type")!r}')
    if not _string(tool, "name", path):
        raise invalid(f"{path}.name", "must not be empty")
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return to_json({"type": "function", "function": function})


def _messages(fields: ResponseFields) -> list[Json]:
    """One reply comes back as several items, so a run of the assistant's items is one message."""
    items = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    messages: list[Json] = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    if not items and not messages:
        raise invalid("input", "give at least one item")
    pieces = (_item(item, f"input[{index}]") for index, item in enumerate(items))
    for role, run in groupby(pieces, lambda piece: piece["role"]):
        own = list(run)
        messages += [_reply(own)] if role == "assistant" else own
    return messages


def _reply(pieces: list[Json]) -> Json:
    texts = {key: "".join(piece.get(key, "") for piece in pieces) for key in ("content", "reasoning_content")}
    return {"role": "assistant", **texts, "tool_calls": [piece["call"] for piece in pieces if "call" in piece]}


def _item(item: Any, path: str) -> Json:
    """Keys that say nothing to the model, such as `id` and `status`, are left out."""
    if not isinstance(item, dict):
        raise invalid(path, "must be an object")
    match kind := item.get("type") or "message":
        case "message":
            if (role := item.get("role")) not in _ROLES:
                raise invalid(f"{path}.role", f"must be one of {', '.join(_ROLES)}")
            return {"role": role, "content": _text(item.get("content"), f"{path}.content", "input_text", "output_text")}
        case "reasoning":  # a summary is not what the model wrote
            thought = _text(item.get("content") or "", f"{path}.content", "reasoning_text")
            return {"role": "assistant", "reasoning_content": thought}
        case "function_call":
            function = {key: _string(item, key, path) for key in ("name", "arguments")}
            return {"role": "assistant", "call": {"id": _string(item, "call_id", path), "function": function}}
        case "function_call_output":
            output = _text(item.get("output"), f"{path}.output", "input_text", "output_text")
            return {"role": "tool", "tool_call_id": _string(item, "call_id", path), "content": output}
    kinds = "message, reasoning, function_call and function_call_output"
    raise unsupported(f"{path}.type", f"{kind!r} is not served; the types are {kinds}")


def _text(content: Any, path: str, *kinds: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise invalid(path, "must be a string or a list of parts")
    for index, part in enumerate(content):
        if (kind := part.get("type")) not in kinds:
            raise unsupported(f"{path}[{index}].type", f"{kind!r} is not served; give {' or '.join(kinds)}")
    return "".join(_string(part, "text", f"{path}[{index}]") for index, part in enumerate(content))


def _string(owner: Json, key: str, path: str) -> str:
    if not isinstance(value := owner.get(key), str):
        raise invalid(f"{path}.{key}", "must be a string")
    return value
