"""Reads values that end by themselves, with no marker after them: JSON, Python's literals and Gemma's.

Each reader raises ValueError as soon as the text cannot be such a value. Numbers keep their digits.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from rolltap.router.parsing import exact_json
from rolltap.router.parsing.reader import Reader, Reading

_T = TypeVar("_T")

# Matched in any case: chat templates print earlier calls with Python's True and None, so models write those too.
CONSTANTS = {"true": True, "false": False, "null": None, "none": None}

# The characters that JSON allows between strings and brackets (the letters spell true, false and null), and in strings.
_BETWEEN = re.compile(r"[\s0-9:,.+\-Eaeflnrstu]*")
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_WORD = re.compile(r"[\w.+\-]*")
_BARE_KEY = re.compile(r"[^:,<>{}\[\]\n]*")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t", strict=True))


def read_json(reader: Reader) -> Reading[object]:
    """Reads a strict JSON object or array, through its last bracket."""
    yield from reader.space()
    pieces, depth = [(yield from reader.expect("{", "["))], 1
    while depth:
        pieces.append((yield from reader.run(_BETWEEN)))
        pieces.append(sign := (yield from reader.expect('"', "}", "{", "]", "[")))
        if sign == '"':
            pieces.append((yield from read_json_string(reader)))
        else:
            depth += 1 if sign in "{[" else -1
    return exact_json.loads("".join(pieces))


def read_json_string(reader: Reader) -> Reading[str]:
    """Reads from after the opening quote through the closing one, and returns that text. A marker in it is text."""
    pieces = [(yield from reader.run(_IN_STRING))]
    while escape := (yield from reader.accept('\\"', "\\\\", "\\")):
        pieces += [escape, (yield from reader.run(_IN_STRING))]
    return "".join(pieces) + (yield from reader.expect('"'))


def read_items(reader: Reader, closer: str, read_item: Callable[[], Reading[_T]]) -> Reading[list[_T]]:
    """Reads items with commas between them, through `closer`."""
    items: list[_T] = []
    yield from reader.space()
    while not (yield from reader.accept(closer)):
        items.append((yield from read_item()))
        yield from reader.space()
        if (yield from reader.expect(",", closer)) == closer:
            break
        yield from reader.space()
    return items


@dataclass(frozen=True)
class Literals:
    """A way to write nested values, which differs from JSON in its strings and keys."""

    quotes: tuple[str, ...]
    raw_quote: str = ""  # a string in this quote has no escapes
    has_bare_keys: bool = False

    def parse(self, text: str) -> object:
        """Returns the value that is the whole of `text`."""
        reader = Reader()
        steps = self._read_only_value(reader)
        try:
            for _ in reader.add_in_pieces(text):
                next(steps)
            reader.end()
            next(steps)
        except StopIteration as done:
            return done.value
        raise AssertionError("a reader never waits after the end of its text")

    def read(self, reader: Reader, depth: int = 0) -> Reading[object]:
        if depth > exact_json.MAX_DEPTH:
            raise ValueError("the value is nested too deeply")
        yield from reader.space()
        if (yield from reader.accept("[")):
            return (yield from read_items(reader, "]", lambda: self.read(reader, depth + 1)))
        if (yield from reader.accept("{")):
            return dict((yield from read_items(reader, "}", lambda: self._read_member(reader, depth + 1))))
        if quote := (yield from reader.accept(*self.quotes)):
            return (yield from self._read_string(reader, quote))
        word = yield from reader.run(_WORD)
        return CONSTANTS[word.lower()] if word.lower() in CONSTANTS else exact_json.loads(word)

    def _read_only_value(self, reader: Reader) -> Reading[object]:
        value = yield from self.read(reader)
        yield from reader.space()
        if not (yield from reader.at_end()):
            raise ValueError("text follows the value")
        return value

    def _read_member(self, reader: Reader, depth: int) -> Reading[tuple[str, object]]:
        if quote := (yield from reader.accept(*self.quotes)):
            key = yield from self._read_string(reader, quote)
        elif not (self.has_bare_keys and (key := (yield from reader.run(_BARE_KEY)).strip())):
            raise ValueError("a key is missing")
        yield from reader.space()
        yield from reader.expect(":")
        return key, (yield from self.read(reader, depth))

    def _read_string(self, reader: Reader, quote: str) -> Reading[str]:
        pieces: list[str] = []
        has_escapes = quote != self.raw_quote
        while (yield from reader.until([quote, "\\"] if has_escapes else [quote], pieces.append)) == "\\":
            pieces.append((yield from reader.expect("\\\\", "\\" + quote[0], "\\")))
        yield from reader.expect(quote)
        if not has_escapes:
            return "".join(pieces)
        # The way through UTF-16 joins the surrogate pairs that JSON writes.
        return _ESCAPE.sub(_unescaped, "".join(pieces)).encode("utf-16", "surrogatepass").decode("utf-16")


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _ESCAPED.get(escape[1], escape[0])


PYTHON = Literals(('"""', "'''", '"', "'"))
