"""Finds a request's stop strings in a rollout's output."""

from collections import deque
from collections.abc import Sequence

from rolltap.router.parsing.markers import MarkerScanner


class StopScanner:
    """Takes a rollout's text a token at a time, and releases it as soon as it cannot be the start of a stop string.

    The text leaves out special tokens. So a stop string that contains a special token is also looked for in the
    *spelled* output, which includes them. Other stop strings are not, or "end" would be found in "<|im_end|>".
    """

    def __init__(self, stops: Sequence[str], spelled_stops: Sequence[str]) -> None:
        self._in_text = MarkerScanner(stops)
        self._in_spelled = MarkerScanner(spelled_stops) if spelled_stops else None
        self._unsent = ""
        # For each character that `_in_spelled` holds back, whether that character is also in the text.
        self._held_is_text: deque[bool] = deque()
        # How many characters of `_unsent` each scanner has settled, that is, ruled out as the start of a stop string.
        self._settled_in_text = self._settled_in_spelled = 0

    def feed(self, text: str, hidden: str = "") -> tuple[str, str | None]:
        """Returns the settled text, and the stop string that follows it if one does.

        Args:
            text: What the token adds to the text.
            hidden: The token's spelling, if the text leaves it out.
        """
        settled, stop, rest = self._in_text.feed(text)
        if self._in_spelled is None:
            return settled, stop
        self._unsent += text
        self._settled_in_text += len(settled)
        self._held_is_text += [True] * len(text) + [False] * len(hidden)
        spelled, spelled_stop, spelled_rest = self._in_spelled.feed(text + hidden)
        self._settled_in_spelled += sum(self._held_is_text.popleft() for _ in spelled)

        # As within a MarkerScanner, the stop string that ends first wins, and in a tie the one that starts first.
        matches = [
            (-len(after), start, found)
            for after, start, found in (
                (rest, self._settled_in_text, stop),
                (spelled_rest, self._settled_in_spelled, spelled_stop),
            )
            if found is not None
        ]
        if matches:
            _, start, found = min(matches)
            return self._unsent[:start], found
        count = min(self._settled_in_text, self._settled_in_spelled)
        settled, self._unsent = self._unsent[:count], self._unsent[count:]
        self._settled_in_text -= count
        self._settled_in_spelled -= count
        return settled, None

    def feed_unless_stopped(self, text: str) -> str | None:
        """Takes many tokens' text, and returns the settled text.

        Returns None, and takes nothing, if the tokens must be fed one by one: to find the token that completes a stop
        string, or because their spellings matter.
        """
        return self._in_text.feed_unless_marked(text) if self._in_spelled is None else None

    def flush(self) -> str:
        """Returns the text that is still held back. Call it when the rollout has ended."""
        return self._in_text.flush() if self._in_spelled is None else self._unsent
