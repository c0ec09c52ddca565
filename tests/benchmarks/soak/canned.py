"""A canned worker, as a process. What it says is a function of the prompt, the seed, the sample and the position.

It takes only requests with the engine option `pace`, its tokens a step. The real worker refuses those.
"""

import asyncio
import struct
import sys
import zlib
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np

from rolltap._wire.chunks import ABORT, GOES_ON, LENGTH, split_arrays
from rolltap._wire.errors import error, invalid, to_message
from rolltap._wire.tensors import from_tensor
from rolltap.cli.running import run_service, watch_parent
from rolltap.serving.server import listen
from rolltap.v1 import worker_pb2 as pb
from tests.support.stand_in_workers import capabilities, check_answer

# The tiny model's. Its module would load torch.
VOCAB_SIZE, LAYERS, CONTEXT_LENGTH = 320, 3, 8192
STEP_SECONDS = 0.2
_STEPS_PER_FLUSH = 5  # for rollouts that are not streamed
_MESSAGE_BYTES = 1 << 20


def sample(prompt, seed, sample_index, count, k):
    """Each token is a checksum of all before it, so a worker that is resumed from a wrong history says wrong things."""
    state = zlib.crc32(struct.pack("<qI", seed, sample_index) + np.asarray(prompt, np.int32).tobytes())
    states, tokens = [], []
    for _ in range(count):
        states.append(state)
        tokens.append(3 + state % (VOCAB_SIZE - 3))  # the first three are special
        state = zlib.crc32(tokens[-1].to_bytes(4, "little"), state)
    states = np.array(states, np.int64)
    arrays = {"token_ids": np.array(tokens, np.int32), "logprobs": (-states / 2**32).astype(np.float32)}
    if k:
        arrays["top_token_ids"] = ((states[:, None] + np.arange(k)) % VOCAB_SIZE).astype(np.int32)
        arrays["top_logprobs"] = arrays["logprobs"][:, None] - np.arange(k, dtype=np.float32)
    return arrays


def experts(token_ids):
    """A row for each token but the last, which holds its position and its id."""
    rows = np.zeros((len(token_ids) - 1, LAYERS, 2), np.int32)
    rows[:, :, 0], rows[:, :, 1] = np.arange(len(rows))[:, None], np.asarray(token_ids)[:-1, None]
    return rows


@dataclass
class _Rollout:
    unsent: dict
    pace: int
    steps_per_chunk: int
    steps: int = 0


class _Stream:
    """One router's rollouts."""

    def __init__(self, description):
        self._description = description
        self._answers = []
        self._running = {}
        self._aborted = []
        self._failures = []

    async def read(self, requests):
        async for request in requests:
            for submission in request.submissions:
                self._submit(submission)
            for key in request.cancel_keys:
                self._running.pop(key, None)
            self._aborted += [key for key in request.abort_keys if self._running.pop(key, None)]
            if request.check:
                self._answers.append(check_answer(request, self._description))

    def step(self):
        """Returns this step's messages."""
        ended = [{"key": key, "finish_reason": ABORT} for key in self._aborted]
        messages, payloads = [pb.ServeResponse(chunks=ended, failures=self._failures)], [bytearray()]
        self._aborted, self._failures = [], []
        for key, rollout in list(self._running.items()):
            rollout.steps += 1
            if rollout.steps % rollout.steps_per_chunk:
                continue
            left = len(rollout.unsent["token_ids"])
            count = min(left, rollout.pace * rollout.steps_per_chunk)
            arrays, rollout.unsent = split_arrays(rollout.unsent, count)
            if count == left:
                del self._running[key]
            if len(payloads[-1]) > _MESSAGE_BYTES:
                messages.append(pb.ServeResponse())
                payloads.append(bytearray())
            messages[-1].chunks.add(
                key=key,
                weight_version="0",
                finish_reason=LENGTH if count == left else GOES_ON,
                arrays=[{"name": name, "shape": array.shape} for name, array in arrays.items()],
            )
            payloads[-1] += b"".join(array.tobytes() for array in arrays.values())
        for message, payload in zip(messages, payloads, strict=True):
            message.payload = bytes(payload)
        answers, self._answers = self._answers, []
        return [message for message in messages if message.chunks or message.failures] + answers

    def _submit(self, submission):
        if "pace" not in submission.engine_options:
            refusal = to_message(invalid("engine_options", "a canned worker needs a pace"))
            self._failures.append({"keys": [each.key for each in submission.rollouts], "error": refusal})
            return
        prompt, sampling, outputs = from_tensor(submission.prompt_token_ids), submission.sampling, submission.outputs
        pace = int(submission.engine_options["pace"])
        for rollout in submission.rollouts:
            arrays = sample(prompt, sampling.seed, rollout.sample_index, sampling.max_tokens, outputs.top_logprobs)
            if outputs.routed_experts:
                rows = experts(np.concatenate([prompt, arrays["token_ids"]]))
                arrays["routed_experts"] = rows[outputs.routed_experts_start :]
            self._running[rollout.key] = _Rollout(arrays, pace, 1 if submission.stream else _STEPS_PER_FLUSH)


class _Service:
    def __init__(self, model):
        sizes = {"vocab_size": VOCAB_SIZE, "context_length": CONTEXT_LENGTH, "layer_count": LAYERS}
        self._description = pb.DescribeResponse(
            model={"name": model, "eos_token_ids": [0], **sizes},
            capabilities=capabilities(max_running=1024, experts_per_token=2, engine_options=True),
            weight_version="0",
        )

    async def describe(self, request, context):
        return self._description

    async def serve(self, requests, context):
        stream = _Stream(self._description)
        reader = asyncio.create_task(stream.read(requests))
        try:
            while not reader.done():
                await asyncio.sleep(STEP_SECONDS)
                for message in stream.step():
                    yield message
            reader.result()
        finally:
            reader.cancel()

    async def stage_update(self, requests, context):
        """It has no weights, so it takes no update, and the real workers' answer decides."""
        async for request in requests:
            if request.part.end:
                break
        yield pb.StageUpdateResponse(error=to_message(error("WORKER_FAILED", "a canned worker has no weights")))

    def __getattr__(self, rpc):
        async def refuse(request, context):
            raise NotImplementedError(f"the soak does not call {rpc}")

        return refuse


@asynccontextmanager
async def _serve(model, port):
    async with listen("127.0.0.1", port, {pb.DESCRIPTOR.services_by_name["WorkerService"]: _Service(model)}) as server:
        yield server


if __name__ == "__main__":
    watch_parent()
    run_service("worker", _serve(sys.argv[1], int(sys.argv[2])))
