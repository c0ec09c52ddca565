"""What the reply parsers share: they take text in pieces, and return deltas."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from rolltap._wire.chunks import Delta
from rolltap.router.parsing.formats.kinds import Call
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas
from rolltap.v1.chat_pb2 import ToolCall


class TextBuffer:
    """Buffers reasoning or content for the next delta.

    Trailing whitespace is held back, because it may only frame a marker that follows, and is then dropped.
    """

    def __init__(self) -> None:
        self.has_text = False
        self._ready: list[str] = []
        self._space: list[str] = []

    def write(self, text: str) -> None:
        if words := text.rstrip():
            self.keep_space()
            self._ready.append(words)
            self.has_text = True
        self._space.append(text[len(words) :])

    def write_all(self, text: str) -> None:
        self.write(text)
        self.keep_space()

    def keep_space(self) -> None:
        self._ready += self._space
        self.drop_space()

    def drop_space(self) -> None:
        self._space.clear()

    def take(self) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready)


class StreamParser:
    """Turns one reply's text into deltas that are never taken back. Their sum does not depend on how the text is cut.

    After `finish`, `open_marker` is the marker that would close what the reply left open, or "".
    """

    def __init__(self, tools: Sequence[Mapping[str, Any]], steps: Reading[None]) -> None:
        """`steps` reads the whole reply from `_reader`."""
        self.open_marker = ""
        self.in_reasoning: bool | None = None
        self._schemas = ToolSchemas(tools)
        self._reader = Reader()
        self._reasoning, self._content = TextBuffer(), TextBuffer()
        self._calls: list[ToolCall] = []
        self._call_numbers = count()
        self._steps = steps

    def feed(self, text: str) -> Delta:
        """Returns the part of the reply that no later text can change."""
        for _ in self._reader.add_in_pieces(text):
            next(self._steps)
        return self._delta()

    def finish(self) -> Delta:
        """Returns the text that the parser was still holding back."""
        self._reader.end()
        next(self._steps, None)
        return self._delta()

    def _delta(self) -> Delta:
        calls, self._calls = self._calls, []
        return Delta(self._reasoning.take(), self._content.take(), calls)

    def _try_calls(self, read: Callable[[Reader, ToolSchemas], Reading[list[Call]]]) -> Reading[list[Call]]:
        """Returns no calls if the text is malformed or cut off. The reader's record then has what was read."""
        self._reader.start_record()
        try:
            return (yield from read(self._reader, self._schemas))
        except ValueError:
            return []

    def _send(self, calls: Iterable[Call]) -> None:
        self._calls += [
            ToolCall(id=call.id or self._new_id(), name=call.name, arguments=call.arguments) for call in calls
        ]

    def _new_id(self) -> str:
        """A reply's ids sort in the order of its calls, because smolagents lists their bare results by id."""
        return f"call_{next(self._call_numbers):04x}{secrets.token_hex(10)}"
