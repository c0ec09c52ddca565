"""One rollout in the router. It checks a worker's chunks, adds their text, and can continue on another worker."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from rolltap._wire import errors
from rolltap._wire.chunks import ABORT, GOES_ON, STOP, Chunk, split_arrays
from rolltap._wire.codec.packed import Layout, Packed
from rolltap._wire.ids import new_id
from rolltap._wire.stamps import read_stamp
from rolltap._wire.tensors import Array
from rolltap.router.engines.base import Job
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation.constraints import has_engine_grammar
from rolltap.router.generation.reply_checks import BadReply, ReplyCheck, ReplyShapes
from rolltap.router.generation.stops import Stops, new_stops
from rolltap.router.model.text_decoder import ARRAY_TOKENS
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.request import Prompt, Request
from rolltap.v1.generation_pb2 import FinishReason


class Owner(Protocol):
    """The call that a rollout belongs to."""

    def deliver(self, rollout: "RoutedRollout", chunk: Chunk) -> None: ...

    def deliver_usual(self, rollout: "RoutedRollout", chunk: Chunk, tokens: int) -> None:
        """`deliver` for a chunk with this many tokens, which are neither the rollout's first nor its last."""

    def fail(self, failure: Exception) -> None: ...

    def can_move(self, request: Request) -> bool: ...

    def move(self, rollout: "RoutedRollout", left: Worker, failure: errors.RolltapError | None) -> None: ...


