"""A scripted worker, for what a real one cannot be made to do on cue: hang, send wrong arrays, or flood."""

import asyncio
import tempfile
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import numpy as np
from grpc_health.v1.health_pb2 import HealthCheckRequest

from rolltap._wire.chunks import split_arrays
from rolltap._wire.errors import to_message
from rolltap.router import app
from rolltap.router.config import RouterConfig
from rolltap.serving.process.lifecycle import Lifecycle
from rolltap.serving.server import listen
from rolltap.v1 import generation_pb2, worker_pb2
from tests.support.canned_updates import CannedUpdates
from tests.support.models import EOS, VOCAB_SIZE
from tests.support.services import in_process
from tests.support.stand_in_workers import capabilities, check_answer

_SERVICE = worker_pb2.DESCRIPTOR.services_by_name["WorkerService"]


def canned_arrays(prompt, sample_index, tokens, k):
    """The arrays that a rollout gets. They differ by prompt and sample, and hold -inf."""
    random = np.random.default_rng([int(np.sum(prompt)), sample_index])
    arrays = {
        "token_ids": random.integers(3, VOCAB_SIZE, tokens, np.int32),
        "logprobs": -random.random(tokens, np.float32),
    }
    if k:
        arrays["top_token_ids"] = random.integers(0, VOCAB_SIZE, (tokens, k), np.int32)
        arrays["top_logprobs"] = -random.random((tokens, k), np.float32)
        arrays["top_logprobs"][:, -1] = -np.inf
    return arrays


def canned_replay(prompt, token_ids, outputs):
    """Masks and expert rows. An expert row is its position and the token there, and then zeros."""
    arrays = {}
    if outputs.sampling_mask > generation_pb2.SAMPLING_MASK_MODE_NONE:
        sizes = arrays["mask_sizes"] = token_ids % 3 + 1
        arrays["mask_token_ids"] = np.repeat(token_ids, sizes)
        if outputs.sampling_mask == generation_pb2.SAMPLING_MASK_MODE_SUPPORT:
            arrays["mask_support_logprobs"] = -np.repeat(token_ids, sizes).astype(np.float32)
        else:
            arrays["mask_selected_logprobs"] = -token_ids.astype(np.float32)
    for name in ("routed_experts", "indexer_topk"):
        if getattr(outputs, name):
            arrays[name] = canned_rows([*prompt, *token_ids[:-1]])[outputs.routed_experts_start :]
    return arrays


def canned_rows(consumed):
    rows = np.zeros((len(consumed), 3, 2), np.int32)
    rows[:, 0, 0], rows[:, 0, 1] = range(len(consumed)), consumed
    return rows


