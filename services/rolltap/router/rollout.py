"""One rollout inside the router: what the worker's chunks need before the caller gets them."""

import secrets
import time
from typing import Protocol

from rolltap._wire import errors
from rolltap._wire.chunks import GOES_ON, LENGTH, STOP, Chunk
from rolltap._wire.tensors import Array
from rolltap.router.engines.base import Engine
from rolltap.router.replies import BadReply, check_chunk, expected_arrays
from rolltap.router.request import Request
from rolltap.router.vocabulary import TextDecoder, Vocabulary


class Owner(Protocol):
    def deliver(self, rollout: "Rollout", chunk: Chunk) -> None: ...

    def fail(self, failure: Exception) -> None: ...


class Rollout:
    def __init__(
        self, owner: Owner, request: Request, index: int, prompt: Array, engine: Engine, vocabulary: Vocabulary
    ) -> None:
        # One length, so that no id is a prefix of another, and in order of time, so that stored rows cluster.
        self.request_id = f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"
        self.sample_index = index % request.n
        self.engine = engine
        self._owner = owner
        self._index = index
        self._tokens = 0
        self._unsent_prompt: Array | None = prompt
        self._expected = expected_arrays(request.outputs)
        self._vocab_size = len(vocabulary.text_bytes)
        self._decoder = TextDecoder(vocabulary)

    def receive(self, chunk: Chunk) -> None:
        try:
            check_chunk(chunk, self._expected)
            self._tokens += chunk.token_count
            if chunk.finish_reason in (STOP, LENGTH) and not self._tokens:
                raise BadReply("token_ids", "is missing")
            chunk.text = self._text(chunk)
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

    def _text(self, chunk: Chunk) -> str:
        token_ids = chunk.arrays["token_ids"].tolist() if chunk.arrays else []
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._vocab_size:
            raise BadReply("token_ids", "has an id outside the vocabulary")
        shown = token_ids[:-1] if chunk.finish_reason == STOP else token_ids
        return self._decoder.decode(shown, last=chunk.finish_reason != GOES_ON)
