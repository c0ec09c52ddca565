"""Converts a request's tools to the form that chat templates take."""

from collections.abc import Sequence
from typing import Any, Literal

import pydantic

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.messages import to_json
from rolltap.router.chat.conversation import MAX_TOOLS
from rolltap.router.engines.options.fixed_fields import check_fixed, fixed
from rolltap.router.fronts.http.anthropic.parts import CacheControl, read_part
from rolltap.router.fronts.http.bodies import Json, Strict

_FIXED = fixed("the model calls a tool directly", allowed_callers=(["direct"],))


class _Tool(Strict):
    type: str = "custom"
    name: str = pydantic.Field(min_length=1)
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] | None = None
    defer_loading: bool = False
    allowed_callers: list[str] | None = None
    strict: bool = False
    # These change nothing: a call is sent whole.
    eager_input_streaming: bool = False
    cache_control: CacheControl | None = None


class _Choice(Strict):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Tools:
    """A deferred tool stays out of the top of the prompt, and is spelled out where a message refers to it.

    So an agent that loads a tool in mid-episode keeps its cached prefix, and its session keeps one sample.
    """

    def __init__(self, tools: Sequence[Any]) -> None:
        if len(tools) > MAX_TOOLS:
            raise invalid("tools", f"give at most {MAX_TOOLS}, not {len(tools)}")
        self.shown: list[str] = []  # as JSON
        self.deferred: list[Json] = []
        self._definitions: dict[str, str] = {}
        for index, given in enumerate(tools):
            self._add(given, f"tools[{index}]")
        if self.deferred and not self.shown:
            raise invalid("tools", "at least one tool must not have defer_loading")

    def definition(self, name: str, path: str) -> str:
        if name not in self._definitions:
            raise invalid(path, f"{name!r} is not in tools")
        return self._definitions[name]

    def _add(self, given: Any, path: str) -> None:
        if isinstance(given, dict) and (kind := given.get("type")) not in (None, "custom"):
            raise unsupported(f"{path}.type", f"only tools with their own input_schema are served, not {kind!r}")
        tool = read_part(_Tool, given, path)
        check_fixed(vars(tool), _FIXED, f"{path}.{{}}")
        if tool.name in self._definitions:
            raise invalid(f"{path}.name", f"another tool is named {tool.name!r}")
        description = tool.description
        if tool.input_examples:  # many templates write only a tool's name, description and parameters
            description = f"{description or ''}\n\nExample inputs: {to_json(tool.input_examples)}".lstrip()
        described = {} if description is None else {"description": description}
        schema = {"parameters": tool.input_schema, **({"strict": True} if tool.strict else {})}
        function = {"type": "function", "function": {"name": tool.name, **described, **schema}}
        self._definitions[tool.name] = to_json(function)
        if tool.defer_loading:
            self.deferred.append(function)
        else:
            self.shown.append(self._definitions[tool.name])


def read_choice(given: Json) -> tuple[str, bool]:
    """Returns the `tool_choice` and `parallel_tool_calls` of a ChatRequest."""
    choice = read_part(_Choice, given, "tool_choice")
    if (choice.name is None) == (choice.type == "tool"):
        raise invalid("tool_choice.name", 'the type "tool" needs it, and no other type takes it')
    names = {"any": "required", "tool": to_json({"type": "function", "function": {"name": choice.name}})}
    return names.get(choice.type, choice.type), not choice.disable_parallel_tool_use
