"""Recognises the forms in which data sets store a conversation."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from rolltap._wire.messages import ROLES
from rolltap.cli.commands.generate.prompts.entry import UnreadableError, excerpt

_SHAREGPT_ROLES = {
    **{role: role for role in ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant"),
}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_SHAREGPT_ROLES)})["']""", re.IGNORECASE)


def written_list(text: str) -> list[Any] | None:
    """Parses a list that is written as JSON or as a Python literal, as pandas saves it. None if it is neither."""
    value = None
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it
                value = ast.literal_eval(text.strip())
            json.dumps(value)  # raises for a literal that JSON lacks, such as a set
    return value if isinstance(value, list) else None


def written_messages(line: int, text: str) -> list[Any] | None:
    """Parses text that is a list of messages. Returns None for other text, such as a list with prose after it."""
    if not (_LIST_OF_OBJECTS.match(text) and _SPEAKER.search(text)):
        return None
    if (messages := written_list(text)) is not None:
        return messages
    try:
        json.JSONDecoder().raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        raise UnreadableError(
            line, f"it starts as a list of messages, but is not valid JSON: {excerpt(text)}"
        ) from None
    return None


def is_sharegpt(value: Any) -> bool:
    """Whether the value is a ShareGPT conversation: a list of {"from": ..., "value": ...}."""
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(each, dict) and {"from", "value"} <= each.keys() for each in value)


def from_sharegpt(line: int, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages = []
    for turn in turns:
        if (role := _SHAREGPT_ROLES.get(str(turn["from"]).casefold())) is None:
            raise UnreadableError(line, f"a turn is from {excerpt(turn['from'])}, and not from human, gpt or system")
        messages.append({"role": role, "content": turn["value"]})
    return messages


def without_last_replies(messages: list[Any]) -> list[Any]:
    end = len(messages)
    while end and isinstance(last := messages[end - 1], dict) and last.get("role") == "assistant":
        end -= 1
    return messages[:end]


def first_turn(turns: Any) -> Any:
    """Returns the first user turn, or `turns` unchanged if its form is unknown.

    MT-Bench lists the user's turns as strings, and Arena-Hard as {"content": ...}.
    """
    first = turns[0] if isinstance(turns, list) and turns else None
    if isinstance(first, dict) and first.keys() == {"content"}:
        return first["content"]
    return first if isinstance(first, str) else turns
