"""Reads prompts from JSON Lines, or from one JSON array of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from rolltap.cli.commands.generate.prompts.chats import is_sharegpt
from rolltap.cli.commands.generate.prompts.entry import MAX_CHARACTERS, Entry, Note, UnreadableError
from rolltap.cli.commands.generate.prompts.fields import entry_of, prompt_index

_BLOCK = 1 << 16
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def json_entries(text: TextIO, column: str | None, note: Note) -> Iterator[Entry]:
    in_array = _is_array_of_prompts(_Scanner(text))
    text.seek(0)
    scanner = _Scanner(text)
    for number, (line, value) in enumerate(scanner.items() if in_array else scanner.values(), 1):
        try:
            yield _entry(line, value, column, note)
        except UnreadableError as failure:
            if in_array:  # the whole array may be on one line, so name the item too
                failure.args = (f"{failure} (item {number} of the array)",)
            raise


def _entry(line: int, value: Any, column: str | None, note: Note) -> Entry:
    if is_sharegpt(value):
        return entry_of(line, "conversations", {"conversations": value}, note, cells=False)
    if not isinstance(value, dict):
        return Entry(line, value)
    names = list(value)
    return entry_of(line, names[prompt_index(names, column, line, note)], value, note, cells=False)


def _is_array_of_prompts(scanner: "_Scanner") -> bool:
    """Whether the file is one array of prompts.

    A list of token ids or of messages is a single prompt, so a file that starts with such a list is JSON Lines.
    """
    if not scanner.skip("["):
        return False
    first = None if scanner.peek() == "]" else scanner.value()[1]
    is_message = is_sharegpt([first]) or (isinstance(first, dict) and {"role", "content"} <= first.keys())
    return not (isinstance(first, int) or is_message)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise ValueError(f"the key {key!r} appears twice")
        value[key] = item
    return value


class _Scanner:
    """Reads JSON values one at a time, and knows the line of each."""

    _decoder = json.JSONDecoder(object_pairs_hook=_object)

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._buffer = ""
        self._at = 0
        self._line = 1

    def values(self) -> Iterator[tuple[int, Any]]:
        while self.peek():
            yield self.value()
            self.skip(",")

    def items(self) -> Iterator[tuple[int, Any]]:
        self.skip("[")
        while not self.skip("]"):
            yield self.value()
            if not self.skip(",") and self.peek() != "]":
                raise UnreadableError(self._line, "it is not valid JSON: the array needs a ',' or a ']' here")
        if self.peek():
            raise UnreadableError(self._line, "an array of prompts must be the whole file, but more follows it")

    def peek(self) -> str:
        """Returns the next character that is not whitespace, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self._line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as failure:
                # No JSON token spans lines. So if a line break follows the error, reading more cannot fix it.
                cut_short = self._buffer.find("\n", failure.pos) < 0
                if cut_short and len(self._buffer) - self._at > MAX_CHARACTERS:
                    raise UnreadableError(line, f"no JSON value ends within {MAX_CHARACTERS:,} characters") from None
                where = line + self._buffer.count("\n", self._at, failure.pos)
                ended = failure.pos == len(self._buffer)
                if not (cut_short and self._read_more()):
                    cause = failure.msg.removesuffix(" at") + (f", on line {where}" if where != line else "")
                    cause = "the input ends inside it" if ended else cause
                    raise UnreadableError(line, f"it is not valid JSON ({cause})") from None
            except (ValueError, RecursionError) as failure:
                raise UnreadableError(line, str(failure)) from None
            else:
                self._advance(end)
                return line, value

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        more = self._text.read(max(_BLOCK, len(rest)))
        self._buffer, self._at = rest + more, 0
        return bool(more)
