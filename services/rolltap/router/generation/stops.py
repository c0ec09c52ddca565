"""Finds a request's stop strings in a rollout's output."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from rolltap.router.parsing.markers import MarkerScanner
from rolltap.router.request import ReasoningTracker, Request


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


class AnswerStopScanner:
    """Like a StopScanner, but it lets reasoning pass."""

    def __init__(self, new_scanner: Callable[[], StopScanner], in_reasoning: ReasoningTracker) -> None:
        self._new_scanner = new_scanner
        self._in_reasoning = in_reasoning
        self._scanner: StopScanner | None = new_scanner()  # None within reasoning
        self._undecided = ""  # it may be the marker that opens reasoning, or the start of the answer

    def feed(self, text: str, hidden: str = "") -> tuple[str, str | None]:
        if hidden:
            return self._scanner.feed(text, hidden) if self._scanner else (text, None)
        settled, stop = [], None
        for letter in text:
            self._undecided += letter
            if (in_reasoning := self._in_reasoning(letter)) is None:
                continue
            if in_reasoning:
                settled.append(self.flush())
                self._scanner, self._undecided = None, ""
                continue
            self._scanner = self._scanner or self._new_scanner()
            passed, stop = self._scanner.feed(self._undecided)
            self._undecided = ""
            settled.append(passed)
            if stop is not None:
                break
        return "".join(settled), stop

    def feed_unless_stopped(self, text: str) -> str | None:
        return None  # the tracker cannot take text back, so the tokens are always fed one by one

    def flush(self) -> str:
        return (self._scanner.flush() if self._scanner else "") + self._undecided


Stops = StopScanner | AnswerStopScanner


def new_stops(request: Request) -> Stops | None:
    """Returns the scanner for one of the request's rollouts, or None if it has no stop strings."""
    if not request.sampling.stop:
        return None
    new_scanner = partial(StopScanner, request.sampling.stop, request.spelled_stops)
    new_tracker = request.new_reasoning_tracker
    return AnswerStopScanner(new_scanner, new_tracker()) if new_tracker else new_scanner()
