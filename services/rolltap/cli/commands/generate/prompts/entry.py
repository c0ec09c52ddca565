"""The type for one prompt of a file, and the helpers that every format shares."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

from rolltap._wire.errors import RolltapError
from rolltap._wire.messages import ROLES, to_messages

MAX_CHARACTERS = 1 << 24  # in a line, a cell or a JSON value
TOO_LONG = f"it has over {MAX_CHARACTERS:,} characters, which is the most"

Note: TypeAlias = Callable[[str], None]
"""Prints a note about a guess or a choice that was made for the user."""


class UnreadableError(Exception):
    def __init__(self, line: int | None, problem: str, unit: str = "line") -> None:
        """`line` is None for a problem with the whole file."""
        super().__init__(problem if line is None else f"{unit} {line}: {problem}")
        self.line = line
        self.problem = problem


@dataclass(frozen=True)
class Entry:
    line: int
    """The line on which the prompt starts, or its row in Parquet, counted from 1."""
    prompt: str | list[int] | list[dict[str, Any]]
    fields: dict[str, Any] = field(default_factory=dict)
    """The input's other fields or columns."""

    def __post_init__(self) -> None:
        if problem := _problem(self.prompt):
            raise UnreadableError(self.line, problem)

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt[0], dict)


def _problem(prompt: Any) -> str | None:
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        return "the prompt is empty"
    if isinstance(prompt, str):
        return "the prompt is not valid Unicode" if re.search("[\ud800-\udfff]", prompt) else None
    if isinstance(prompt, list) and all(type(item) is int for item in prompt):
        return None if min(prompt) >= 0 and max(prompt) < 1 << 31 else "a token id is negative or too large"
    if isinstance(prompt, list) and all(isinstance(item, dict) for item in prompt):
        try:
            to_messages(prompt)
        except RolltapError as failure:
            return str(failure)
        for index, message in enumerate(prompt):
            if (role := message.get("role")) not in ROLES:
                return f"messages[{index}].role must be one of {', '.join(ROLES)}, not {excerpt(role)}"
            if role == "user" and message.get("content") is None:  # a missing value, and not a deliberate ""
                return f"messages[{index}] has no content"
        return None if any(message.get("content") for message in prompt) else "the prompt is empty"
    return f"a prompt is a string, a list of token ids or a list of messages, not {excerpt(prompt)}"


def excerpt(value: object) -> str:
    """Returns a short repr of a value for an error message, with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 100 else text[:97] + "..."


@lru_cache(1024)  # every row looks up the same few names
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def matching(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    plain = {plain_name(name) for name in wanted}
    return [index for index, name in enumerate(names) if plain_name(name) in plain]
