"""The checks of `rolltap check-template`: replies must parse, and joins must match the template's whole chat."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import takewhile
from operator import eq

from rolltap._wire.errors import RolltapError
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.families.base import ChatFamily
from rolltap.router.chat.joins import NO_TOKEN
from rolltap.router.chat.round_trip import TOOLS, NoExample, RoundTrip
from rolltap.v1.chat_pb2 import Message, ToolCall

_SYSTEM = Message(role="system", content="Answer as a forecaster would")
_EARLIER = (
    Message(role="user", content="Good morning to you"),
    Message(role="assistant", content="Good morning"),
    Message(role="user", content="What is the weather like"),
)
_REPLY = Message(role="assistant", content="It depends on Zanzibar")
_FOLLOW_UP = Message(role="user", content="Tell me more about that")
_REASONING = "They gave no city"


@dataclass(frozen=True)
class Result:
    check: str
    verdict: str  # ok, skipped, refused or FAILED
    reason: str = ""


class TemplateCheck:
    def __init__(self, family: ChatFamily) -> None:
        self._family = family
        self._template = family.template
        self._variables = {"strftime_now": datetime.now().astimezone().strftime}
        self._takes_system = self._shows([_SYSTEM, *_EARLIER], _SYSTEM.content)
        self._earlier = [_SYSTEM, *_EARLIER] if self._takes_system else [*_EARLIER]
        reply, result = _tool_round("Oslo")
        after_result = self._rendered([*self._earlier, reply, result]).partition(result.content)[2]
        self._moves_content = reply.content in after_result  # as Gemma 4's does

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
            *self.round_trips(),
        ]

    def round_trips(self) -> list[Result]:
        """Parses an answer, and a reply with calls, as the template writes them."""
        trip, calls = RoundTrip(self._family), "parsing calls"
        refusal = self._family.tool_refusal({})
        return [
            _judged("parsing an answer", trip.answer_fault),
            Result(calls, "refused", refusal) if refusal else _judged(calls, trip.calls_fault),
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
        if self._family.tool_refusal({}):
            notes.append("Sessions with tools will not work, because the router refuses a request that has tools.")
        if self._moves_content:
            notes.append("The template writes a reply's text after its tool results. A session keeps it before.")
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
        if self._moves_content and said[0].tool_calls:
            said = [Message(role="assistant", tool_calls=said[0].tool_calls), *said[1:]]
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
        words = re.findall(r"\w+", reply.content)[-1:] + [json.loads(c.arguments)["city"] for c in reply.tool_calls]
        last_word = max(words, key=whole.rfind)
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
        return Conversation(messages, TOOLS if any(m.tool_calls for m in messages) else (), self._variables)

    def _join(self, messages: Sequence[Message], index: int, last_token_id: int = NO_TOKEN) -> tuple[str, list[int]]:
        text, ids = self._family.join(self._conversation(messages), index, last_token_id, "")
        return text, ids.tolist()

    def _shows(self, messages: Sequence[Message], text: str) -> bool:
        return text in self._rendered(messages)

    def _rendered(self, messages: Sequence[Message]) -> str:
        try:
            return self._template.render(self._conversation(messages))
        except RolltapError:
            return ""


def _tool_round(*cities: str) -> list[Message]:
    # Mistral's templates want ids of nine characters.
    calls = [ToolCall(id=f"call0{city.lower()}", name="weather", arguments=f'{{"city": "{city}"}}') for city in cities]
    results = [Message(role="tool", content=f"It is {9 + n} degrees", tool_call_id=c.id) for n, c in enumerate(calls)]
    return [Message(role="assistant", content=f"Looking up {cities[-1].upper()}", tool_calls=calls), *results]


def _judged(check: str, find_fault: Callable[[], str]) -> Result:
    try:
        fault = find_fault()
    except NoExample as lack:
        return Result(check, "skipped", " ".join(str(lack).split()))
    except RolltapError as refusal:
        fault = _cause(refusal)
    return Result(check, "FAILED" if fault else "ok", fault)


def _cause(refusal: RolltapError) -> str:
    return " ".join(str(refusal).removeprefix(f"{refusal.field}: ").split())


def _difference(joined: str, wanted: str) -> str:
    """Quotes both texts around their last difference."""
    shared = sum(takewhile(bool, map(eq, reversed(joined), reversed(wanted))))
    end = -max(shared - 12, 0) or None
    return f"a session would write {joined[:end][-48:]!r} where the template writes {wanted[:end][-48:]!r}"
