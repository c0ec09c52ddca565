"""A chat's messages, tools and template variables, and the checks on them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.messages import ROLES
from rolltap.router.json_fields import read_json, read_json_map
from rolltap.serving.rpc.size_limits import MAX_JSON_PARTS, check_json_parts
from rolltap.v1.chat_pb2 import ChatRequest, Message, ToolCall

MAX_MESSAGES = 65_536
MAX_TOOLS = 4096
_REMEMBERED_CHARACTERS = 1 << 17  # the longest list of tools that is kept for later requests


class Tools(list[Mapping[str, Any]]):
    """A request's tools. An agent sends the same ones with every turn, so requests share them: never change one."""

    def __init__(self, tools: Iterable[Mapping[str, Any]]) -> None:
        super().__init__(tools)
        self.escaped: WeakKeyDictionary[object, Any] = WeakKeyDictionary()  # by the tokenizer that escaped them
        self._text = ""

    def __repr__(self) -> str:
        """A plain list's. Digests are made from it."""
        self._text = self._text or super().__repr__()
        return self._text


class ToolChoice(NamedTuple):
    """Which calls a reply may have. Anything but the default takes a grammar."""

    required: bool = False
    name: str = ""  # the only tool that may be called
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # chat_template_kwargs
    # For each variable that was set by a dedicated request field, that field's name, for use in errors.
    variable_fields: Mapping[str, str] = field(default_factory=dict)
    size: int = 0  # the bytes of the request that it came from
    parses_calls: bool = True  # False shows the model its tools, and leaves its calls in the reply's content
    # Tools that the model may call, and that the messages describe in place of the template.
    deferred_tools: Sequence[Mapping[str, Any]] = ()
    calls_by_id: bool = False  # whether a session knows a call by its id, even if the agent has changed its arguments
    stops_in_reasoning: bool = True  # False applies the request's stop strings only outside reasoning
    continues: bool = False  # whether the reply goes on from the last message, the prefill, in place of following it
    tool_choice: ToolChoice = ToolChoice()  # noqa: RUF009 (it is immutable)

    @property
    def constrains_calls(self) -> bool:
        return self.tool_choice != ToolChoice()

    @property
    def continues_reasoning(self) -> bool:
        """Whether the prefill has only reasoning, which the reply then goes on with."""
        return self.continues and bool(self.messages[-1].reasoning_content) and not self.messages[-1].content


def read_conversation(request: ChatRequest) -> Conversation:
    if not 1 <= len(request.messages) <= MAX_MESSAGES:
        raise invalid("messages", f"give 1 to {MAX_MESSAGES}, not {len(request.messages)}")
    if len(request.tools) > MAX_TOOLS:
        raise invalid("tools", f"give at most {MAX_TOOLS}, not {len(request.tools)}")
    messages = list(request.messages)
    for index, message in enumerate(messages):
        _check_message(message, index)
    if request.continue_final_message:
        _check_prefill(messages[-1])
    if (size := request.ByteSize()) > MAX_JSON_PARTS:
        calls = (call.arguments for message in messages for call in message.tool_calls)
        check_json_parts("".join(request.tools).encode(), "tools")
        check_json_parts("".join(calls).encode(), "messages")
    texts = tuple(request.tools)
    tools = (_recent_tools if sum(map(len, texts)) <= _REMEMBERED_CHARACTERS else _read_tools)(texts)
    variables = read_json_map(request.chat_template_kwargs, "chat_template_kwargs")
    return Conversation(
        messages,
        tools,
        variables,
        size=size,
        continues=request.continue_final_message,
        parses_calls=not tools or request.tool_choice != "none",
        stops_in_reasoning=request.stop_in_reasoning or not request.HasField("stop_in_reasoning"),
        tool_choice=_tool_choice(request, tools),
    )


def arguments(call: ToolCall, path: str) -> dict[str, Any]:
    value = read_json(call.arguments.strip() or "{}", f"{path}.arguments")
    if not isinstance(value, dict):
        raise invalid(f"{path}.arguments", "must be a JSON object")
    return value


def _check_message(message: Message, index: int) -> None:
    role = message.role
    if role not in ROLES:
        raise invalid(f"messages[{index}].role", f"unknown role {role!r}; the roles are {', '.join(ROLES)}")
    if role != "assistant" and (message.tool_calls or message.reasoning_content):
        name = "tool_calls" if message.tool_calls else "reasoning_content"
        raise invalid(f"messages[{index}].{name}", "only an assistant's message has this")


def _check_prefill(message: Message) -> None:
    if message.role != "assistant":
        raise invalid("continue_final_message", f"the last message must be the assistant's, not the {message.role}'s")
    if message.tool_calls:
        raise unsupported("continue_final_message", "a message with tool calls has ended; send their results")


def _tool_choice(request: ChatRequest, tools: Sequence[Mapping[str, Any]]) -> ToolChoice:
    given, parallel = request.tool_choice, request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    if given in ("", "auto", "none"):
        return ToolChoice(parallel=parallel or given == "none" or not tools)
    if given == "required":
        if not tools:
            raise invalid("tool_choice", '"required" needs tools')
        return ToolChoice(required=True, parallel=parallel)
    match read_json(given, "tool_choice") if given.startswith("{") else None:
        # The second form is that of OpenAI's Responses API.
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            if all(tool["function"]["name"] != name for tool in tools):
                raise invalid("tool_choice", f"{name!r} is not in tools")
            return ToolChoice(required=True, name=name, parallel=False)
    problem = 'give "auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise unsupported("tool_choice", f"{problem}, not {given!r}")


def _read_tools(texts: tuple[str, ...]) -> Tools:
    return Tools(_tool(text, f"tools[{index}]") for index, text in enumerate(texts))


_recent_tools = lru_cache(maxsize=32)(_read_tools)


def _tool(text: str, path: str) -> dict[str, Any]:
    match tool := read_json(text, path):
        case {"type": "function", "function": {"name": str(name)}} if name:
            return dict(tool)
    raise invalid(path, 'must be {"type": "function", "function": {"name": ..., "parameters": ...}}')
