"""Parses a reply that goes on from a prefill: the assistant's last message, which the prompt leaves unfinished."""

from collections.abc import Callable

from rolltap._wire.chunks import Delta
from rolltap._wire.errors import unsupported
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.families.base import ChatFamily, Parser
from rolltap.v1.chat_pb2 import Message


def prefill_text(conversation: Conversation) -> str:
    last = conversation.messages[-1]
    return last.reasoning_content if conversation.continues_reasoning else last.content


def joined(prefill: Message, continuation: Message) -> Message:
    return Message(
        role="assistant",
        name=prefill.name,
        reasoning_content=prefill.reasoning_content + continuation.reasoning_content,
        content=prefill.content + continuation.content,
        tool_calls=continuation.tool_calls,
    )


def check_prefill(family: ChatFamily, conversation: Conversation) -> None:
    """Refuses a marker that the parser would act on, though the model sees it as plain characters."""
    text = prefill_text(conversation)
    if markers := sorted(marker for marker in family.shown_tokens - family.markers if marker in text):
        field = "reasoning_content" if conversation.continues_reasoning else "content"
        problem = f"a message that is continued cannot have the marker {markers[0]}; reasoning has a field of its own"
        raise unsupported(f"messages[{len(conversation.messages) - 1}].{field}", problem)


def check_constrained_prefill(family: ChatFamily, conversation: Conversation) -> None:
    """Refuses a prefill that has taken the reply past the point where its grammar could start."""
    text, field = prefill_text(conversation), "continue_final_message"
    if markers := sorted(marker for marker in family.markers if marker in text):
        raise unsupported(field, f"a constrained reply cannot go on from a message with the marker {markers[0]}")
    if text and conversation.tool_choice.required and not conversation.continues_reasoning:
        raise unsupported(field, "a required call comes with no content, so the message may have only reasoning")


class ContinuationParser:
    """A parser that has read the prefill, and whose deltas leave it out. A call that the prefill began comes whole."""

    def __init__(self, new_parser: Callable[[], Parser], prefill: str) -> None:
        self._parser, trial = new_parser(), new_parser()
        self.prefilled_content = self._parser.feed(prefill).content  # what of the prefill has proved to be content
        self.open_marker, self.in_reasoning = "", self._parser.in_reasoning
        trial.feed(prefill)
        held = trial.finish()
        # The end of the prefill that the parser holds back. It comes out first, unless it turns out to be markup.
        self._held = held.reasoning_content + held.content

    def feed(self, text: str) -> Delta:
        return self._without_prefill(self._parser.feed(text))

    def finish(self) -> Delta:
        return self._without_prefill(self._parser.finish())

    def _without_prefill(self, delta: Delta) -> Delta:
        self.open_marker, self.in_reasoning = self._parser.open_marker, self._parser.in_reasoning
        if not (self._held and delta):
            return delta
        held, self._held = self._held, ""
        text = delta.reasoning_content or delta.content
        if held.startswith(text) and not delta.tool_calls:
            held, self._held = text, held[len(text) :]
        if not text.startswith(held):
            return delta
        if delta.reasoning_content:
            return Delta(text[len(held) :], delta.content, delta.tool_calls)
        self.prefilled_content += held
        return Delta("", text[len(held) :], delta.tool_calls)
