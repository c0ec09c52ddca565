"""Converts a Responses request to a chat conversation."""

from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Annotated, Any

import pydantic

from rolltap._wire.errors import invalid, unsupported
from rolltap.router.chat.conversation import Conversation
from rolltap.router.engines.options.fixed_fields import FIXED_FIELDS, Fixed, check_fixed, fixed
from rolltap.router.fronts.http.bodies import Json, unknown_field
from rolltap.router.fronts.http.formats import read_format
from rolltap.router.fronts.http.openai.conversation import ConversationFields
from rolltap.router.fronts.http.token_lists import Int32
from rolltap.router.grammar.constraint import Constraint, only
from rolltap.router.served import ServedModel

_LOGPROBS = "message.output_text.logprobs"
# The values that `include` accepts. Only the logprobs change the reply: reasoning is always in plain text, and no
# hosted tool runs.
_INCLUDABLE = {
    *(_LOGPROBS, "reasoning.encrypted_content", "message.input_image.image_url", "code_interpreter_call.outputs"),
    *("computer_call_output.output.image_url", "file_search_call.results"),
    *("web_search_call.action.sources", "web_search_call.results"),
}
_ROLES = ("system", "developer", "user", "assistant")

_FIXED_IN_TEXT = {"verbosity": FIXED_FIELDS["verbosity"]}
_FIXED_IN_REASONING = {
    **fixed("reasoning is returned whole, as reasoning_text", summary=("auto",), generate_summary=("auto",)),
    **fixed("the chat template decides how a model reasons", context=("auto",), mode=("standard",), experimental=({},)),
}
_FIXED_IN_CALLS = fixed("a function is called directly, by its name", ["namespace"], caller=({"type": "direct"},))

# The keys that each type of item may have, besides `type`, `id` and `status`. OpenAI's SDK adds the keys that start
# with "parsed", and sends them back with the history.
_ITEM_KEYS = {
    "message": {"role", "content", "phase"},
    "reasoning": {"content", "summary", "encrypted_content"},
    "function_call": {"call_id", "name", "arguments", "parsed_arguments", "async"},
    "function_call_output": {"call_id", "name", "output"},
}
_PART_KEYS = {"type", "text", "annotations", "logprobs", "parsed", "prompt_cache_breakpoint", "cache_control"}


class ResponseFields(ConversationFields):
    input: str | list[Any]
    instructions: str | None = None
    reasoning: Json = pydantic.Field(default_factory=dict)
    text: Json = pydantic.Field(default_factory=dict)
    max_output_tokens: Annotated[Int32, pydantic.Field(ge=1)] | None = None
    top_logprobs: Int32 | None = None
    include: list[str] = pydantic.Field(default_factory=list)

    def constraint(self) -> Constraint | None:
        return only(super().constraint(), read_format(self.text.get("format"), "text.format"))

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or _LOGPROBS in self.include


def translate(fields: ResponseFields, model: ServedModel) -> Conversation:
    _check_keys(fields.text, "text", ["format"], _FIXED_IN_TEXT)
    _check_keys(fields.reasoning, "reasoning", ["effort"], _FIXED_IN_REASONING)
    for index, name in enumerate(fields.include):
        if name not in _INCLUDABLE:
            raise invalid(f"include[{index}]", f"unknown value {name!r}")
    effort = fields.reasoning.get("effort")
    if effort == "medium" and "reasoning_effort" not in model.template.source:  # the API's default, which SDKs fill in
        effort = None
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(fields.tools)]
    return fields.conversation(model, _messages(fields), tools, effort, "reasoning.effort")


def _check_keys(value: Json, path: str, known: Collection[str], table: Mapping[str, Fixed]) -> None:
    """Refuses a key that is in neither `known` nor `table`, unless it is null."""
    for key in value:
        if key not in known and key not in table and value[key] is not None:
            raise unknown_field(f"{path}.{key}")
    check_fixed(value, table, f"{path}.{{}}")


def _tool(tool: Json, path: str) -> Json:
    if tool.get("type") != "function":
        raise unsupported(f"{path}.type", f'only "function" tools are served, not {tool.get("type")!r}')
    if not _string(tool, "name", path):
        raise invalid(f"{path}.name", "must not be empty")
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": "function", "function": function}


def _messages(fields: ResponseFields) -> list[Json]:
    """Converts the input to chat messages.

    One reply consists of several items, so consecutive items from the assistant become one message.
    """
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
    """Converts one input item to a message, or to part of the assistant's message.

    Keys that the model does not see, such as `id` and `status`, are dropped.
    """
    if not isinstance(item, dict):
        raise invalid(path, "must be an object")
    kind = item.get("type") or "message"
    if not isinstance(kind, str) or kind not in _ITEM_KEYS:
        raise unsupported(f"{path}.type", f"{kind!r} is not served; the types are {', '.join(_ITEM_KEYS)}")
    _check_keys(item, path, {"type", "id", "status", *_ITEM_KEYS[kind]}, _FIXED_IN_CALLS)
    match kind:
        case "message":
            if (role := item.get("role")) not in _ROLES:
                raise invalid(f"{path}.role", f"must be one of {', '.join(_ROLES)}")
            return {"role": role, "content": _text(item.get("content"), f"{path}.content", "input_text", "output_text")}
        case "reasoning":  # the summary is ignored, since it is not the text that the model wrote
            if item.get("encrypted_content") and not item.get("content"):
                raise unsupported(f"{path}.encrypted_content", "it cannot be read; send reasoning_text content")
            thought = _text(item.get("content") or "", f"{path}.content", "reasoning_text")
            return {"role": "assistant", "reasoning_content": thought}
        case "function_call":
            function = {key: _string(item, key, path) for key in ("name", "arguments")}
            return {"role": "assistant", "call": {"id": _string(item, "call_id", path), "function": function}}
    output = _text(item.get("output"), f"{path}.output", "input_text", "output_text")
    return {"role": "tool", "tool_call_id": _string(item, "call_id", path), "content": output}


def _text(content: Any, path: str, *kinds: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise invalid(path, "must be a string or a list of parts")
    for index, part in enumerate(content):
        if (kind := part.get("type")) not in kinds:
            raise unsupported(f"{path}[{index}].type", f"{kind!r} is not served; give {' or '.join(kinds)}")
        _check_keys(part, f"{path}[{index}]", _PART_KEYS, {})
    return "".join(_string(part, "text", f"{path}[{index}]") for index, part in enumerate(content))


def _string(owner: Json, key: str, path: str) -> str:
    if not isinstance(value := owner.get(key), str):
        raise invalid(f"{path}.{key}", "must be a string")
    return value
