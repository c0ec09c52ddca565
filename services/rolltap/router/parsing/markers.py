"""Finds strings in text that arrives in pieces."""

from collections.abc import Iterable


class MarkerScanner:
    """Passes text on as soon as it cannot be the start of a marker. How the text is cut makes no difference."""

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
        """Returns what is held, because the text has ended."""
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, marker: str) -> int:
    """Where the longest end of `text` that begins `marker` starts."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
