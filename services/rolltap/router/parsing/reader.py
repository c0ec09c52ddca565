"""Lets a parser read text that is still arriving as if it were all there."""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

from rolltap.router.parsing.markers import MarkerScanner

_T = TypeVar("_T")

# A parsing step: a generator that yields when it needs more text, and returns its result. Call it with `yield from`.
Reading: TypeAlias = Generator[None, None, _T]

_SPACE = re.compile(r"\s*")


class Reader:
    """A cursor that only moves forward. Each method waits until no later text can change its answer.

    A parser built on it therefore takes linear time, and gives the same result however the text is split into pieces.
    """

    def __init__(self) -> None:
        self._unread = ""
        self._ended = False
        self._record: list[str] = []

    def add(self, text: str) -> None:
        self._unread += text

    def end(self) -> None:
        self._ended = True

    def start_record(self) -> None:
        self._record.clear()

    def record(self) -> str:
        """Returns the text that has been read since `start_record`."""
        return "".join(self._record)

    def at_end(self) -> Reading[bool]:
        while not (self._unread or self._ended):
            yield
        return not self._unread

    def accept(self, literal: str) -> Reading[bool]:
        """Reads `literal` if it comes next."""
        while not self._unread.startswith(literal):
            if self._ended or not literal.startswith(self._unread):
                return False
            yield
        self._take(len(literal))
        return True

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads the longest run of a character class, given as `[...]*`."""
        pieces = []
        while True:
            if match := characters.match(self._unread):
                pieces.append(self._take(match.end()))
            if self._unread or self._ended:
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
            self._record.append(settled)
            sink(settled)
            if marker or self._ended:
                return marker
            yield

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        self._record.append(taken)
        return taken
