"""The body fields that chat completions and Responses share, and their conversion to a `Conversation`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pydantic

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.messages import json_values, to_json, to_messages
from rolltap._wire.tensors import Array
from rolltap.router.chat.conversation import MAX_TOOLS, Conversation, read_conversation
from rolltap.router.engines.options.fixed_fields import check_fixed, fixed
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.fields import token_array
from rolltap.router.fronts.http.openai.fields import OpenAiFields
from rolltap.router.fronts.http.token_lists import TokenList
from rolltap.router.served import ServedModel
from rolltap.v1.chat_pb2 import ChatRequest

_FIXED_IN_TOOLS = fixed(
    "every tool is shown to the model, which calls it directly and waits for the result",
    **{"defer_loading": (False,), "async": (False,), "allowed_callers": (["direct"],)},
)


class ConversationFields(OpenAiFields):
    token_field = "input_ids"

    tools: list[Json] = pydantic.Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = pydantic.Field(default_factory=dict)
    enable_thinking: bool | None = None
    stop_in_reasoning: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    add_special_tokens: bool = False
    input_ids: TokenList | None = None

    @property
    def token_ids(self) -> Array | None:
        return None if self.input_ids is None else token_array(self.input_ids)

    @pydantic.field_validator("tools", mode="before")
    @classmethod
    def _count_tools(cls, tools: object) -> object:
        """pydantic's own `max_length` would check the items first, and so not name the limit."""
        if isinstance(tools, list) and len(tools) > MAX_TOOLS:
            raise ValueError(f"give at most {MAX_TOOLS}, not {len(tools)}")
        return tools

    def conversation(
        self, model: ServedModel, messages: Sequence[Any], tools: Sequence[Json], effort: Any, field: str
    ) -> Conversation:
        """Builds the conversation. `effort` sets the template's `reasoning_effort`; errors about it name `field`."""
        if self.input_ids is None:  # before the texts are copied, which would stall other calls
            model.vocabulary.check_size(_least_characters(messages), model.info.context_length, "messages")
        if self.add_generation_prompt == self.continue_final_message:
            raise invalid("add_generation_prompt", "leave it out, or give it the opposite of continue_final_message")
        if self.add_special_tokens:
            raise unsupported("add_special_tokens", "the chat template writes any start token itself")
        for index, tool in enumerate(self.tools):
            check_fixed(tool, _FIXED_IN_TOOLS, f"tools[{index}].{{}}")
            if isinstance(function := tool.get("function"), dict):
                check_fixed(function, _FIXED_IN_TOOLS, f"tools[{index}].function.{{}}")

        variables, sources = dict(self.chat_template_kwargs), {}
        for name, value, source in (
            ("reasoning_effort", effort, field),
            ("enable_thinking", self.enable_thinking, "enable_thinking"),
        ):
            if value is not None:
                if variables.get(name) not in (None, value):
                    raise invalid(source, f"chat_template_kwargs gives {name} another value")
                variables[name], sources[name] = value, source
        chat = ChatRequest(
            messages=to_messages(messages),
            tools=map(to_json, tools),
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else to_json(self.tool_choice),
            chat_template_kwargs=json_values(variables),
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=self.continue_final_message,
            stop_in_reasoning=self.stop_in_reasoning,
        )
        return replace(read_conversation(chat), variable_fields=sources)


def _least_characters(messages: Sequence[Any]) -> int:
    """The length of the texts that any template writes whole. It may shorten the assistant's earlier replies."""
    contents = [each.get("content") for each in messages if isinstance(each, dict) and each.get("role") != "assistant"]
    parts = [part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict)]
    return sum(len(text) for text in (*contents, *(part.get("text") for part in parts)) if isinstance(text, str))
