"""The checks of `rolltap check-template`: a session's joins must match the template's rendering of a whole chat."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import takewhile
from operator import eq

from rolltap._wire.errors import RolltapError
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.families.base import ChatFamily
from rolltap.v1.chat_pb2 import Message, ToolCall

_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather now", "parameters": _CITY}}]
_SYSTEM = Message(role="system", content="Answer as a forecaster would")
_EARLIER = (
    Message(role="user", content="Good morning to you"),
    Message(role="assistant", content="Good morning"),
    Message(role="user", content="What is the weather like"),
)
_REPLY = Message(role="assistant", content="It depends on Zanzibar")
_FOLLOW_UP = Message(role="user", content="Tell me more about that")
_REASONING = "They gave no city"
_NO_TOKEN = -1


@dataclass(frozen=True)
class Result:
    check: str
    verdict: str  # ok, skipped or FAILED
    reason: str = ""


class TemplateCheck:
    def __init__(self, family: ChatFamily) -> None:
        self._family = family
        self._template = family.template
        self._variables = {"strftime_now": datetime.now().astimezone().strftime}
        self._takes_system = self._shows([_SYSTEM, *_EARLIER], _SYSTEM.content)
        self._earlier = [_SYSTEM, *_EARLIER] if self._takes_system else [*_EARLIER]

    def results(self) -> list[Result]:
        thoughtful = Message(role="assistant", content=_REPLY.content, reasoning_content=_REASONING)
        return [
            self._compare("user follow-up", [_REPLY, _FOLLOW_UP]),
            self._compare("one tool result", _tool_round("Oslo")),
            self._compare("several tool results", _tool_round("Oslo", "Lima")),
            self._compare("a second tool round", _tool_round("Lima"), before=_tool_round("Oslo")),
            self._compare("a reply with reasoning", [thoughtful, _FOLLOW_UP]),
            self._compare("a reply cut by length", [_REPLY, _FOLLOW_UP], cut=True),
            self._check_markers(),
        ]

    def notes(self) -> list[str]:
        """Returns remarks on template behaviour that may surprise, but does not make sessions unsafe."""
        inline = Message(role="assistant", content=f"<think>{_REASONING}</think>{_REPLY.content}")
        late = Message(role="system", content="Use degrees Celsius now")
        notes = []
        if self._shows([*self._earlier, _REPLY, _FOLLOW_UP], _REPLY.content):
            if not self._shows([*self._earlier, inline, _FOLLOW_UP], _REASONING):
                notes.append("The template strips earlier reasoning. A session keeps it.")
            try:
                self._join([*self._earlier, _REPLY, late, _FOLLOW_UP], len(self._earlier))
            except RolltapError:
                notes.append("The template has no place for a system message after a reply. A session refuses one.")
        if not self._takes_system:
            notes.append("The template has no system role.")
        if not self._family.stop_token_ids:
            notes.append("No token closes a reply, so only the model's end-of-text token or a stop string ends one.")
        return notes

    def _compare(
        self, check: str, said: Sequence[Message], *, before: Sequence[Message] = (), cut: bool = False
    ) -> Result:
        """Checks the join after a reply. `said` is that reply and the messages that follow it."""
        earlier = [*self._earlier, *before]
        try:
            whole = self._template.render(self._conversation([*earlier, *said]))
        except RolltapError as refusal:  # a template may lack tool support, which skips the check
            return Result(check, "skipped" if said[0].tool_calls else "FAILED", _cause(refusal))
        try:
            fault = self._find_fault([*earlier, *said], len(earlier), whole, cut=cut)
        except RolltapError as refusal:
            fault = _cause(refusal)
        return Result(check, "FAILED" if fault else "ok", fault)

    def _find_fault(self, messages: Sequence[Message], index: int, whole: str, *, cut: bool) -> str:
        conversation, reply = self._conversation(messages), messages[index]
        text, ids = self._join(messages, index)
        # The expected join is the template's text after the reply's last word, which may be in a call's arguments.
        last_word = re.findall(r"\w+", reply.tool_calls[-1].arguments if reply.tool_calls else reply.content)[-1]
        last_word = last_word if last_word in whole else reply.content
        wanted, call_end = whole.rpartition(last_word)[2], ""
        if reply.tool_calls:
            alone = self._template.render_history(replace(conversation, messages=messages[: index + 1]))
            call_end = alone.rpartition(last_word)[2]
        if not (wanted.endswith(text) and call_end.startswith(wanted.removesuffix(text))):
            return _difference(text, wanted)

        first = self._template.render_history(replace(conversation, messages=messages[: 1 + self._takes_system]))
        if not whole.startswith(first.partition(_EARLIER[0].content)[0]):
            return "the template rewrites the start of the prompt as the conversation grows"

        closer = self._template.tokens.encode(text.lstrip()).tolist()[:1]
        if closer and closer[0] in self._template.added_tokens and not cut:
            ids = closer + self._join(messages, index, closer[0])[1]
        if ids and self._template.tokens.encode(whole)[-len(ids) :].tolist() != ids:
            return "the join has the template's text, but other token ids than it has in the whole prompt"
        return ""

    def _check_markers(self) -> Result:
        check = "markers in text"
        markers = {
            token_id: text
            for token_id, text in self._template.added_tokens.items()
            if text in self._template.source and text not in self._family.markers and len(text.strip()) > 1
        }

        def found(content: str) -> list[int]:
            _, ids = self._join([*self._earlier, _REPLY, Message(role="user", content=content)], len(self._earlier))
            return [token_id for token_id in ids if token_id in markers]

        try:
            if found(f"Quote {''.join(markers.values())} back") != found("Quote this back"):
                return Result(check, "FAILED", "a marker in a user's text becomes the marker's token")
        except RolltapError as refusal:
            return Result(check, "FAILED", _cause(refusal))
        return Result(check, "ok")

    def _conversation(self, messages: Sequence[Message]) -> Conversation:
        return Conversation(messages, _TOOLS if any(m.tool_calls for m in messages) else (), self._variables)

    def _join(self, messages: Sequence[Message], index: int, last_token_id: int = _NO_TOKEN) -> tuple[str, list[int]]:
        text, ids = self._family.join(self._conversation(messages), index, last_token_id, "")
        return text, ids.tolist()

    def _shows(self, messages: Sequence[Message], text: str) -> bool:
        try:
            return text in self._template.render(self._conversation(messages))
        except RolltapError:
            return False


def _tool_round(*cities: str) -> list[Message]:
    # Mistral's templates want ids of nine characters.
    calls = [ToolCall(id=f"call0{city.lower()}", name="weather", arguments=f'{{"city": "{city}"}}') for city in cities]
    results = [Message(role="tool", content=f"It is {9 + n} degrees", tool_call_id=c.id) for n, c in enumerate(calls)]
    return [Message(role="assistant", content=f"Looking up {cities[-1].upper()}", tool_calls=calls), *results]


def _cause(refusal: RolltapError) -> str:
    return " ".join(str(refusal).removeprefix(f"{refusal.field}: ").split())


def _difference(joined: str, wanted: str) -> str:
    """Quotes both texts around their last difference."""
    shared = sum(takewhile(bool, map(eq, reversed(joined), reversed(wanted))))
    end = -max(shared - 12, 0) or None
    return f"a session would write {joined[:end][-48:]!r} where the template writes {wanted[:end][-48:]!r}"
