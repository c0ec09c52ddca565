"""A `RolloutLoop` behind the `Backend` interface. Each call passes from the event loop to the loop's own thread."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

from rolltap._wire.codec.weight_data import Part
from rolltap._wire.errors import error
from rolltap._wire.shared_tensors import NO_ARRAYS, SharedArrays
from rolltap.v1.fleet_pb2 import PauseMode, WeightsGroup, WeightsSource
from rolltap.v1.worker_pb2 import DescribeResponse, Submission
from rolltap.worker.backend import Backend, Deliver, Group, Staged, Statistics, TokenCounts
from rolltap.worker.backends.shared.adapter_updates import AdapterUpdates
from rolltap.worker.backends.shared.adapters import AdapterHost
from rolltap.worker.backends.shared.broadcast.group import BroadcastGroup
from rolltap.worker.backends.shared.loop_thread import LoopThread
from rolltap.worker.backends.shared.requests import decode_request
from rolltap.worker.backends.shared.rollout_loop import RolloutLoop
from rolltap.worker.backends.shared.sequences import DecodeRollout, DecodeSequence
from rolltap.worker.backends.shared.sleep import AwakeForCheck, Sleep
from rolltap.worker.backends.shared.weights import NewWeights, WeightStore
from rolltap.worker.config import WorkerConfig


@asynccontextmanager
async def threaded_backend(
    loop: RolloutLoop,
    executor: ThreadPoolExecutor,
    weights: WeightStore,
    adapters: AdapterHost,
    config: WorkerConfig,
    on_first_token: Callable[[float], None],
) -> AsyncIterator[Backend]:
    """`executor` has the one thread that runs the loop."""
    loop.on_first_token = on_first_token
    backend = ThreadedBackend(loop, executor, weights, adapters, config)
    try:
        yield backend
    finally:
        await backend.close()


class ThreadedBackend:
    def __init__(
        self,
        loop: RolloutLoop,
        executor: ThreadPoolExecutor,
        weights: WeightStore,
        adapters: AdapterHost,
        config: WorkerConfig,
    ) -> None:
        self.statistics = _statistics(loop)
        self._loop = loop  # only read here; every change goes through the loop's thread
        self._thread = LoopThread(loop)
        self._sleep = Sleep(loop, self._on_thread)
        self._executor = executor
        self._weights = weights
        self._max_step_seconds = config.max_step_seconds
        self._device = config.device
        self._adapters = AdapterUpdates(loop, adapters, self._on_thread, config)
        self._rollouts: dict[tuple[Hashable, int], DecodeRollout] = {}  # by owner and key, until they are released
        self._running: asyncio.Future[None] | None = None
        self._ended: asyncio.Future[None] = asyncio.Future()  # done once the loop's thread has stopped or died

    async def run(self, deliver: Deliver) -> None:
        events = asyncio.get_running_loop()
        self._running = events.run_in_executor(
            self._executor, self._thread.run, lambda reports: events.call_soon_threadsafe(deliver, reports)
        )
        self._running.add_done_callback(lambda _: self._ended.set_result(None))
        await asyncio.shield(self._running)  # a thread cannot be cancelled, so `close` stops it

    async def close(self) -> None:
        if self._running:
            self._thread.stop()
            await asyncio.wait([self._running])

    def describe(self) -> DescribeResponse:
        return self._loop.describe()

    def problem(self) -> str | None:
        if problem := self._loop.problem():
            return problem
        if self._thread.step_seconds > self._max_step_seconds:
            return f"a step has taken over {self._max_step_seconds:g} seconds (--max-step-seconds)"
        return None

    def submit(self, owner: Hashable, submission: Submission, kept: SharedArrays = NO_ARRAYS) -> None:
        request = decode_request(submission, self._loop.description, owner, kept)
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

    async def sleep(self) -> None:
        await self._sleep.sleep()

    async def wake(self) -> None:
        await self._sleep.wake()

    async def stage(self, source: WeightsSource, parts: AsyncIterator[Part]) -> Staged:
        if source.adapter:
            return AwakeForCheck(await self._adapters.stage(source, parts), self._sleep)
        weights = await self._weights.stage(source, parts)
        return AwakeForCheck(_StagedUpdate(self._loop, self._on_thread, source.version, weights), self._sleep)

    def group(self, settings: WeightsGroup) -> Group:
        return BroadcastGroup(settings, self._device)

    def weights(self, adapter: str) -> AsyncIterator[Part]:
        return self._adapters.stream(adapter) if adapter else self._weights.stream()

    async def remove_adapter(self, name: str) -> None:
        await self._adapters.remove(name)

    async def _on_thread(self, action: Callable[[], None]) -> None:
        await self._wait_for(self._thread.call(action))

    async def _wait_for(self, call: Future[None]) -> None:
        """Waits for the loop's thread to answer a call, or raises if the thread ends first."""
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
        loop: RolloutLoop,
        on_thread: Callable[[Callable[[], None]], Awaitable[None]],
        version: str,
        weights: NewWeights,
    ) -> None:
        self._loop = loop
        self._on_thread = on_thread
        self._version, self._old_version = version, loop.describe().weight_version
        self._weights = weights

    async def apply(self, checker: Hashable | None) -> None:
        await self._on_thread(partial(self._loop.update, self._version, self._weights, checker))

    async def revert(self) -> None:
        await self._on_thread(partial(self._loop.update, self._old_version, self._weights))

    async def close(self) -> None:
        await self._on_thread(self._loop.end_check)
        await asyncio.to_thread(self._weights.close)


def _statistics(loop: RolloutLoop) -> Statistics:
    scheduler = loop.scheduler

    def rollouts(sequences: Iterable[DecodeSequence]) -> int:
        return sum(len(sequence.rollouts) for sequence in list(sequences))  # a copy: the loop's thread changes them

    return Statistics(
        steps=lambda: loop.steps,
        output_tokens=lambda: loop.output_tokens,
        prompt_tokens=lambda: scheduler.prompt_tokens,
        cached_tokens=lambda: scheduler.cached_tokens,
        preemptions=lambda: scheduler.preemptions,
        running_rollouts=lambda: rollouts(scheduler.running),
        waiting_rollouts=lambda: rollouts(scheduler.waiting),
        kv_cache_usage_ratio=lambda: scheduler.cache_usage,
    )
