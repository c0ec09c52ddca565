"""Finds markers in streamed text, even when a marker is split across pieces."""

from collections.abc import Iterable


class MarkerScanner:
    """Releases text as soon as it cannot be the start of a marker. The result does not depend on piece boundaries."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = tuple(markers)
        self._held = ""

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """Returns the settled text, the marker that follows it if one does, and the unscanned text after that.

        The marker that ends first wins, since it is complete first. Of two that end together, the longer wins.
        """
        text, self._held = self._held + text, ""
        found = [(at + len(marker), at, marker) for marker in self._markers if (at := text.find(marker)) >= 0]
        if found:
            end, start, marker = min(found)
            return text[:start], marker, text[end:]
        settled = min((_partial_start(text, marker) for marker in self._markers), default=len(text))
        self._held = text[settled:]
        return text[:settled], None, ""

    def flush(self) -> str:
        """Returns the text that was held back as a possible marker. Call it when the stream has ended."""
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, marker: str) -> int:
    """Returns the index of the longest suffix of `text` that is a prefix of `marker`, or `len(text)`."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
