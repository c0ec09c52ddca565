"""The types that describe a format to a parser, and the steps that several formats share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from rolltap.router.grammar.arguments import Tool
from rolltap.router.grammar.nodes import Node
from rolltap.router.parsing import exact_json
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas

_NAME = re.compile(r"[^\s<>()\[\]{}]*")


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object
    id: str = ""  # empty, unless the format prescribes it


def make_call(name: object, arguments: object, call_id: str = "") -> Call:
    """Raises ValueError unless `name` is a non-empty string and `arguments` an object that encodes as JSON."""
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("a call needs a name and an object")
    (name + call_id).encode()  # raises for a lone surrogate
    return Call(name, exact_json.dumps(arguments), call_id)


def read_name(reader: Reader) -> Reading[str]:
    """Reads a tool's name that stands bare between markers, and the whitespace around it."""
    yield from reader.space()
    name = yield from reader.run(_NAME)
    yield from reader.space()
    return name


def read_block(reader: Reader, closer: str, read_call: Callable[[], Reading[Call]]) -> Reading[list[Call]]:
    """Reads calls with whitespace between them, through `closer`."""
    calls = []
    yield from reader.space()
    while not (yield from reader.accept(closer)):
        calls.append((yield from read_call()))
        yield from reader.space()
    return calls


def having(*texts: str) -> Callable[[str], bool]:
    """Recognises the templates whose source has all these texts."""
    return lambda source: all(text in source for text in texts)


@dataclass(frozen=True, kw_only=True)
class Format:
    opener: str
    closer: str
    # Whether a chat template's source is of this format.
    recognises: Callable[[str], bool]
    inner: tuple[str, ...] = ()  # the markers between the opener and the closer that may be special tokens

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, *self.inner


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(Format):
    # Whether a reply starts in reasoning even if neither the reply nor the prompt has the opener.
    starts_inside: bool
    # Given the chat_template_kwargs, whether reasoning that no answer follows is returned as content.
    may_be_content: Callable[[Mapping[str, Any]], bool] = lambda kwargs: False


@dataclass(frozen=True, kw_only=True)
class ToolFormat(Format):
    """With an empty opener, calls stand only at the start of the answer. With an empty closer, a call ends itself."""

    # Reads from after the opener through the closer. It should raise ValueError as soon as the text cannot be calls,
    # and the text that it has read then stays text.
    read_calls: Callable[[Reader, ToolSchemas], Reading[list[Call]]]
    # The grammar of a call, from after the opener through the closer. With a `block`, it is that of one call inside.
    write_call: Callable[[Tool], Node]
    # If calls share the opener and the closer: the markup after the opener, between two calls, and before the closer.
    block: tuple[str, Node, str] | None = None
    ends: tuple[str, ...] = ()  # the tokens that end a reply with calls, if not the one that ends any other reply


class Part(Enum):
    REASONING = auto()
    CONTENT = auto()


@dataclass(frozen=True, kw_only=True)
class ChannelFormat:
    """A reply that is a series of messages. Each has a header, which says what its body is."""

    name: str
    recognises: Callable[[str], bool]
    start: str  # begins each message but the first, which the prompt has begun
    inner: tuple[str, ...] = ()  # the markers within a header or a call
    bodies: tuple[str, ...]  # each of these ends a header
    closer: str  # ends a message, but not the reply
    ends: tuple[str, ...]  # the tokens that end the reply
    # Given a header with its last marker, the part of the reply that the body is, or the name of the tool it calls.
    route: Callable[[str], Part | str]
    # Like a tool format's, given that name.
    read_calls: Callable[[str, Reader, ToolSchemas], Reading[list[Call]]]
    # For grammars: the headers as they follow `start`, and a call with its header.
    reasoning_header: str
    content_headers: tuple[str, ...]
    write_call: Callable[[Tool], Node]

    @property
    def markers(self) -> tuple[str, ...]:
        return self.start, self.closer, *self.bodies, *self.inner
