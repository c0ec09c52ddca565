"""The torch backend's side of the `Backend` interface. It passes each call from the event loop to the decode thread."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

from rolltap._wire.errors import error
from rolltap._wire.sender import Sender
from rolltap.serving.model.checkpoints import TokenizerCheck
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_pb2 import PauseMode, WeightsPart, WeightsSource
from rolltap.v1.worker_pb2 import DescribeResponse, Submission
from rolltap.worker.backend import Backend, Deliver, Staged, Statistics, TokenCounts
from rolltap.worker.backends.torch.build import build_decode_loop, build_tokenizer_check
from rolltap.worker.backends.torch.decode_loop import DecodeLoop
from rolltap.worker.backends.torch.decode_thread import DecodeThread
from rolltap.worker.backends.torch.requests import decode_request
from rolltap.worker.backends.torch.sequences import DecodeRollout, DecodeSequence
from rolltap.worker.backends.torch.weights.folder import stage_folder
from rolltap.worker.backends.torch.weights.staging import StagedWeights
from rolltap.worker.backends.torch.weights.stream import stage_stream, stream_weights
from rolltap.worker.config import WorkerConfig


@asynccontextmanager
async def open_backend(
    config: WorkerConfig, sender: Sender | None, on_first_token: Callable[[float], None]
) -> AsyncIterator[Backend]:
    # The model loads on the thread that will run it, because each thread that uses torch gets its own thread pool.
    with ThreadPoolExecutor(1, "decode") as executor:
        on_thread = partial(asyncio.get_running_loop().run_in_executor, executor)
        decode_loop = await on_thread(build_decode_loop, config, sender)
        decode_loop.on_first_token = on_first_token
        tokenizer_check = await on_thread(build_tokenizer_check, config, decode_loop)
        backend = TorchBackend(decode_loop, executor, tokenizer_check, config.max_step_seconds)
        try:
            yield backend
        finally:
            await backend.close()


class TorchBackend:
    def __init__(
        self,
        decode_loop: DecodeLoop,
        executor: ThreadPoolExecutor,
        tokenizer_check: TokenizerCheck | None,
        max_step_seconds: float,
    ) -> None:
        self.statistics = _statistics(decode_loop)
        self._decode_loop = decode_loop  # only read here; every change goes through the decode thread
        self._thread = DecodeThread(decode_loop)
        self._executor = executor
        self._tokenizer_check = tokenizer_check
        self._max_step_seconds = max_step_seconds
        self._rollouts: dict[tuple[Hashable, int], DecodeRollout] = {}  # by owner and key, until they are released
        self._running: asyncio.Future[None] | None = None
        self._ended: asyncio.Future[None] = asyncio.Future()  # done once the decode thread has stopped or died

    async def run(self, deliver: Deliver) -> None:
        loop = asyncio.get_running_loop()
        self._running = loop.run_in_executor(
            self._executor, self._thread.run, lambda reports: loop.call_soon_threadsafe(deliver, reports)
        )
        self._running.add_done_callback(lambda _: self._ended.set_result(None))
        await asyncio.shield(self._running)  # a thread cannot be cancelled, so `close` stops it

    async def close(self) -> None:
        if self._running:
            self._thread.stop()
            await asyncio.wait([self._running])

    def describe(self) -> DescribeResponse:
        return self._decode_loop.describe()

    def problem(self) -> str | None:
        if self._decode_loop.broken:
            return "the device has failed; restart the worker"
        if self._thread.step_seconds > self._max_step_seconds:
            return f"a step has taken over {self._max_step_seconds:g} seconds (--max-step-seconds)"
        return None

    def submit(self, owner: Hashable, submission: Submission) -> None:
        request = decode_request(submission, self._decode_loop.description, owner)
        for rollout in request.rollouts:
            self._rollouts[owner, rollout.key] = rollout
        self._thread.submit(request)

    def hold(self, owner: Hashable, held: bool) -> None:
        self._thread.hold(owner, held)

    def cancel(self, owner: Hashable, keys: Sequence[int]) -> None:
        self._thread.cancel([self._rollouts[owner, key] for key in keys])

    def abort(self, owner: Hashable, keys: Sequence[int]) -> None:
        self._thread.abort([self._rollouts[owner, key] for key in keys])

    def release(self, owner: Hashable, key: int) -> TokenCounts:
        rollout = self._rollouts.pop((owner, key))
        return TokenCounts(len(rollout.request.prompt), rollout.request.cached_tokens or 0, rollout.token_count)

    async def pause(self, mode: PauseMode) -> None:
        await self._wait_for(self._thread.pause(mode))

    async def resume(self) -> None:
        await self._wait_for(self._thread.resume())

    async def flush_cache(self) -> None:
        await self._wait_for(self._thread.flush_cache())

    async def stage(self, source: WeightsSource, parts: AsyncIterator[WeightsPart]) -> Staged:
        model = self._decode_loop.model
        if source.folder:
            weights = await run_to_end(asyncio.to_thread(stage_folder, model, source.folder, self._tokenizer_check))
        else:
            weights = await stage_stream(model, parts)
        return _StagedUpdate(self._decode_loop, self._on_thread, source.version, weights)

    def weights(self) -> AsyncIterator[WeightsPart]:
        return stream_weights(self._decode_loop.model)

    async def _on_thread(self, action: Callable[[], None]) -> None:
        await self._wait_for(self._thread.call(action))

    async def _wait_for(self, call: Future[None]) -> None:
        """Waits for the decode thread to answer a call, or raises if the thread ends first."""
        answer = asyncio.wrap_future(call)
        try:
            await asyncio.wait([answer, self._ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()  # does nothing to an answer that has come
        if answer.cancelled():
            raise error("WORKER_LOST", "the worker's engine has stopped; see its log")
        answer.result()


class _StagedUpdate:
    def __init__(
        self,
        decode_loop: DecodeLoop,
        on_thread: Callable[[Callable[[], None]], Awaitable[None]],
        version: str,
        weights: StagedWeights,
    ) -> None:
        self._decode_loop = decode_loop
        self._on_thread = on_thread
        self._version, self._old_version = version, decode_loop.describe().weight_version
        self._weights = weights

    async def apply(self, checker: Hashable | None) -> None:
        await self._on_thread(partial(self._decode_loop.update, self._version, self._weights, checker))

    async def revert(self) -> None:
        await self._on_thread(partial(self._decode_loop.update, self._old_version, self._weights))

    async def close(self) -> None:
        await self._on_thread(self._decode_loop.end_check)
        del self._weights


def _statistics(decode_loop: DecodeLoop) -> Statistics:
    scheduler, memory = decode_loop.scheduler, decode_loop.scheduler.memory

    def rollouts(sequences: Iterable[DecodeSequence]) -> int:
        return sum(len(sequence.rollouts) for sequence in list(sequences))  # a copy: the decode thread changes them

    return Statistics(
        steps=lambda: decode_loop.steps,
        output_tokens=lambda: decode_loop.output_tokens,
        prompt_tokens=lambda: scheduler.prompt_tokens,
        cached_tokens=lambda: scheduler.cached_tokens,
        preemptions=lambda: scheduler.preemptions,
        running_rollouts=lambda: rollouts(scheduler.running),
        waiting_rollouts=lambda: rollouts(scheduler.waiting),
        kv_cache_usage_ratio=lambda: 1 - memory.available / memory.page_count,
    )
