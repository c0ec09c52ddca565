"""Converts a request's system prompt and messages to chat messages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from rolltap._wire.messages import to_json
from rolltap.router.engines.options.fixed_fields import check_fixed, fixed
from rolltap.router.fronts.http.anthropic.parts import Block, read_block, read_blocks, read_part
from rolltap.router.fronts.http.anthropic.thinking import hidden_in
from rolltap.router.fronts.http.anthropic.tools import Tools
from rolltap.router.fronts.http.bodies import Json, Strict
from rolltap.v1.chat_pb2 import Message, ToolCall

# Claude Code opens its system prompt with this line, which Anthropic's service removes. It can differ in each request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_FIXED = {
    **fixed("a reply cites nothing", citations=([],)),
    **fixed("the model calls a tool directly, by its name", ["toolset_name"], caller=({"type": "direct"},)),
    **fixed("a message stays in the prompt", clear_at=("never",)),
    **fixed("a call has one result", status=("completed", "failed")),
}


class _Text(Block):
    text: str
    citations: list[Any] | None = None


class _Thought(Block):
    thinking: str
    signature: str = ""


class _Call(Block):
    id: str
    name: str
    input: Json
    caller: Json | None = None
    toolset_name: str | None = None


class _Result(Block):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False
    status: str | None = None
    toolset_name: str | None = None


class _Reference(Block):
    tool_name: str


class _Addition(Block):
    tool: Json


class _AddedTool(Strict):
    type: str
    name: str


class _Effort(Strict):
    effort: str | None = None


class _Message(Strict):
    role: Literal["user", "assistant"]
    content: str | list[Any]


class _SystemMessage(Strict):
    role: Literal["system"]
    content: str | list[Any] = ""
    output_config: _Effort = _Effort()
    clear_at: str | None = None


_Models = Mapping[str, type[Block]]
_BLOCKS_BY_ROLE: Mapping[str, _Models] = {
    "system": {"text": _Text, "tool_addition": _Addition},
    "user": {"text": _Text, "tool_result": _Result},
    "assistant": {"text": _Text, "thinking": _Thought, "tool_use": _Call},
}
_RESULT_BLOCKS: _Models = {"text": _Text, "tool_reference": _Reference}


@dataclass
class _Draft:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""
    failed: bool = False

    def message(self) -> Message:
        # A reply's blocks are pieces of what the model wrote. Other blocks are texts of their own.
        content = ("" if self.role == "assistant" else "\n\n").join(filter(None, self.texts))
        return Message(
            role=self.role,
            content=f"Error: {content}" if self.failed else content,  # templates have no flag for a failed call
            reasoning_content="".join(self.thoughts),
            tool_calls=self.calls,
            tool_call_id=self.call_id,
        )


class History:
    """Consecutive blocks of one role make one message, and each tool result makes its own."""

    def __init__(self, system: str | list[Any], messages: list[Any], tools: Tools) -> None:
        self.effort: str | None = None  # from the last system message that sets it
        self._tools = tools
        self._drafts: list[_Draft] = []
        for block, path in read_blocks(system, "system", {"text": _Text}):
            self._add_block("system", block.model_copy(update={"text": _BILLING_LINE.sub("", block.text)}), path)
        for index, message in enumerate(messages):
            self._add_message(message, f"messages[{index}]")

    @property
    def least_characters(self) -> int:
        """The length of the texts that any template writes whole. It may shorten the assistant's earlier replies."""
        return sum(len(text) for draft in self._drafts if draft.role != "assistant" for text in draft.texts)

    def messages(self) -> list[Message]:
        return [draft.message() for draft in self._drafts]

    def _add_message(self, given: Any, path: str) -> None:
        message: _Message | _SystemMessage
        if isinstance(given, dict) and given.get("role") == "system":
            message = read_part(_SystemMessage, given, path)
            check_fixed(vars(message), _FIXED, f"{path}.{{}}")
            self.effort = message.output_config.effort or self.effort
        else:
            message = read_part(_Message, given, path)
            if not message.content:  # an empty reply has no blocks, and is still a turn
                self._draft(message.role)
        for block, block_path in read_blocks(message.content, f"{path}.content", _BLOCKS_BY_ROLE[message.role]):
            self._add_block(message.role, block, block_path)

    def _add_block(self, role: str, block: Block, path: str) -> None:
        check_fixed(vars(block), _FIXED, f"{path}.{{}}")
        match block:
            case _Text() if block.text or role != "system":
                self._draft(role).texts.append(block.text)
            case _Addition():
                name = read_block(block.tool, f"{path}.tool", {"tool_reference": _AddedTool}).name
                self._draft(role).texts += ["You may now call this tool:", self._tools.definition(name, f"{path}.tool")]
            case _Thought():
                self._draft(role).thoughts.append(block.thinking or hidden_in(block.signature, f"{path}.signature"))
            case _Call():
                self._draft(role).calls.append(ToolCall(id=block.id, name=block.name, arguments=to_json(block.input)))
            case _Result():
                texts = [
                    self._result_text(*each) for each in read_blocks(block.content, f"{path}.content", _RESULT_BLOCKS)
                ]
                failed = block.is_error or block.status == "failed"
                self._drafts.append(_Draft("tool", texts, call_id=block.tool_use_id, failed=failed))

    def _result_text(self, block: Block, path: str) -> str:
        check_fixed(vars(block), _FIXED, f"{path}.{{}}")
        if isinstance(block, _Reference):
            return self._tools.definition(block.tool_name, f"{path}.tool_name")
        return cast(_Text, block).text

    def _draft(self, role: str) -> _Draft:
        """The message that takes the next block of this role.

        Many templates refuse a system message in mid-conversation, or move it to the top. So its text goes at the end
        of the user's message or tool result before it, or else into a new user's message.
        """
        last = self._drafts[-1] if self._drafts else None
        if last and (last.role == role or (role == "system" and last.role != "assistant")):
            return last
        self._drafts.append(_Draft("user" if last and role == "system" else role))
        return self._drafts[-1]
