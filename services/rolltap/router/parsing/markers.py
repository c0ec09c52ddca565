"""Finds markers in streamed text, even when a marker is split across pieces."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

# How many of a marker's first characters the search for possible starts compares.
_HEAD_CHARACTERS = 4


class MarkerScanner:
    """Releases text as soon as it cannot be the start of a marker. The result does not depend on piece boundaries.

    Its time is linear in the text, and hardly depends on the number or the length of the markers.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers, self._starts = _prepared(tuple(markers))
        self._held = ""  # the longest end of the text so far that is the start of a marker

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """Returns the settled text, the marker that follows it if one does, and the unscanned text after that.

        The marker that ends first wins, since it is complete first. Of two that end together, the longer wins.
        """
        start, end = 0, len(self._held)  # text[start:end] is the start of a marker
        text, self._held = self._held + text, ""
        while end < len(text):
            if start == end:
                if (possible := self._starts.search(text, end)) is None:
                    return text, None, ""
                start = end = possible.start()
            end += 1
            while start < end and not self._begins_a_marker(text[start:end]):
                start += 1
            if text.endswith(self._markers, start, end):
                marker = max((each for each in self._markers if text.endswith(each, start, end)), key=len)
                return text[: end - len(marker)], marker, text[end:]
        self._held = text[start:]
        return text[:start], None, ""

    def feed_unless_marked(self, text: str) -> str | None:
        """Returns the settled text. If `text` completes a marker, it returns None and takes none of `text`."""
        held = self._held
        settled, marker, _ = self.feed(text)
        if marker is None:
            return settled
        self._held = held
        return None

    def flush(self) -> str:
        """Returns the text that was held back as a possible marker. Call it when the stream has ended."""
        held, self._held = self._held, ""
        return held

    def _begins_a_marker(self, text: str) -> bool:
        place = bisect_left(self._markers, text)
        return place < len(self._markers) and self._markers[place].startswith(text)


@lru_cache(maxsize=128)
def _prepared(markers: tuple[str, ...]) -> tuple[tuple[str, ...], re.Pattern[str]]:
    """The markers in order, and a pattern that finds a marker's head, or the start of one at the end of a text."""
    heads = sorted({marker[:_HEAD_CHARACTERS] for marker in markers})
    return tuple(sorted(markers)), re.compile(_branches(heads) or "(?!)")


def _branches(heads: Sequence[str]) -> str:
    """A pattern for sorted heads, in the shape of a trie, so that a search compares each letter once."""
    patterns = []
    for letter, alike in groupby(heads, itemgetter(0)):
        rests = [head[1:] for head in alike]
        patterns.append(re.escape(letter) + (rf"(?:{_branches(rests)}|\Z)" if rests[0] else ""))
    return "|".join(patterns)
