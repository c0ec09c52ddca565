"""A worker that computes nothing: `stand_in("grpc_worker", *flags)`.

A rollout has `max_tokens` tokens. Without `ignore_eos`, the last is the end-of-text token. One that is not streamed is
answered at once. Those that are streamed get a token each per step, and no expert rows.
"""

import argparse
import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache

import grpc
import numpy as np

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.chunks import GOES_ON, LENGTH, STOP, Chunk, in_messages
from rolltap._wire.codec.worker_steps import pack_step
from rolltap.serving.server import listen
from rolltap.v1 import worker_pb2
from tests.benchmarks.canned import STEP_SECONDS, sampled, serve_forever
from tests.benchmarks.peers import EOS, MODEL, VOCAB_SIZE
from tests.support.stand_in_workers import capabilities, check_answer

CONTEXT_LENGTH = 1 << 18


class BareWorker:
    """A subclass adds `describe` and `serve`."""

    @asynccontextmanager
    async def listening(self):
        service = worker_pb2.DESCRIPTOR.services_by_name["WorkerService"]
        async with listen("127.0.0.1", 0, {service: self}) as server:
            yield f"grpc://{server.address}"

    async def _unsupported(self, request, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED)

    pause_worker = resume_worker = flush_worker = update_worker = stage_update = read_weights = _unsupported
    sleep_worker = wake_worker = join_group = leave_group = remove_worker_adapter = _unsupported


class GrpcWorker(BareWorker):
    def __init__(self, model, layers, experts_per_token):
        sizes = {"vocab_size": VOCAB_SIZE, "context_length": CONTEXT_LENGTH, "layer_count": layers}
        self._description = worker_pb2.DescribeResponse(
            model={"name": model, "eos_token_ids": [EOS], **sizes},
            capabilities=capabilities(max_running=1024, experts_per_token=experts_per_token),
        )
        self._experts = np.random.default_rng(0).integers(0, 128, (1024, layers, experts_per_token), np.int32)

    async def describe(self, request, context):
        return self._description

    async def serve(self, requests, context):
        steps, streams, started = asyncio.Queue(), {}, asyncio.Event()
        jobs = self._read(requests, steps, streams, started), _step(steps, streams, started)
        tasks = list(map(asyncio.create_task, jobs))
        try:
            while True:
                ready = [await steps.get()]
                while not steps.empty():  # as in a real worker, all that is ready shares a step
                    ready.append(steps.get_nowait())
                chunks = []
                for each in ready:
                    if isinstance(each, list):
                        chunks += each
                    else:
                        yield each
                for message in in_messages(chunks, MAX_REPLY_BYTES):
                    yield pack_step(message)
        finally:
            for task in tasks:
                task.cancel()

    async def _read(self, requests, steps, streams, started):
        async for request in requests:
            for submission in request.submissions:
                sampling, outputs = submission.sampling, submission.outputs
                work = (sampling.max_tokens, outputs.top_logprobs, sampling.ignore_eos)
                if submission.stream:
                    streams |= {r.key: iter(_token_by_token(r.sample_index, *work)) for r in submission.rollouts}
                    started.set()
                    continue
                chunks = [Chunk(r.key, *_whole(r.sample_index, *work), "default") for r in submission.rollouts]
                if outputs.routed_experts:
                    rows = submission.prompt_token_ids.shape[0] + sampling.max_tokens - 1 - outputs.routed_experts_start
                    experts = np.resize(self._experts, (rows, *self._experts.shape[1:]))
                    for chunk in chunks:
                        chunk.arrays = chunk.arrays | {"routed_experts": experts}
                steps.put_nowait(chunks)
            if request.check:
                steps.put_nowait(check_answer(request, self._description))
            for key in request.cancel_keys:
                streams.pop(key, None)


async def _step(steps, streams, started):
    while True:
        await started.wait()
        await asyncio.sleep(STEP_SECONDS)
        chunks = [Chunk(key, *next(tokens), "default") for key, tokens in streams.items()]
        for chunk in chunks:
            if chunk.finish_reason:
                del streams[chunk.index]
        steps.put_nowait(chunks)


@cache
def _whole(sample_index, tokens, k, ignore_eos):
    arrays = sampled(sample_index, tokens, k)
    if ignore_eos:
        return arrays, LENGTH
    return arrays | {"token_ids": np.append(arrays["token_ids"][:-1], np.int32(EOS))}, STOP


@cache
def _token_by_token(sample_index, tokens, k, ignore_eos):
    arrays, ending = _whole(sample_index, tokens, k, ignore_eos)
    return [
        ({name: array[row : row + 1] for name, array in arrays.items()}, ending if row == tokens - 1 else GOES_ON)
        for row in range(tokens)
    ]


@asynccontextmanager
async def _on_several_ports(worker, copies):
    async with AsyncExitStack() as stack:
        yield " ".join([await stack.enter_async_context(worker.listening()) for _ in range(copies)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=MODEL, help="Its tokenizer must have the default's size and end token.")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--experts-per-token", type=int, default=8)
    parser.add_argument("--copies", type=int, default=1, help="How many ports to serve. Their URLs share one line.")
    options = vars(parser.parse_args())
    copies = options.pop("copies")
    serve_forever(_on_several_ports(GrpcWorker(**options), copies))
