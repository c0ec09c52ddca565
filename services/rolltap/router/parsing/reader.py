"""Lets a parser read text that is still arriving as if it were all there."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeAlias, TypeVar

from rolltap.router.parsing.markers import MarkerScanner

_T = TypeVar("_T")

# A parsing step: a generator that yields when it needs more text, and returns its result. Call it with `yield from`.
Reading: TypeAlias = Generator[None, None, _T]

_SPACE = re.compile(r"\s*")
# The reader gets at most this many characters at a time, because each of its steps may copy all its unread text.
_PIECE = 512


class Reader:
    """A cursor that only moves forward. Each method waits until no later text can change its answer.

    A parser built on it therefore takes linear time, and gives the same result however the text is split into pieces.
    """

    def __init__(self) -> None:
        self._unread = ""
        self._ended = False
        self._record: list[str] = []
        self.ran_out = False  # whether a step since `start_record` wanted more text than there was

    def add_in_pieces(self, text: str) -> Iterator[None]:
        """Yields after each piece, which the parser should then read."""
        for start in range(0, len(text), _PIECE):
            self._unread += text[start : start + _PIECE]
            yield

    def end(self) -> None:
        self._ended = True

    def start_record(self) -> None:
        self._record.clear()
        self.ran_out = False

    def record(self) -> str:
        """Returns the text that has been read since `start_record`."""
        return "".join(self._record)

    def at_end(self) -> Reading[bool]:
        while not (self._unread or self._ended):
            yield
        return not self._unread

    def accept(self, *literals: str) -> Reading[str]:
        """Reads and returns the first of `literals` that comes next, or else an empty string."""
        for literal in literals:
            while not self._unread.startswith(literal):
                if not literal.startswith(self._unread):
                    break
                if self._ended:
                    self.ran_out = True
                    break
                yield
            else:
                return self._take(len(literal))
        return ""

    def expect(self, *literals: str) -> Reading[str]:
        """Like `accept`, but raises ValueError if none comes next."""
        if not (found := (yield from self.accept(*literals))):
            raise ValueError(f"{literals[0]} is missing")
        return found

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads the longest run of a character class, given as `[...]*`."""
        pieces = []
        while True:
            if match := characters.match(self._unread):
                pieces.append(self._take(match.end()))
            if self._unread or self._ended:
                self.ran_out |= not self._unread
                return "".join(pieces)
            yield

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def until(self, markers: Iterable[str], sink: Callable[[str], None]) -> Reading[str | None]:
        """Passes text to `sink` up to the first marker. Returns that marker, still unread, or None if the text ends."""
        scanner = MarkerScanner(markers)
        while True:
            settled, marker, rest = scanner.feed(self._unread)
            self._unread = marker + rest if marker else ""
            if self._ended and not marker:
                settled += scanner.flush()
                self.ran_out = True
            self._record.append(settled)
            sink(settled)
            if marker or self._ended:
                return marker
            yield

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        self._record.append(taken)
        return taken
