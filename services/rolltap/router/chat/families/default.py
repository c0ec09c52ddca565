"""The family of most models: `Joiner` joins their turns, and `ReplyParser` reads a format from parsing/formats."""

from typing import ClassVar

from rolltap._wire.tensors import Array
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.families.base import ChatFamily, Parser
from rolltap.router.chat.joins import Joiner
from rolltap.router.chat.template import ChatTemplate
from rolltap.router.parsing import REASONING_FORMATS, TOOL_FORMATS, ReplyParser, detect_formats


class DefaultFamily(ChatFamily):
    markers: ClassVar[frozenset[str]] = frozenset(
        marker
        for form in (*REASONING_FORMATS.values(), *TOOL_FORMATS.values())
        if form
        for marker in (form.opener, form.closer)
    )

    def __init__(
        self, template: ChatTemplate, reasoning_parser: str | None = None, tool_parser: str | None = None
    ) -> None:
        """A parser that is not named is detected from the template's source."""
        reasoning, tool = detect_formats(template.source)
        self.template = template
        self.stop_token_ids = frozenset(() if template.end_of_turn is None else [template.end_of_turn])
        self.takes_tools = tool_parser is not None or tool != "none"
        self.parser_names = {"reasoning": reasoning_parser or reasoning, "tool": tool_parser or tool}
        self._joiner = Joiner(template)

    @staticmethod
    def recognises(source: str) -> bool:
        return True

    def head(self, conversation: Conversation) -> bytes:
        return self._joiner.head(conversation)

    def join(
        self, conversation: Conversation, reply_index: int, last_token_id: int, open_marker: str
    ) -> tuple[str, Array]:
        return self._joiner.join(conversation, reply_index, last_token_id, open_marker)

    def parser(self, conversation: Conversation, prompt_end: str) -> Parser:
        return ReplyParser(
            self.parser_names["reasoning"],
            self.parser_names["tool"],
            tools=conversation.tools if conversation.parses_calls else (),
            prompt=prompt_end,
            template_kwargs=conversation.variables,
        )
