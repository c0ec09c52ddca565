"""The families whose replies are a series of messages: gpt-oss, Muse and Inkling."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from rolltap._wire.tensors import Array
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.families.base import Parser
from rolltap.router.chat.families.default import LEAVES_TOOLS_OUT, DefaultFamily
from rolltap.router.chat.joins import NO_TOKEN
from rolltap.router.chat.reply_grammar import channel_phases
from rolltap.router.chat.template import ChatTemplate
from rolltap.router.grammar.nodes import Node
from rolltap.router.grammar.phases import Phase
from rolltap.router.parsing import CHANNEL_FORMATS, ChannelParser
from rolltap.router.parsing.formats.kinds import Part


class ChannelFamily(DefaultFamily):
    def __init__(self, template: ChatTemplate, *, parses_calls: bool = True) -> None:
        super().__init__(template)
        self._form = form = next(form for form in CHANNEL_FORMATS if form.recognises(template.source))
        self._parses_calls = parses_calls
        self.shown_tokens = template.tokens_within(form.markers)
        # The token after an answer in the template's history may be the closer, which also follows reasoning.
        self.stop_token_ids = template.ids_of(form.ends)
        self._closing_ids = self.stop_token_ids | template.ids_of([form.closer])
        self.parser_names = {"reasoning": form.name, "tool": form.name if parses_calls else "none"}

    @staticmethod
    def recognises(source: str) -> bool:
        return any(form.recognises(source) for form in CHANNEL_FORMATS)

    def tool_refusal(self, variables: Mapping[str, Any]) -> str:
        return "" if self.template.shows_tools(variables) else LEAVES_TOOLS_OUT

    def join(
        self, conversation: Conversation, reply_index: int, last_token_id: int, open_marker: str
    ) -> tuple[str, Array]:
        if last_token_id not in self.stop_token_ids:
            return super().join(conversation, reply_index, last_token_id, open_marker)
        # The model closed its turn, perhaps not as the history would: gpt-oss samples <|return|> in place of <|end|>.
        text, ids = super().join(conversation, reply_index, NO_TOKEN, "")
        closers = [self.template.added_tokens[each] for each in takewhile(self._closing_ids.__contains__, ids.tolist())]
        return text.removeprefix("".join(closers)), ids[len(closers) :]

    def parser(self, conversation: Conversation, prompt_end: str) -> Parser:
        tools = conversation.tools if self._parses_calls and conversation.parses_calls else ()
        part = Part.REASONING if conversation.continues_reasoning else Part.CONTENT
        return ChannelParser(self._form, tools, inside=part if conversation.continues else None)

    def phases(self, conversation: Conversation, content: Node | None, prompt_end: str) -> Phase:
        return channel_phases(self._form, conversation, content)
