"""Scores tokens on a stock server, through its prompt logprobs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from rolltap._wire.chunks import ABORT, LENGTH, Chunk, join_arrays
from rolltap._wire.output_arrays import chosen_ids
from rolltap._wire.tensors import Array, to_tensor
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.adapter import Adapter
from rolltap.router.engines.http.refusals import needs_backend
from rolltap.v1.generation_pb2 import Outputs, Sampling


async def score(server: Adapter, job: Job, name: str, context_length: int, version: str) -> AsyncGenerator[Chunk]:
    """Yields the job's only chunk. `version` is a weight version that the server had before the job began.

    A server names only the weights that it had at the end of a request. So if those are not `version`, some rows may be
    from older weights, and the tokens are scored again.
    """
    while True:
        chunks = await _score_once(server, job, name, context_length)
        if any(chunk.finish_reason == ABORT for chunk in chunks):
            yield Chunk(0, {}, ABORT, version)
            return
        if all(chunk.weight_version == version for chunk in chunks):
            yield Chunk(0, join_arrays(chunks), LENGTH, version, chunks[0].cached_tokens)
            return
        version = chunks[-1].weight_version


def whole_sequence(job: Job) -> Job:
    """The job with its scored tokens in the prompt."""
    return replace(job, prompt=replace(job.prompt, token_ids=np.concatenate([job.prompt.token_ids, scored(job)])))


def scored(job: Job) -> Array:
    assert job.prompt.scored is not None
    return job.prompt.scored


async def _score_once(server: Adapter, job: Job, name: str, context_length: int) -> list[Chunk]:
    tokens, outputs = scored(job), job.request.outputs
    if len(job.prompt.token_ids) + len(tokens) < context_length:
        return [await server.score(job, name)]
    # No server takes a prompt that fills its context, so the last token's row comes from sampling at its position.
    if outputs.ranks:
        raise needs_backend(server.kind, "outputs.ranks", "a stock server cannot rank the last token of its context")
    chosen, earlier = chosen_ids(outputs), Outputs()
    earlier.CopyFrom(outputs)
    if chosen is not None and chosen.ndim == 2:
        earlier.chosen_token_ids.CopyFrom(to_tensor(chosen[:-1]))
        chosen = chosen[-1]
    head = replace(job, request=replace(job.request, outputs=earlier), prompt=replace(job.prompt, scored=tokens[:-1]))
    chunks = [await server.score(head, name)] if len(tokens) > 1 else []

    # vLLM returns either the top k or chosen ids, so each takes a request.
    asked: list[tuple[Outputs, tuple[str, ...]]] = [(Outputs(chosen_token_ids=to_tensor(tokens[-1:])), ())]
    if outputs.top_logprobs:
        asked.append((Outputs(top_logprobs=outputs.top_logprobs), ("top_token_ids", "top_logprobs")))
    if chosen is not None:
        asked.append((Outputs(chosen_token_ids=to_tensor(chosen)), ("chosen_logprobs",)))
    for own, names in asked:
        if chunks and chunks[-1].finish_reason == ABORT:
            break
        chunk = await _sample_one(server, whole_sequence(head), name, own)
        if chunk.finish_reason != ABORT:
            arrays = chunk.arrays
            first = {} if names else {"token_ids": tokens[-1:], "logprobs": arrays["chosen_logprobs"][:, 0]}
            chunk.arrays = first | {key: arrays[key] for key in names}
        chunks.append(chunk)
    return chunks


async def _sample_one(server: Adapter, job: Job, name: str, outputs: Outputs) -> Chunk:
    """Samples one greedy token, whose logprobs are those of temperature 1."""
    request = replace(job.request, scoring=False, sampling=Sampling(max_tokens=1, temperature=0), outputs=outputs)
    job = replace(job, request=request, prompt=replace(job.prompt, scored=None))
    async with aclosing(server.generate(job, 0, name)) as stream:
        chunks = [chunk async for chunk in stream]
    return replace(chunks[-1], arrays=join_arrays(chunks))
