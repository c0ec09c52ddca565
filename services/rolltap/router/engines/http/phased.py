"""Runs a rollout with a grammar on a stock server, with one request for each phase.

A server applies a grammar to all of a request's output. So only separate requests leave reasoning truly free, with the
model's own logprobs. Each continues from the last one's tokens, which the server has cached.
"""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from rolltap._wire.chunks import ABORT, GOES_ON, LENGTH, STOP, Chunk, split_arrays
from rolltap._wire.messages import json_values
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.refusals import needs_backend
from rolltap.router.engines.options.structural_tags import UnenforcedError, engine_option
from rolltap.router.grammar.phases import Grammar, Phase
from rolltap.router.request import Request

# Each live phase's engine option, which all the rollouts of a call share.
_OPTIONS: WeakKeyDictionary[Phase, dict[str, str]] = WeakKeyDictionary()


def requests_to_check(request: Request, kind: str) -> Iterator[Request]:
    """Yields a request like each that the server would get. `kind` is the server's."""
    if not (grammar := request.grammar):
        yield request
        return
    if request.phase_start is not None and request.phase_start < request.resumed_tokens:
        raise needs_backend(kind, grammar.field, "a stock server cannot go on with a text that another worker began")
    for index, phase in enumerate(grammar.phases):
        try:
            yield _for_phase(replace(request, resumed_tokens=request.resumed_tokens + index), grammar, phase, kind)
        except UnenforcedError as what:
            raise needs_backend(kind, grammar.field, f"a stock server would not enforce {what}") from None


async def run_phases(
    job: Job, grammar: Grammar, kind: str, context_length: int, generate: Callable[[Job], AsyncGenerator[Chunk]]
) -> AsyncGenerator[Chunk]:
    """`generate` sends a new request, after it has stopped the one before."""
    tracker, cached_tokens = grammar.tracker(), None
    for token in job.prompt.token_ids[len(job.prompt.token_ids) - job.request.resumed_tokens :].tolist():
        tracker.feed(token)
    while True:
        request, sampled = job.request, list[int]()
        part = _for_phase(request, grammar, grammar.phases[tracker.index], kind)
        own_stops = part.end_token_ids.difference(request.stop_token_ids)
        room = min(request.sampling.max_tokens or context_length, context_length - len(job.prompt.token_ids))
        async with aclosing(generate(replace(job, request=part))) as chunks:
            async for chunk in chunks:
                token_ids, reason = chunk.token_ids, chunk.finish_reason
                if cached_tokens is not None:  # a later request finds this rollout's own tokens in the cache
                    chunk.cached_tokens = cached_tokens
                ends = (at for at, token in enumerate(token_ids, 1) if tracker.feed(token) or token in own_stops)
                count = next(ends, None)
                sampled += token_ids[:count]
                if count is None:
                    yield chunk
                    if reason:
                        return
                    continue
                stopped = STOP if sampled[-1] in request.stop_token_ids else LENGTH if len(sampled) == room else GOES_ON
                chunk.arrays = split_arrays(chunk.arrays, count)[0]
                reason = chunk.finish_reason = ABORT if reason == ABORT else stopped
                cached_tokens = chunk.cached_tokens
                yield chunk
                if reason:
                    return
                break
            else:
                return
        prompt = np.concatenate([job.prompt.token_ids, np.array(sampled, np.int32)])
        request = request.after(len(sampled), len(prompt) - 1)
        job = replace(job, request=request, prompt=replace(job.prompt, token_ids=prompt))


def _for_phase(request: Request, grammar: Grammar, phase: Phase, kind: str) -> Request:
    """A phase with an exit is streamed, so that the router sees the exit soon. A stop token saves even that wait."""
    request = replace(request, grammar=None, stream=request.stream or bool(phase.exits))
    if phase.node is None:
        ends = (grammar.added_ids.get(way_out.text) for way_out in phase.exits)
        return replace(request, end_token_ids=request.end_token_ids.union(end for end in ends if end is not None))
    if phase not in _OPTIONS:
        _OPTIONS[phase] = json_values(engine_option(phase.node))
    # A vLLM with a reasoning parser would otherwise wait for the end of reasoning itself.
    ended = {"reasoning_ended": "true"} if kind == "vllm" else {}
    options = {**request.engine_options, **_OPTIONS[phase], **ended}
    return replace(request, engine_options=options, phase_start=request.resumed_tokens)
