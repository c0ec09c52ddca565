"""One rollout inside the router: what the worker's chunks need before the caller gets them."""

import secrets
import time
from collections.abc import Iterator
from typing import Protocol

from rolltap._wire import errors
from rolltap._wire.chunks import GOES_ON, STOP, Chunk, split_arrays
from rolltap._wire.tensors import Array
from rolltap.router.fleet import Worker
from rolltap.router.markers import MarkerScanner
from rolltap.router.replies import BadReply, ReplyCheck
from rolltap.router.request import Prompt, Request
from rolltap.router.vocabulary import Vocabulary


class Owner(Protocol):
    def deliver(self, rollout: "Rollout", chunk: Chunk) -> None: ...

    def fail(self, failure: Exception) -> None: ...


class Rollout:
    def __init__(
        self, owner: Owner, request: Request, index: int, prompt: Prompt, worker: Worker, vocabulary: Vocabulary
    ) -> None:
        self.request_id = new_id()
        self.sample_index = index % request.n
        self.engine = worker.engine
        self._owner = owner
        self._index = index
        self._unsent_prompt: Array | None = prompt.token_ids
        self._check = ReplyCheck(request, prompt, worker.description)
        self._vocab_size = vocabulary.size
        self._decoder = vocabulary.decoder(request.shown_tokens)
        self._stops = MarkerScanner(request.sampling.stop) if request.sampling.stop else None

    def receive(self, chunk: Chunk) -> None:
        try:
            self._check.check(chunk)
            self._add_text(chunk)
        except BadReply as fault:
            url = self.engine.url
            message = f"bad reply from the worker {url}: {fault}"
            self.fail(errors.error("BAD_WORKER_REPLY", message, field=fault.field, worker=url))
            return
        chunk.index = self._index
        if self._unsent_prompt is not None:
            chunk.request_id = self.request_id
            chunk.arrays["prompt_token_ids"], self._unsent_prompt = self._unsent_prompt, None
        self._owner.deliver(self, chunk)

    def fail(self, failure: errors.RolltapError) -> None:
        self._owner.fail(failure)

    def _add_text(self, chunk: Chunk) -> None:
        token_ids = chunk.arrays["token_ids"].tolist() if chunk.arrays else []
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._vocab_size:
            raise BadReply("token_ids", "has an id outside the vocabulary")
        shown = token_ids[:-1] if chunk.finish_reason == STOP else token_ids
        if self._stops is None:
            chunk.text = self._decoder.decode(shown, last=chunk.finish_reason != GOES_ON)
        else:
            chunk.text = "".join(self._until_stop(chunk, shown, self._stops))

    def _until_stop(self, chunk: Chunk, token_ids: list[int], stops: MarkerScanner) -> Iterator[str]:
        """Yields the chunk's text. If a token completes a stop string, the chunk is cut to end the rollout there."""
        for count, token_id in enumerate(token_ids, 1):
            text, stop, _ = stops.feed(self._decoder.decode([token_id], last=False))
            yield text
            if stop is not None:
                chunk.arrays, chunk.finish_reason = split_arrays(chunk.arrays, count)[0], STOP
                return
        if chunk.finish_reason != GOES_ON:
            yield stops.flush() + self._decoder.decode([], last=True)


def new_id() -> str:
    """Of one length, so that no id is a prefix of another, and in order of time, so that stored rows cluster."""
    return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"
