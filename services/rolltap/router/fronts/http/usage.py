"""Counts a call's tokens, for the `usage` of OpenAI's, Anthropic's and vLLM's replies."""

from collections.abc import Iterable

from rolltap._wire.chunks import Chunk
from rolltap.router.fronts.http.bodies import Json


class Usage:
    """A prompt counts once, however many samples it has."""

    def __init__(self, n: int, rollouts: Iterable[Iterable[Chunk]] = ()) -> None:
        self._n = n
        self._prompt = self._cached = self._output = 0
        for chunks in rollouts:
            for chunk in chunks:
                self.add(chunk)

    def add(self, chunk: Chunk) -> None:
        self._output += chunk.token_count
        if chunk.index % self._n == 0:
            self._prompt += len(chunk.arrays.get("prompt_token_ids", ()))
            self._cached += chunk.cached_tokens if chunk.finish_reason else 0

    def counts(self) -> Json:
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._output,
            "total_tokens": self._prompt + self._output,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
