"""The interface that every chat family implements."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from rolltap._wire.chunks import Delta
from rolltap._wire.tensors import Array
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.template import ChatTemplate
from rolltap.router.grammar.nodes import Node
from rolltap.router.grammar.phases import Phase


class Parser(Protocol):
    """Splits one reply into reasoning, content and tool calls, as its text arrives."""

    # After `finish`, the marker that would close whatever the reply left open, such as "</think>". Otherwise empty.
    open_marker: str
    # Whether the latest text is reasoning or its markers. None while it may yet turn out to open reasoning.
    in_reasoning: bool | None

    def feed(self, text: str) -> Delta:
        """Returns the part of the reply that no later text can change."""

    def finish(self) -> Delta:
        """Returns the text that the parser was still holding back."""


class ChatFamily(Protocol):
    """The rules of one kind of chat template. `head` and `join` may block, and may run on several threads at once."""

    markers: ClassVar[frozenset[str]]  # the tokens that a message may name, and which are not escaped there
    shown_tokens: frozenset[str]  # the special tokens that the parser must see, and which stay in a reply's text
    template: ChatTemplate
    stop_token_ids: frozenset[int]  # the tokenizer's added tokens that end a reply
    parser_names: Mapping[str, str]  # such as {"tool": "hermes"}, for the log and for `check-template`

    def __init__(self, template: ChatTemplate) -> None: ...

    @staticmethod
    def recognises(source: str) -> bool:
        """Whether the chat template with this Jinja source belongs to the family."""

    def tool_refusal(self, variables: Mapping[str, Any]) -> str:
        """Returns why a request with tools and these template variables is refused, or an empty string."""

    def head(self, conversation: Conversation) -> bytes:
        """Returns a digest of the text that the template writes before the first user message.

        Sessions store the digest, and reuse it while `joins.head_inputs` of the conversation stays the same.
        """

    def join(
        self, conversation: Conversation, reply_index: int, last_token_id: int, open_marker: str
    ) -> tuple[str, Array]:
        """Returns the text and token ids between the recorded reply `messages[reply_index]` and the next reply.

        `last_token_id` is the last token that the reply sampled, and `open_marker` is what its parser reported.
        """

    def parser(self, conversation: Conversation, prompt_end: str) -> Parser:
        """Returns a parser for one reply. `prompt_end` is the end of the prompt's text.

        If the conversation `continues`, the parser starts within the prefill's reasoning or content, and is fed that
        text first.
        """

    def phases(self, conversation: Conversation, content: Node | None, prompt_end: str) -> Phase:
        """Returns the grammar of a reply with this content, or with any, and the calls that `conversation` allows."""
