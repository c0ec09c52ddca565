"""Makes a prompt from the named fields of a JSON object or of a table's row."""

import math
from collections.abc import Sequence
from typing import Any

from rolltap.cli.commands.generate.prompts import chats
from rolltap.cli.commands.generate.prompts.entry import Entry, Note, UnreadableError, excerpt, matching

_TOKEN_NAMES = ("prompt_token_ids", "token_ids", "input_ids")
_LOG_NAMES = ("conversations", "conversation")  # these hold finished conversations, which end in a reply
PROMPT_NAMES = ("prompt", "prompts", "messages", *_TOKEN_NAMES)
_LIKELY_NAMES = ("text", "question", "problem", "instruction", "input", "query")
_LAST_NAMES = ("turns", *_LOG_NAMES)  # tried last, because they may also name a count or an id
OTHER_NAMES = (*_LIKELY_NAMES, *_LAST_NAMES)
_INPUT_NAMES = ("input", "context")  # the text that an instruction applies to, in Alpaca and Dolly
_MEDIA_NAMES = ("image", "images", "videos")
_LEFT_OUT_NAMES = (
    *_INPUT_NAMES,
    *_MEDIA_NAMES,
    "instruction",
    "system",
    "system_prompt",
    "history",
    "choices",
    "options",
)


def prompt_index(names: Sequence[str], column: str | None, line: int | None, note: Note) -> int:
    """Returns the index of the name that holds the prompt, among a row's or an object's names."""
    if column is not None:
        found = [index for index, name in enumerate(names) if name == column] or matching(names, [column])
    elif not (found := matching(names, PROMPT_NAMES)):
        found = matching(names, _LIKELY_NAMES) or matching(names, _LAST_NAMES)
        if matching(names, ["instruction"]) and matching(names, _INPUT_NAMES):  # Alpaca's `text` includes the answer
            found = [index for index in found if index not in matching(names, ["input", "text"])]
        if len(found) == 1:
            note(f"taking the prompts from {names[found[0]]!r}; --column chooses another")
    if not found:
        raise UnreadableError(line, f"there is no {column or 'prompt'!r} in {excerpt(names)}: name one with --column")
    if len(found) > 1:
        rivals = [names[index] for index in found]
        raise UnreadableError(line, f"each of {excerpt(rivals)} may be the prompt: rename one, or give --column")
    return found[0]


def entry_of(line: int, name: str, given: dict[str, Any], note: Note, *, cells: bool) -> Entry:
    """Builds an entry whose prompt is `given[name]`.

    With `cells`, the values are table cells: strings, each of which may hold a list.
    """
    fields = dict(given)
    prompt = fields.pop(name)
    if isinstance(prompt, str):
        prompt = _parsed(line, name, prompt, note, cells)
    if isinstance(prompt, str) and matching([name], ["instruction"]):
        prompt = _with_input(line, prompt, fields, note)
    elif isinstance(prompt, list):
        prompt, whole = _from_list(line, name, prompt, fields, note)
        if not whole:
            fields[name] = given[name]
    if isinstance(tools := fields.get("tools"), str) and (listed := chats.written_list(tools)) is not None:
        fields["tools"] = listed
    for other in _named(fields, _LEFT_OUT_NAMES):
        if fields[other]:
            note(f"the field {other!r} is copied to the results, and is not part of the prompt")
    return Entry(line, prompt, fields)


def _named(fields: dict[str, Any], wanted: Sequence[str]) -> list[str]:
    names = list(fields)
    return [names[index] for index in matching(names, wanted)]


def _parsed(line: int, name: str, text: str, note: Note, cells: bool) -> Any:
    if cells and matching([name], ["messages", *_TOKEN_NAMES]):
        if (value := chats.written_list(text)) is None:
            raise UnreadableError(line, f"{name!r} must hold a JSON list, not {excerpt(text)}")
        return value
    if (cells or matching([name], ["messages", *_LOG_NAMES])) and (messages := chats.written_messages(line, text)):
        note(f"reading the lists under {name!r} as messages")
        return messages
    return (cells and matching([name], ["turns"]) and chats.written_list(text)) or text


def _with_input(line: int, instruction: str, fields: dict[str, Any], note: Note) -> str:
    """Moves the instruction's input out of `fields`, and into the prompt."""
    parts = [instruction]
    for name in _named(fields, _INPUT_NAMES):
        value = fields.pop(name)
        if isinstance(value, list | dict):
            raise UnreadableError(line, f"the instruction's {name!r} must be text, not {excerpt(value)}")
        # Pandas writes NaN for a missing value.
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            parts.append(str(value))
        note(f"each prompt is the instruction and, after a blank line, its {name!r}")
    return "\n\n".join(part for part in parts if part.strip())


def _from_list(line: int, name: str, value: list[Any], fields: dict[str, Any], note: Note) -> tuple[Any, bool]:
    """Returns the prompt that a list gives, and whether the prompt uses the whole list."""
    if matching([name], ["turns"]) and (first := chats.first_turn(value)) is not value:
        if len(value) > 1:
            note(f"taking only the first of each prompt's {name!r}")
        return first, len(value) == 1
    sharegpt = chats.is_sharegpt(value)
    if not (sharegpt or matching([name], _LOG_NAMES)):
        return value, True
    messages = chats.without_last_replies(chats.from_sharegpt(line, value) if sharegpt else value)
    whole = len(messages) == len(value)
    if not whole:
        note("leaving out the reply that ends a conversation, so that the model writes its own")
    if sharegpt and messages and messages[0]["role"] != "system" and fields.get("system"):
        messages.insert(0, {"role": "system", "content": fields.pop("system")})
    return messages, whole
