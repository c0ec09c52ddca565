"""Computes the join: the tokens between a recorded reply and the next reply.

A session does not render its history again, because that could change tokens that were sampled. Instead, the template
renders the new messages after a short stand-in history, whose last reply is a random mark. The text after the mark is
the join.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from rolltap._wire.errors import RolltapError, unsupported
from rolltap._wire.messages import to_json
from rolltap._wire.tensors import Array
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.template import PROBE, ChatTemplate, new_mark
from rolltap.v1.chat_pb2 import Message, ToolCall

NO_TOKEN = -1  # stands for a last token that closes nothing

_QUESTION = Message(role="user", content=PROBE)
_TOOL_ROUND = (
    Message(role="assistant", tool_calls=[ToolCall(id="earlier00", name="earlier", arguments="{}")]),
    Message(role="tool", content=PROBE, tool_call_id="earlier00"),
)


class Joiner:
    """The default family's `head` and `join`. Both block, and may run on several threads at once."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._end_of_turn = template.added_tokens.get(
            NO_TOKEN if template.end_of_turn is None else template.end_of_turn, ""
        )
        # What the template was last seen to write from a call's mark through the end of the turn.
        self._call_ending = ""

    def head(self, conversation: Conversation) -> bytes:
        """Returns a digest of the text that the template writes before the first user message."""
        mark = new_mark()
        opening = [*_instructions(conversation.messages), Message(role="user", content=mark)]
        text = self._template.render_history(replace(conversation, messages=opening))
        return hashlib.blake2b(text.partition(mark)[0].encode(), digest_size=16).digest()

    def join(
        self, conversation: Conversation, reply_index: int, last_token_id: int, open_marker: str
    ) -> tuple[str, Array]:
        """Returns the text and token ids between the recorded reply `messages[reply_index]` and the next reply.

        `open_marker` closes reasoning that the reply left open. It is omitted if the model ended the turn itself.
        """
        text = self._after_reply(conversation, reply_index)
        sampled = self._template.added_tokens.get(last_token_id)
        if sampled and text.lstrip().startswith(sampled):
            # The sampled token is encoded too and then dropped, because it may absorb the spaces after it.
            return text.lstrip().removeprefix(sampled), self._template.tokens.encode(text.lstrip())[1:]
        return open_marker + text, self._template.tokens.encode_midway(open_marker + text)

    def _after_reply(self, conversation: Conversation, reply_index: int) -> str:
        """Returns everything that the template writes after the reply's text, starting with the end of its turn."""
        messages, mark = conversation.messages, new_mark()
        new, history = messages[reply_index + 1 :], [*_instructions(messages), _QUESTION]
        answered = any(message.role == "tool" for message in new)
        if answered and any(messages[index].role == "tool" for index in range(reply_index)):
            history += _TOOL_ROUND  # DeepSeek V3 formats the first round of tool results unlike later rounds

        def after(reply: Message) -> str:
            stand_in = replace(conversation, messages=[*history, reply, *new])
            return self._template.render_after(stand_in, mark, len(history) + 1, reply_index - len(history))

        plain = Message(role="assistant", content=mark)
        if not (answered and messages[reply_index].tool_calls):
            return after(plain)
        calls = [
            ToolCall(id=call.id, name=call.name, arguments=to_json({"value": mark}))
            for call in messages[reply_index].tool_calls
        ]
        for content in (mark, ""):  # Gemma 4's template writes a reply's content after the results of its calls
            calling = Message(role="assistant", content=content, tool_calls=calls)
            with suppress(RolltapError):
                after_calls = after(calling)
                break
        else:  # Llama 3.1's template refuses two calls in a reply, but the model can make them
            return after(plain)
        if (ending := self._call_ending) and after_calls.startswith(ending):
            return after_calls[len(ending) - len(self._end_of_turn) :]
        with suppress(RolltapError):
            if after_calls.endswith(text := after(plain)):
                if self._end_of_turn and text.startswith(self._end_of_turn):
                    self._call_ending = after_calls.removesuffix(text) + self._end_of_turn
                return text
        # The calls affect the text after them: the template either reads them to write their results, or ends a turn
        # with calls differently. So keep the calls in the stand-in, and cut their text off.
        alone = self._template.render_history(replace(conversation, messages=[*history, calling]))
        return self._skip_calls(after_calls, alone.rpartition(mark)[2].rstrip(), reply_index)

    def _skip_calls(self, text: str, ending: str, reply_index: int) -> str:
        """Removes the rest of the last tool call from the start of `text`, but keeps the token that ends the turn.

        `ending` is the rest of that call, followed by the end-of-turn token if the template has one.
        """
        if not text.startswith(ending):
            raise unsupported(f"messages[{reply_index}].tool_calls", "the chat template does not show where they end")
        last = self._template.tokens.encode(ending).tolist()[-1:]
        closer = self._template.added_tokens.get(last[0], "") if last else ""
        return text.removeprefix(ending if closer in self._template.markers else ending.removesuffix(closer))


def head_inputs(conversation: Conversation) -> bytes:
    """Returns a digest of the parts of a conversation that a chat family's `head` may depend on."""
    instructions = [message.SerializeToString() for message in _instructions(conversation.messages)]
    return hashlib.sha256(ascii([instructions, conversation.tools, conversation.variables]).encode()).digest()


def head_size(conversation: Conversation) -> int:
    """About how much text a join renders before the recorded reply."""
    instructions = sum(message.ByteSize() for message in _instructions(conversation.messages))
    return instructions + len(repr([conversation.tools, conversation.variables]))


def _instructions(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role in ("system", "developer"), messages))
