"""Parses each choice's text, and attaches the resulting deltas to its chunks."""

from collections.abc import Callable, Iterable
from contextlib import aclosing

from rolltap._wire.chunks import STOP, Chunk, Delta, merge
from rolltap.router.chat.families.base import Parser
from rolltap.router.generation.generator import Batches
from rolltap.router.model.text_decoder import TextDecoder
from rolltap.router.request import ReasoningTracker
from rolltap.v1.chat_pb2 import Message


class ChoiceParsers:
    """Keeps a parser for each choice.

    While a parser holds text back, the chunks of that text wait here, so that their tokens are sent with the next
    delta.
    """

    def __init__(self, new_parser: Callable[[], Parser], *, stops_in_reasoning: bool = True) -> None:
        self.stops_in_reasoning = stops_in_reasoning
        self.parsers: dict[int, Parser] = {}
        self._new_parser = new_parser
        self._held: dict[int, list[Chunk]] = {}
        self._decoder: TextDecoder | None = None
        self._sampled: dict[int, tuple[list[int], list[str]]] = {}  # each choice's tokens and text, if there are stops
        # The id of each call, by its choice and its place. Parsers draw ids at random, and `whole_reply` has its own.
        self._call_ids: dict[tuple[int, int], str] = {}
        self._calls_seen: dict[int, int] = {}  # by choice

    def new_reasoning_tracker(self) -> ReasoningTracker:
        """The tracker has a parser of its own, because it sees the text before the stop strings have cut it."""
        parser = self._new_parser()

        def in_reasoning(letter: str) -> bool | None:
            parser.feed(letter)
            return parser.in_reasoning

        return in_reasoning

    async def parse(self, batches: Batches, decoder: TextDecoder | None = None) -> Batches:
        """Give a `decoder` if the request has stops of its own, since they may cut a marker off the text."""
        self._decoder = decoder
        async with aclosing(batches):
            async for batch in batches:
                if ready := [piece for chunk in batch for piece in self._take(chunk)]:
                    yield ready

    def whole_reply(self, rollout: Chunk) -> Message:
        """The message that the caller gets for a whole rollout, whether or not it has read its chunks yet."""
        twin = ChoiceParsers(self._new_parser)
        twin._decoder, twin._call_ids = self._decoder, self._call_ids
        return reply_message(twin._take(rollout))

    def _take(self, chunk: Chunk) -> list[Chunk]:
        if chunk.sharers > 1:  # it has no text, and merging it with a later chunk would copy its arrays
            return [chunk]
        if chunk.index not in self.parsers:
            self.parsers[chunk.index] = self._new_parser()
        parser = self.parsers[chunk.index]
        delta = parser.feed(chunk.text)
        if self._decoder:
            token_ids, texts = self._sampled.setdefault(chunk.index, ([], []))
            token_ids += chunk.token_ids
            texts.append(chunk.text)
        if chunk.finish_reason:
            delta = Delta.join([delta, *self._finish(parser, chunk)])
        elif not delta:
            self._held.setdefault(chunk.index, []).append(chunk.copy())
            return []
        for call in delta.tool_calls:
            place = self._calls_seen[chunk.index] = self._calls_seen.get(chunk.index, 0) + 1
            call.id = self._call_ids.setdefault((chunk.index, place), call.id)
        held = self._held.pop(chunk.index, None)
        ready = merge([*held, chunk]) if held else [chunk]
        ready[-1].delta = delta
        return ready

    def _finish(self, parser: Parser, last: Chunk) -> list[Delta]:
        """Ends a reply. What a stop cut off its text still completes a call, and still closes reasoning."""
        if self._decoder is None or last.finish_reason != STOP:
            return [parser.finish()]
        token_ids, texts = self._sampled.pop(last.index)
        text = "".join(texts)
        if not (cut_off := self._decoder.copy().decode(token_ids, last=True)[len(text) :]):
            return [parser.finish()]
        # A second parser tries that text first, because none of it may reach the reasoning or the content.
        trial = self._new_parser()
        trial.feed(text)
        found = [(count, delta) for count, letter in enumerate(cut_off, 1) if (delta := trial.feed(letter))]
        trial.finish()
        used = found[0][0] if found and found[0][1].tool_calls else 0
        deltas = [parser.feed(cut_off[:used]), parser.finish()]
        parser.open_marker = trial.open_marker
        return deltas


def reply_message(chunks: Iterable[Chunk]) -> Message:
    said = Delta.join([chunk.delta for chunk in chunks if chunk.delta])
    return Message(
        role="assistant", reasoning_content=said.reasoning_content, content=said.content, tool_calls=said.tool_calls
    )
