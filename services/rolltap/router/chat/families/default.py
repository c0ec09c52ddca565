"""The family of most models: `Joiner` joins their turns, and `ReplyParser` reads a format from parsing/formats."""

from collections.abc import Mapping
from typing import Any, ClassVar

from rolltap._wire.tensors import Array
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.families.base import ChatFamily, Parser
from rolltap.router.chat.joins import Joiner
from rolltap.router.chat.reply_grammar import reply_phases
from rolltap.router.chat.template import ChatTemplate
from rolltap.router.grammar.nodes import Node
from rolltap.router.grammar.phases import Phase
from rolltap.router.parsing import REASONING_FORMATS, TOOL_FORMATS, ReplyParser, detect_formats

LEAVES_TOOLS_OUT = "the chat template leaves tools out of the prompt; give the router a --chat-template that shows them"
_UNKNOWN_FORMAT = (
    "the chat template has no tool format that the router knows; "
    "start it with --tool-parser (none returns calls as content)"
)


class DefaultFamily(ChatFamily):
    markers: ClassVar[frozenset[str]] = frozenset(["<think>", "</think>", "<tool_call>", "</tool_call>"])

    def __init__(
        self, template: ChatTemplate, reasoning_parser: str | None = None, tool_parser: str | None = None
    ) -> None:
        """A parser that is not named is detected from the template's source."""
        reasoning, tool = detect_formats(template.source)
        self.template = template
        self.parser_names = {"reasoning": reasoning_parser or reasoning, "tool": tool_parser or tool}
        forms = REASONING_FORMATS[reasoning_parser or reasoning], TOOL_FORMATS[tool_parser or tool]
        self.shown_tokens = self.markers | template.tokens_within([m for form in forms if form for m in form.markers])
        self.stop_token_ids = frozenset(() if template.end_of_turn is None else [template.end_of_turn])
        if written := forms[1] or TOOL_FORMATS[tool]:  # a model ends its calls in the same way if they are not parsed
            self.stop_token_ids |= template.ids_of(written.ends)
        self._named_tool_parser = tool_parser
        self._joiner = Joiner(template)

    @staticmethod
    def recognises(source: str) -> bool:
        return True

    def tool_refusal(self, variables: Mapping[str, Any]) -> str:
        if self._named_tool_parser not in (None, "none"):  # the messages may describe the tools
            return ""
        if not self.template.shows_tools(variables):
            return LEAVES_TOOLS_OUT
        return "" if self._named_tool_parser or self.parser_names["tool"] != "none" else _UNKNOWN_FORMAT

    def head(self, conversation: Conversation) -> bytes:
        return self._joiner.head(conversation)

    def join(
        self, conversation: Conversation, reply_index: int, last_token_id: int, open_marker: str
    ) -> tuple[str, Array]:
        return self._joiner.join(conversation, reply_index, last_token_id, open_marker)

    def parser(self, conversation: Conversation, prompt_end: str) -> Parser:
        if conversation.continues and (form := REASONING_FORMATS[self.parser_names["reasoning"]]):
            prompt_end = form.opener if conversation.continues_reasoning else form.closer
        return ReplyParser(
            self.parser_names["reasoning"],
            self.parser_names["tool"],
            tools=conversation.tools if conversation.parses_calls else (),
            prompt=prompt_end,
            template_kwargs=conversation.variables,
            calls_end_reasoning=not conversation.constrains_calls,
        )

    def phases(self, conversation: Conversation, content: Node | None, prompt_end: str) -> Phase:
        reasoning, tools = REASONING_FORMATS[self.parser_names["reasoning"]], TOOL_FORMATS[self.parser_names["tool"]]
        return reply_phases(reasoning, tools, conversation, content, prompt_end)
