"""Checks that a reply, as the template writes it, is parsed back, and that a session goes on as the template would."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from rolltap._wire.chunks import Delta
from rolltap._wire.errors import RolltapError
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.families.base import ChatFamily
from rolltap.router.chat.joins import NO_TOKEN
from rolltap.v1.chat_pb2 import Message, ToolCall

_TYPES = {"city": "string", "days": "integer", "hourly": "boolean", "zone": "object"}
_PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": f"The {name}"} for name, kind in _TYPES.items()},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather", "parameters": _PARAMETERS}}]
_ARGUMENTS = ({"city": "São Paulo", "days": 3, "hourly": True, "zone": {"at": [1.5, "N"]}}, {"city": "1770"})
_QUESTION = Message(role="user", content="What is the weather like")
_REASONING, _ANSWER = "They gave no city", "It depends on Zanzibar"

_Parsed = tuple[str, str, list[tuple[str, Any]]]  # reasoning, content, and each call's name and arguments


class NoExample(Exception):
    """The template gives no example of such a reply. The message says why."""


@dataclass(frozen=True)
class Example:
    """A reply as the model would sample it."""

    conversation: Conversation  # a question, the reply, and any results of its calls
    prompt: str
    output: str  # without the token that ends it
    end: int  # that token, or NO_TOKEN
    rest: str  # what the template writes after that token


class RoundTrip:
    """Each check returns its fault, or an empty string. It may raise NoExample."""

    def __init__(self, family: ChatFamily) -> None:
        self._family = family
        self._template = template = family.template
        ends = family.stop_token_ids | template.ids_of([template.end_of_text])
        self._ends = {template.added_tokens[end]: end for end in ends}
        self._clock = {"strftime_now": datetime.now().astimezone().strftime}

    def answer_fault(self) -> str:
        example = self._example([[Message(role="assistant", content=_ANSWER)]])
        return self.parsing_fault(example)

    def calls_fault(self) -> str:
        example = self._example([_tool_round(_ARGUMENTS), _tool_round(_ARGUMENTS[:1])])  # some write only one call
        return self.parsing_fault(example) or self._join_fault(example)

    def parsing_fault(self, example: Example) -> str:
        """Parses the output whole, by the character, and cut in two at every place."""
        text = example.output
        for hidden in self._template.special_tokens - self._family.shown_tokens:
            text = text.replace(hidden, "")
        reply = example.conversation.messages[1]
        wanted = _parsed(Delta(reply.reasoning_content, reply.content, list(reply.tool_calls)))
        for pieces in ([text], list(text), *([text[:at], text[at:]] for at in range(1, len(text)))):
            parser = self._family.parser(example.conversation, example.prompt)
            if (found := _parsed(Delta.join([*map(parser.feed, pieces), parser.finish()]))) != wanted:
                return f"the reply {example.output!r} is read as {found!r}"
        return ""

    def _join_fault(self, example: Example) -> str:
        text, ids = self._family.join(example.conversation, 1, example.end, "")
        if text != example.rest:
            return f"after the calls, a session would write {text!r} where the template writes {example.rest!r}"
        whole = self._template.tokens.encode(self._template.render(example.conversation))
        if whole[len(whole) - len(ids) :].tolist() != ids.tolist():
            return "the join after the calls has other token ids than it has in the whole prompt"
        return ""

    def _example(self, candidates: Sequence[Sequence[Message]]) -> Example:
        """Returns the fullest of these replies that the template writes whole, and as it would follow its prompt."""
        problem = ""
        for conversation in self._variants(candidates):
            try:
                return self._written(conversation)
            except (NoExample, RolltapError) as failure:
                problem = str(failure)
        raise NoExample(problem)

    def _variants(self, candidates: Sequence[Sequence[Message]]) -> Iterator[Conversation]:
        for reasoning, thinks in ((_REASONING, True), ("", False), ("", True)):
            variables = {**self._clock, "enable_thinking": thinks, "thinking": thinks}
            for reply, *results in candidates:
                said = Message(reasoning_content=reasoning)
                said.MergeFrom(reply)
                yield Conversation([_QUESTION, said, *results], TOOLS if results else (), variables)

    def _written(self, conversation: Conversation) -> Example:
        template, reply = self._template, conversation.messages[1]
        prompt = template.render(replace(conversation, messages=[_QUESTION]))
        whole = template.render(conversation) if reply.tool_calls else template.render_history(conversation)
        written = whole.removeprefix(prompt)
        cities = [json.loads(call.arguments)["city"][-4:] for call in reply.tool_calls]
        if not all(text in written for text in (reply.reasoning_content, reply.content, *cities)):
            raise NoExample("the chat template leaves out such a reply")
        if not whole.startswith(prompt):
            raise NoExample("the chat template starts a past reply otherwise than a new one")
        if end := re.search("|".join(map(re.escape, self._ends)) or "(?!)", written):
            return Example(conversation, prompt, written[: end.start()], self._ends[end[0]], written[end.end() :])
        if reply.tool_calls:
            rest = self._family.join(conversation, 1, NO_TOKEN, "")[0]
        else:
            rest = written.rpartition(reply.content)[2]
        return Example(conversation, prompt, written.removesuffix(rest), NO_TOKEN, rest)


def _tool_round(arguments: Sequence[Any]) -> list[Message]:
    # Mistral's templates want ids of nine characters, and Kimi's model writes the name in the id.
    calls = [
        ToolCall(id=f"weather:{index}", name="weather", arguments=json.dumps(each))
        for index, each in enumerate(arguments)
    ]
    results = [Message(role="tool", content=f"It is {9 + n} degrees", tool_call_id=c.id) for n, c in enumerate(calls)]
    return [Message(role="assistant", tool_calls=calls), *results]


def _parsed(delta: Delta) -> _Parsed:
    calls = [(call.name, json.loads(call.arguments)) for call in delta.tool_calls]
    return delta.reasoning_content.strip(), delta.content.strip(), calls
