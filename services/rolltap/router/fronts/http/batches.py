"""Reads a call's batches of chunks, for the dialects that format them as a reply."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing

import numpy as np

from rolltap._wire.chunks import ABORT, Chunk
from rolltap._wire.errors import error
from rolltap.router.fronts.http.json_arrays import numbers
from rolltap.router.fronts.http.lazy_json import BYTES_PER_COST, Joined
from rolltap.router.generation.generator import Batches
from rolltap.serving.process.call_memory import call_account, kept


async def failing_on_abort(batches: Batches) -> Batches:
    """Turns an abort into an error that SDKs retry, because an agent would take a partial reply for the answer."""
    async with aclosing(batches):
        async for batch in batches:
            if any(chunk.finish_reason == ABORT for chunk in batch):
                raise error("ROLLOUT_ABORTED", "the reply was aborted; send the request again", retry_after=1)
            yield batch


async def gather(batches: Batches) -> list[list[Chunk]]:
    """Waits for every rollout, and returns each rollout's chunks, in the order of their indices."""
    rollouts: dict[int, list[Chunk]] = defaultdict(list)
    async with aclosing(batches):
        async for batch in batches:
            for chunk in batch:
                rollouts[chunk.index].append(kept(chunk, copy=not chunk.finish_reason))
    # The reply joins one rollout's arrays at a time.
    call_account.get().charge(max((sum(chunk.nbytes for chunk in chunks) for chunks in rollouts.values()), default=0))
    return [rollouts[index] for index in sorted(rollouts)]


def cost_of(chunks: Sequence[Chunk]) -> int:
    """The cost of formatting these chunks, for `Later`. It leaves out the lazy values within."""
    return 64 + sum(2 * chunk.token_count + chunk.nbytes // BYTES_PER_COST for chunk in chunks)


def prompt_token_ids(chunks: Sequence[Chunk]) -> Joined:
    name = "prompt_token_ids"
    return numbers(np.concatenate([chunk.arrays[name] for chunk in chunks if name in chunk.arrays]))
