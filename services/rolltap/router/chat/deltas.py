"""Parses each choice's text, and attaches the resulting deltas to its chunks."""

from collections.abc import Callable
from contextlib import aclosing

from rolltap._wire.chunks import Chunk, Delta, merge
from rolltap.router.chat.families.base import Parser
from rolltap.router.generation.generator import Batches


class ChoiceParsers:
    """Keeps a parser for each choice.

    While a parser holds text back, the chunks of that text wait here, so that their tokens are sent with the next
    delta.
    """

    def __init__(self, new_parser: Callable[[], Parser]) -> None:
        self.parsers: dict[int, Parser] = {}
        self._new_parser = new_parser
        self._held: dict[int, list[Chunk]] = {}

    async def parse(self, batches: Batches) -> Batches:
        async with aclosing(batches):
            async for batch in batches:
                if ready := [piece for chunk in batch for piece in self._take(chunk)]:
                    yield ready

    def _take(self, chunk: Chunk) -> list[Chunk]:
        if chunk.sharers > 1:  # it has no text, and merging it with a later chunk would copy its arrays
            return [chunk]
        if chunk.index not in self.parsers:
            self.parsers[chunk.index] = self._new_parser()
        parser = self.parsers[chunk.index]
        delta = parser.feed(chunk.text)
        if chunk.finish_reason:
            delta = Delta.join([delta, parser.finish()])
        elif not delta:
            self._held.setdefault(chunk.index, []).append(chunk.copy())
            return []
        held = self._held.pop(chunk.index, None)
        ready = merge([*held, chunk]) if held else [chunk]
        ready[-1].delta = delta
        return ready
