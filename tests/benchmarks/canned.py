"""What the canned workers say, and how they run. Both kinds say the same."""

import asyncio
import gc
from functools import cache

import numpy as np
import uvloop

from rolltap.serving.process.allocator import reuse_buffers
from rolltap.serving.process.event_loop import ServiceLoop
from tests.benchmarks.peers import VOCAB_SIZE

FIRST_PLAIN_TOKEN = 256  # past the special tokens
STEP_SECONDS = 0.02  # between the tokens of a streamed rollout


@cache
def sampled(sample_index, tokens, k):
    """A rollout's arrays. They depend on nothing else, so a worker encodes each reply once."""
    random = np.random.default_rng(sample_index)
    arrays = {
        "token_ids": random.integers(FIRST_PLAIN_TOKEN, VOCAB_SIZE, tokens, np.int32),
        "logprobs": -random.random(tokens, np.float32),
    }
    if k:
        arrays["top_token_ids"] = random.integers(0, VOCAB_SIZE, (tokens, k), np.int32)
        arrays["top_logprobs"] = -np.sort(20 * random.random((tokens, k), np.float32))
    return arrays


def spare_no_memory():
    """For clients and stand-ins, on every side alike."""
    gc.disable()
    reuse_buffers()


def serve_forever(listening):
    """`listening` is an async context that yields a URL, which `peers.stand_in` reads."""

    async def serve():
        async with listening as url:
            print(url, flush=True)
            await asyncio.Event().wait()

    spare_no_memory()
    uvloop.run(serve(), loop_factory=ServiceLoop)
