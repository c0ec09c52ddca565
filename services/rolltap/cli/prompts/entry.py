"""One prompt of a file, and what every format shares."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from rolltap._wire.errors import RolltapError
from rolltap._wire.messages import ROLES, to_messages

MAX_CHARACTERS = 1 << 24  # in a line, a cell or a JSON value
TOO_LONG = f"it has over {MAX_CHARACTERS:,} characters, which is the most"
STRUCTURED_NAMES = ("messages", "prompt_token_ids", "token_ids", "input_ids")
PROMPT_NAMES = ("prompt", "prompts", *STRUCTURED_NAMES)
LIKELY_NAMES = ("text", "question", "problem", "instruction", "input", "query")

Note: TypeAlias = Callable[[str], None]
"""Tells the user of a choice that was made for them."""


class UnreadableError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass(frozen=True)
class Entry:
    line: int
    """Where it starts, from 1."""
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
        return None
    return f"a prompt is a string, a list of token ids or a list of messages, not {excerpt(prompt)}"


def excerpt(value: object) -> str:
    """Short, and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 100 else text[:97] + "..."


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def matching(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    plain = {plain_name(name) for name in wanted}
    return [index for index, name in enumerate(names) if plain_name(name) in plain]


def prompt_index(names: Sequence[str], column: str | None, line: int, note: Note) -> int:
    """Which of a row's or an object's names holds the prompt."""
    if column is not None:
        found = [index for index, name in enumerate(names) if name == column] or matching(names, [column])
    elif not (found := matching(names, PROMPT_NAMES)) and len(found := matching(names, LIKELY_NAMES)) == 1:
        note(f"taking the prompts from {names[found[0]]!r}; --column chooses another")
    if not found:
        raise UnreadableError(line, f"there is no {column or 'prompt'!r} in {excerpt(names)}: name one with --column")
    if len(found) > 1:
        rivals = [names[index] for index in found]
        raise UnreadableError(line, f"each of {excerpt(rivals)} may be the prompt: rename one, or give --column")
    return found[0]