class CannedWorker(CannedUpdates):
    def __init__(self, model, *, context_length=1 << 21, vocab_size=VOCAB_SIZE, eos=(EOS,), hooks=(), **able):
        sizes = {"vocab_size": vocab_size, "context_length": context_length, "layer_count": 3}
        replay = {"sampling_mask": True, "experts_per_token": 2, "indexer_topk": 2}
        able["hooks"] = [{"name": name, "layers": range(3)} for name in hooks]
        self.description = worker_pb2.DescribeResponse(
            model={"name": model, "eos_token_ids": eos, **sizes},
            capabilities=capabilities(**{"max_running": 64, **replay, **able}),
        )
        self.script = None  # gives the tokens to say, from the submission and the sample's index
        self.weight_version = lambda token: "canned"
        self.submissions = []
        self.cancelled = []
        self.running = set()
        self.ending = None  # a finish reason to give in place of the true one
        self.failure = None  # what rollouts and updates fail with
        self.held = False  # while true, rollouts stop after their first chunk
        self.hung = False
        self.cached_tokens = 0
        self.tamper = lambda submission, arrays: arrays

    @asynccontextmanager
    async def listening(self, port=0):
        async with listen("127.0.0.1", port, {_SERVICE: self}) as self.server:
            self.url = f"grpc://{self.server.address}"
            yield self

    async def describe(self, request, context):
        while self.hung:
            await asyncio.sleep(0.01)
        return self.description

    async def pause_worker(self, request, context):
        self.description.paused = True
        return worker_pb2.PauseWorkerResponse()

    async def resume_worker(self, request, context):
        self.description.paused = False
        return worker_pb2.ResumeWorkerResponse()

    async def sleep_worker(self, request, context):
        self.description.asleep = True
        return worker_pb2.SleepWorkerResponse()

    async def wake_worker(self, request, context):
        self.description.asleep = False
        return worker_pb2.WakeWorkerResponse()

    async def flush_worker(self, request, context):
        return worker_pb2.FlushWorkerResponse()

    async def serve(self, requests, context):
        replies, tasks = asyncio.Queue(4), {}
        reader = asyncio.create_task(self._read(requests, replies, tasks))
        try:
            while True:
                yield await replies.get()
        finally:
            for task in [reader, *tasks.values()]:
                task.cancel()

    async def _read(self, requests, replies, tasks):
        async for request in requests:
            for submission in request.submissions:
                self.submissions.append(submission)
                for rollout in submission.rollouts:
                    task = tasks[rollout.key] = asyncio.create_task(self._run(submission, rollout, replies))
                    self.running.add(task)
                    task.add_done_callback(self.running.remove)
            for key in request.cancel_keys:
                self.cancelled.append(key)
                tasks[key].cancel()
            for key in request.abort_keys:
                if tasks[key].cancel():
                    last = {"key": key, "finish_reason": generation_pb2.FINISH_REASON_ABORT}
                    await replies.put(worker_pb2.ServeResponse(chunks=[last]))
            if request.check:
                answer = asyncio.create_task(self._answer(request, replies))
                tasks[answer] = answer
                answer.add_done_callback(tasks.pop)

    async def _answer(self, check, replies):
        health = await self.server._health.Check(HealthCheckRequest(service=_SERVICE.full_name), None)
        description = await self.describe(None, None) if health.status == health.SERVING else None
        await replies.put(check_answer(check, description))

    async def _run(self, submission, rollout, replies):
        if self.failure:
            failure = {"keys": [rollout.key], "error": to_message(self.failure)}
            return await replies.put(worker_pb2.ServeResponse(failures=[failure]))
        prompt = np.frombuffer(submission.prompt_token_ids.data, np.int32)
        sampling = submission.sampling
        said = self.script and self.script(submission, rollout.sample_index)[: sampling.max_tokens or None]
        tokens = len(said) if said else sampling.max_tokens or 4
        rest = canned_arrays(prompt, rollout.sample_index, tokens, submission.outputs.top_logprobs)
        if said:
            rest["token_ids"] = np.array(said, np.int32)
        rest |= canned_replay(prompt, rest["token_ids"], submission.outputs)
        stops = rest["token_ids"][-1] in [*sampling.stop_token_ids, *self.description.model.eos_token_ids]
        ending = generation_pb2.FINISH_REASON_STOP if stops else generation_pb2.FINISH_REASON_LENGTH
        step = 1 if submission.stream or self.held else 8192
        for start in range(0, tokens, step):
            arrays, rest = split_arrays(rest, min(step, tokens - start))
            arrays = self.tamper(submission, arrays)
            chunk = worker_pb2.WorkerChunk(
                key=rollout.key,
                weight_version=self.weight_version(start),
                cached_tokens=self.cached_tokens,
                finish_reason=(self.ending or ending) if start + step >= tokens else 0,
                arrays=[{"name": name, "shape": array.shape} for name, array in arrays.items()],
            )
            payload = b"".join(array.tobytes() for array in arrays.values())
            await replies.put(worker_pb2.ServeResponse(payload=payload, chunks=[chunk]))
            while self.held:
                await asyncio.sleep(0.01)


class Address(str):
    """A router's gRPC address, with its HTTP one in `http`."""


@contextmanager
def router(*workers, **settings):
    """A router in this process, in front of workers or their URLs. Yields its address."""
    urls = tuple(getattr(worker, "url", worker) for worker in workers)
    with tempfile.TemporaryDirectory() as folder:
        settings.setdefault("lifecycle", Lifecycle(stop_seconds=2))
        config = RouterConfig(urls, port=0, **{"health_interval": 0.05, "data_dir": Path(folder), **settings})
        with in_process(app.serve(config)) as server:
            address = Address(server.address)
            address.http, address.metrics = server.http_address, server.metrics_address
            yield address