class RoutedRollout:
    __slots__ = (
        *("worker", "index", "output_tokens", "_owner", "_output", "_decoder", "_prompt_length", "_usual_layout"),
        *("_usual_version", "_attempt_start", "request_id", "sample_index", "captured", "outputs", "failures"),
        *("attempt_began", "_request", "_prompt", "_started", "_aborted", "_leaving", "_vocabulary", "_stops"),
        *("_phases", "_marks_tokens", "_is_plain", "_job", "_check", "__weakref__"),
    )
    _job: Job  # these four belong to the latest attempt
    _attempt_start: int  # how many tokens of `_output` came from earlier attempts
    _check: ReplyCheck
    attempt_began: float

    def __init__(self, owner: Owner, request: Request, index: int, prompt: Prompt, vocabulary: Vocabulary) -> None:
        self.request_id = new_id()
        self.sample_index = index % request.n
        self.captured = request.capture is not None
        self.outputs = request.outputs
        self.worker: Worker | None = None
        self.failures = 0
        self.output_tokens = 0  # how many its owner has passed on
        self._owner = owner
        self._request = request
        self.index = index
        self._prompt = prompt
        self._output: list[int] = []  # the tokens delivered so far, from which another worker would continue
        self._started = self._aborted = self._leaving = False
        self._vocabulary = vocabulary
        self._decoder = vocabulary.decoder(request.shown_tokens)
        self._stops = new_stops(request)
        self._phases = request.grammar.tracker() if request.grammar else None
        self._marks_tokens = request.grammar is not None or has_engine_grammar(request)
        self._prompt_length = len(prompt.token_ids)
        self._is_plain = self._stops is None and not self._marks_tokens
        self._usual_layout: Layout | None = None  # see `_receive_usual`
        self._usual_version = ""

    def begin(self, job: Job, worker: Worker, shapes: ReplyShapes) -> None:
        """Starts an attempt on `worker`.

        `job` must list no rollouts: a reference cycle would keep this rollout in memory until a full garbage
        collection.
        """
        self.worker, self._job, self._leaving = worker, job, False
        self._usual_layout, self._attempt_start = None, len(self._output)
        self.attempt_began = time.monotonic()
        self._check = ReplyCheck(job.request, job.prompt, shapes)

    def receive(self, chunk: Chunk) -> None:
        if (worker := self.worker) is None:
            return
        arrays = chunk.arrays
        if (
            type(arrays) is Packed
            and arrays.layout is self._usual_layout
            and not chunk.finish_reason
            and chunk.weight_version == self._usual_version
            and self._receive_usual(chunk, arrays)
        ):
            return
        moves = chunk.finish_reason == ABORT and self._leaving and not self._aborted
        if moves:
            chunk.finish_reason = GOES_ON
        try:
            self._check.check(chunk, len(self._output) - self._attempt_start)
            # rolltap's worker stops before it uses other weights, but a stock server only reports them.
            if (pin := self._request.weight_pin) and chunk.token_count and not pin.accepts(chunk.weight_version):
                raise pin.refusal(f"the weights of {worker.url} changed to {read_stamp(chunk.weight_version)}")
            self._add_text(chunk)
            if type(arrays) is Packed and self._check.passes_alike(arrays.layout) and self._is_plain:
                self._usual_layout, self._usual_version = arrays.layout, sys.intern(chunk.weight_version)
            if chunk.finish_reason and chunk.finish_reason != ABORT:
                worker.forgive()
            if not moves or chunk.arrays:
                self._deliver(chunk)
            if moves:
                self._move(None)
        except BadReply as fault:
            message = f"bad reply from the worker {worker.url}: {fault}"
            self.fail(errors.error("BAD_WORKER_REPLY", message, field=fault.field, worker=worker.url))
        except Exception as fault:  # an engine forgets a rollout before its last chunk, so it could not fail the call
            self._owner.fail(fault)

    def _receive_usual(self, chunk: Chunk, arrays: Packed) -> bool:
        """`receive` for most chunks of a stream: those with the shapes and the weights of one that has passed.

        Each step visits every rollout once, so the time goes to cache misses. This touches few objects.
        Returns False, and changes nothing, if the chunk has a bad id.
        """
        try:
            token_ids = arrays.layout.read_token_ids(arrays.data, arrays.start)
            chunk.text = self._decoder.decode(token_ids, False)
        except IndexError:
            return False
        self._output += token_ids
        chunk.index = self.index
        if chunk.cached_tokens > self._prompt_length:
            chunk.cached_tokens = self._prompt_length
        try:
            self._owner.deliver_usual(self, chunk, len(token_ids))
        except Exception as fault:
            self._owner.fail(fault)
        return True

    def fail(self, failure: errors.RolltapError) -> None:
        try:
            if failure.reason == "OTHER_WEIGHTS" and self.worker and (pin := self._request.weight_pin):
                failure = pin.refusal(f"the weights of {self.worker.url} changed")
            if failure.reason != "STOPPING":
                self.failures += 1
            elif self.worker:
                self.worker.note_stopping()
            self._move(failure)
        except Exception as fault:  # the engine has forgotten this rollout, and still has others to tell
            self._owner.fail(fault)

    def leave(self) -> None:
        """Moves to another worker, keeping the tokens sampled so far.

        If no other worker can take it, the rollout stays.
        """
        rest = replace(self._request, resumed_tokens=len(self._output), phase_start=self._phase_start)
        if self.worker and not self._leaving and self._owner.can_move(rest):
            self._leaving = True
            self.worker.engine.abort(self)

    def abort(self) -> None:
        self._aborted = True
        if self.worker:
            self.worker.engine.abort(self)
        else:
            self.end(ABORT)

    def end(self, reason: FinishReason) -> None:
        """Ends a rollout that is on no worker, with a last chunk that has no tokens."""
        chunk = Chunk(self.index, finish_reason=reason)
        self._add_text(chunk)
        self._deliver(chunk)

    def is_whole(self, context_length: int) -> bool:
        """Whether the rollout has its full length, although its worker failed before sending a finish reason."""
        scored, room = self._prompt.scored, context_length - len(self._prompt.token_ids)
        return len(self._output) >= (
            min(self._request.sampling.max_tokens or room, room) if scored is None else len(scored)
        )

    def continuation(self) -> Job:
        """The job for the next attempt. It keeps the rollout's random stream, so a move changes no sample."""
        done, request, prompt = len(self._output), self._request, self._prompt
        token_ids = np.concatenate([prompt.token_ids, np.array(self._output, np.int32)])
        return replace(
            self._job,
            request=replace(request.after(done, self._check.next_pass), phase_start=self._phase_start),
            prompt=replace(prompt, token_ids=token_ids, scored=None if prompt.scored is None else prompt.scored[done:]),
            rollouts=[self],
            attempt=self._job.attempt + 1,
            recomputed_end=len(token_ids) - 1 if done else 0,
        )

    @property
    def _phase_start(self) -> int | None:
        return len(self._output) - self._phases.tokens if self._phases and self._phases.constrained else None

    def _constrained(self, token_ids: Sequence[int]) -> Array:
        """An engine's own grammar has no phases, and applies to every token."""
        marks = np.ones(len(token_ids), np.int32)
        if phases := self._phases:
            for place, token in enumerate(token_ids):
                marks[place] = phases.constrained
                phases.feed(token)
        return marks

    def _move(self, failure: errors.RolltapError | None) -> None:
        left, self.worker = self.worker, None
        if left:
            left.engine.cancel(self)
            if self._aborted:
                self.end(ABORT)
            else:
                self._owner.move(self, left, failure)

    def _deliver(self, chunk: Chunk) -> None:
        chunk.index = self.index
        if self._marks_tokens and (chunk.token_count or chunk.finish_reason):
            chunk.arrays |= {"constrained": self._constrained(chunk.token_ids)}
        if not self._started:
            self._started, chunk.request_id = True, self.request_id
            chunk.captured = self.captured and bool(chunk.token_count or not chunk.finish_reason)
            chunk.arrays |= {"prompt_token_ids": self._prompt.token_ids}
        # After a move, the worker's prompt includes earlier output, which the caller must not see counted as cached
        # prompt.
        if chunk.cached_tokens > self._prompt_length:
            chunk.cached_tokens = self._prompt_length
        self._owner.deliver(self, chunk)

    def _add_text(self, chunk: Chunk) -> None:
        whole = self._stops is None and chunk.token_count >= ARRAY_TOKENS
        token_ids: Any = chunk.arrays["token_ids"].astype(np.uint32) if whole else chunk.token_ids
        shown = token_ids[:-1] if chunk.finish_reason == STOP and not self._request.keeps_stop_token else token_ids
        try:  # decoding raises IndexError for an id outside the vocabulary; the last token may not be decoded
            if len(token_ids) and token_ids[-1] >= self._vocabulary.size:
                raise IndexError
            if whole:
                chunk.text = self._decoder.decode_array(shown, chunk.finish_reason != GOES_ON)
            elif self._stops is None:
                chunk.text = self._decoder.decode(shown, chunk.finish_reason != GOES_ON)
            elif len(token_ids) < 4 or not self._passes_whole(chunk, shown, self._stops):
                chunk.text = "".join(self._until_stop(chunk, token_ids, len(shown), self._stops))
        except IndexError:
            raise BadReply("token_ids", "has an id outside the vocabulary") from None
        if not chunk.finish_reason:
            self._output += token_ids.tolist() if whole else token_ids

    def _passes_whole(self, chunk: Chunk, shown: Sequence[int], stops: Stops) -> bool:
        """Sets the text of a chunk that has no stop string, which is far cheaper than `_until_stop`.

        Returns False, and changes nothing, if the chunk needs `_until_stop`.
        """
        decoder = self._decoder.copy()
        if (text := stops.feed_unless_stopped(decoder.decode(shown, last=False))) is None:
            return False
        chunk.text = text + (stops.flush() + decoder.decode([], last=True) if chunk.finish_reason else "")
        self._decoder = decoder
        return True

    def _until_stop(self, chunk: Chunk, token_ids: Sequence[int], shown: int, stops: Stops) -> Iterator[str]:
        """Yields the text of the first `shown` tokens. A token that completes a stop string ends the rollout there."""
        for count, token_id in enumerate(token_ids, 1):
            if count > shown or self._decoder.hides(token_id):
                text, stop = stops.feed("", hidden=self._vocabulary.spelling(token_id))
            else:
                text, stop = stops.feed(self._decoder.decode([token_id], last=False))
            yield text
            if stop is not None:
                chunk.arrays, chunk.finish_reason = split_arrays(chunk.arrays, count)[0], STOP
                if self._keeps(stop):
                    yield stop
                return
        if chunk.finish_reason != GOES_ON:
            yield stops.flush() + self._decoder.decode([], last=True)

    def _keeps(self, stop: str) -> bool:
        """Whether the text includes this stop string.

        A stop string that is one special token counts as a stop token.
        """
        if stop in self._vocabulary.special_ids:
            return self._request.keeps_stop_token and stop in self._request.shown_tokens
        return self._request.keeps_stop_string
