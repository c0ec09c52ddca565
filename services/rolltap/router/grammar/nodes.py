"""The parts that a grammar is built from. Each stands for a set of texts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True, eq=False)
class Text:
    """Exactly this text. It may come from a request, so it never stands for a special token."""

    text: str


@dataclass(frozen=True, eq=False)
class Regex:
    pattern: str


@dataclass(frozen=True, eq=False)
class Json:
    """A value of this JSON Schema. If `lenient`, keywords that cannot be enforced are ignored, and else refused."""

    schema: Mapping[str, Any]
    lenient: bool = False


@dataclass(frozen=True, eq=False)
class Bare:
    """A string without quotes or escapes, and then the markup `closer`. The string holds none of `excluded`."""

    closer: str
    excluded: tuple[str, ...]
    patterns: tuple[str, ...] = ()  # it matches each of these


@dataclass(frozen=True, eq=False)
class Chain:
    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class OneOf:
    options: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Maybe:
    part: "Node"
    repeats: bool = False  # whether it may come more than once


# A plain string is a chat format's markup, in which a special token's name stands for that token.
Node: TypeAlias = str | Text | Regex | Json | Bare | Chain | OneOf | Maybe

# Bounded, because a model that has lost its way may otherwise write whitespace until it runs out of tokens.
SPACE = Maybe(Regex(r"[ \n]{1,4}"))


def chain(*parts: Node) -> Node:
    """Joins nodes, and flattens the chains among them."""
    flat = [each for part in parts for each in (part.parts if isinstance(part, Chain) else [part]) if each != ""]
    return flat[0] if len(flat) == 1 else Chain(tuple(flat))


def one_of(options: Iterable[Node]) -> Node:
    listed = tuple(options)
    return listed[0] if len(listed) == 1 else OneOf(listed)


def one_or_more(part: Node, separator: Node) -> Node:
    return chain(part, Maybe(chain(separator, part), repeats=True))
