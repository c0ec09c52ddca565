"""A worker that computes nothing, and shares each step among its rollouts: `stand_in("paced_worker")`.

A step takes 5 ms and has about 2,048 tokens, for the 64 rollouts that have had the fewest chunks. So a chunk has at
least 32 tokens, as a real worker gathers for a call that does not stream. The model has 61 layers of 8 experts.
Rollouts with the seed FAILING_SEED stay until there are FAILING_ROLLOUTS, and fail in one step.
It accepts any weights. With a number as its argument it serves that many workers, and prints their URLs on one line.
"""

import asyncio
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from heapq import nsmallest

import numpy as np

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.chunks import GOES_ON, LENGTH, STOP, Chunk, in_messages
from rolltap._wire.codec.worker_steps import pack_step
from rolltap._wire.errors import error, to_message
from rolltap.v1.worker_pb2 import UPDATE_STEP_COMMIT, Failure, StageUpdateResponse
from tests.benchmarks.canned import sampled, serve_forever
from tests.benchmarks.grpc_worker import GrpcWorker
from tests.benchmarks.peers import EOS, MODEL
from tests.support.stand_in_workers import check_answer

LAYERS, EXPERTS = 61, 8
FAILING_SEED, FAILING_ROLLOUTS = 13, 8
_STEP_TOKENS, _STEP_ROLLOUTS, _STEP_SECONDS = 2048, 64, 0.005


class _Rollout:
    def __init__(self, key, submission):
        self.key, self.sampling, self.outputs = key, submission.sampling, submission.outputs
        self.left, self.chunks = self.sampling.max_tokens, 0
        self.prompt_rows = submission.prompt_token_ids.shape[0] - 1 - self.outputs.routed_experts_start

    def chunk(self, tokens):
        tokens = min(tokens, self.left)
        arrays = {name: array[:tokens] for name, array in sampled(0, _STEP_TOKENS, self.outputs.top_logprobs).items()}
        if self.outputs.routed_experts:
            arrays["routed_experts"] = np.ones((self.prompt_rows + tokens, LAYERS, EXPERTS), np.int32)
        self.left, self.prompt_rows, self.chunks = self.left - tokens, 0, self.chunks + 1
        if self.left or self.sampling.ignore_eos:
            return Chunk(self.key, arrays, GOES_ON if self.left else LENGTH, "default")
        arrays["token_ids"] = np.append(arrays["token_ids"][:-1], np.int32(EOS))
        return Chunk(self.key, arrays, STOP, "default")


class PacedWorker(GrpcWorker):
    async def serve(self, requests, context):
        running, failing, checks, submitted = {}, [], [], asyncio.Event()
        reader = asyncio.create_task(_read(requests, running, failing, checks, submitted))
        try:
            while True:
                if not running:
                    await submitted.wait()
                submitted.clear()
                while checks:
                    yield check_answer(checks.pop(), self._description)
                await asyncio.sleep(_STEP_SECONDS)
                due = nsmallest(_STEP_ROLLOUTS, running.values(), key=lambda rollout: rollout.chunks)
                chunks = [rollout.chunk(_STEP_TOKENS // len(due)) for rollout in due]
                for chunk in chunks:
                    if chunk.finish_reason:
                        del running[chunk.index]
                for message in in_messages(chunks, MAX_REPLY_BYTES):
                    yield pack_step(message)
                if len(failing) >= FAILING_ROLLOUTS:
                    yield pack_step([], [Failure(keys=failing, error=to_message(error("INTERNAL", "a step failed")))])
                    failing.clear()
        finally:
            reader.cancel()

    async def stage_update(self, requests, context):
        version = None
        async for request in requests:
            version = version or request.part.source.version
            if request.step == UPDATE_STEP_COMMIT:
                self._description.weight_version = version
            if request.part.end or request.step:
                yield StageUpdateResponse()


async def _read(requests, running, failing, checks, submitted):
    async for request in requests:
        submitted.set()
        checks += [request] if request.check else []
        for submission in request.submissions:
            if submission.sampling.seed == FAILING_SEED:
                failing += [rollout.key for rollout in submission.rollouts]
            else:
                running |= {rollout.key: _Rollout(rollout.key, submission) for rollout in submission.rollouts}
        for key in request.cancel_keys:
            running.pop(key, None)


@asynccontextmanager
async def _fleet(count=1):
    async with AsyncExitStack() as stack:
        workers = [PacedWorker(MODEL, LAYERS, EXPERTS) for _ in range(count)]
        yield " ".join([await stack.enter_async_context(worker.listening()) for worker in workers])


if __name__ == "__main__":
    serve_forever(_fleet(*map(int, sys.argv[1:])))
