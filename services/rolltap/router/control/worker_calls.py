"""Makes control calls to workers: the steps that pauses, sleeps and weight updates share."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias, TypeVar

from rolltap._wire import errors
from rolltap.router.fleet.members import Members, unlist
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation.recorder import Recorder
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_pb2 import WorkerResult
from rolltap.v1.fleet_store_pb2 import StoredFleet

log = logging.getLogger(__name__)

WorkerCall: TypeAlias = Callable[[Worker], Coroutine[Any, Any, None]]
_T = TypeVar("_T")

_REFUSALS = ("INVALID_FIELD", "UNSUPPORTED_FIELD", "WEIGHT_CHECK_FAILED")


async def finish_backlog(recorder: Recorder | None, shared: SharedState) -> None:
    """Waits for the activations that are still to be recomputed, which need running workers and the present weights."""
    if recorder and not shared.state.paused:
        await recorder.finish_backlog()


async def call_worker(members: Members, worker: Worker, call: WorkerCall) -> WorkerResult:
    """Makes a control call to one worker, and returns a RolltapError as the worker's result.

    There is no timeout, because a call can take hours. It is cancelled only if the worker fails a health check.
    """
    if worker.problem:  # the worker may have recovered since its last check
        await members.check(worker)
    try:
        await unless_down(worker, call(worker))
    except errors.RolltapError as failure:
        log.warning("%s failed a call to the fleet: %s", worker.url, failure)
        if failure.reason not in errors.CODES:
            failure = errors.error("WORKER_FAILED", str(failure))
        if not worker.problem:  # a failed load may have changed its weight version
            await members.check(worker)
        return WorkerResult(url=worker.url, error=errors.to_message(failure))
    await members.check(worker)
    return WorkerResult(url=worker.url)


async def call_workers(members: Members, workers: Iterable[Worker], call: WorkerCall) -> list[WorkerResult]:
    return await asyncio.gather(*(call_worker(members, worker, call) for worker in workers))


async def unless_down(worker: Worker, work: Awaitable[_T]) -> _T:
    """Awaits work that depends on a worker. Cancels it and raises WORKER_LOST if the worker fails a health check."""
    task = asyncio.ensure_future(work)
    try:
        while not task.done():
            if worker.problem:
                raise errors.error("WORKER_LOST", f"{worker.url} is down: {worker.problem}")
            await asyncio.wait([task], timeout=0.2)
        return task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def all_failed(results: Sequence[WorkerResult]) -> errors.RolltapError:
    """The error of a call that every one of these workers failed. A refusal of the call keeps its reason and field."""
    failures = {result.url: errors.from_message(result.error) for result in results}
    url, failure = min(failures.items(), key=lambda each: each[1].reason not in _REFUSALS)
    message = f"{len(results)} of {len(results)} workers failed, such as {url}: {failure}"
    reason = failure.reason if failure.reason in _REFUSALS else "WORKER_FAILED"
    return errors.error(reason, message, field=failure.field, worker=url)


def some_succeeded(results: list[WorkerResult]) -> list[WorkerResult]:
    """Returns `results`, or raises if there are some and all are errors."""
    if results and all(result.HasField("error") for result in results):
        raise all_failed(results)
    return results


@asynccontextmanager
async def resuming_if_lost(shared: SharedState, workers: Iterable[Worker]) -> AsyncIterator[None]:
    """Wraps a load on stock servers, which pause for it. If this router dies meanwhile, another resumes them."""
    stock = [worker for worker in workers if not worker.engine.stages]
    running = [worker for worker in stock if not worker.description.paused]

    def note(state: StoredFleet) -> None:
        state.unresumed[:] = sorted({*state.unresumed, *(worker.url for worker in running)})

    def forget(state: StoredFleet) -> None:
        unlist([worker.url for worker in running if not (worker.problem or worker.behind)], state.unresumed)

    if running:
        await shared.change(note)
    try:
        async with _weights_on_device(shared, stock):
            yield
    finally:
        if running:
            with suppress(errors.RolltapError):  # a needless resume is harmless
                await shared.change(forget)


@asynccontextmanager
async def _weights_on_device(shared: SharedState, stock: Iterable[Worker]) -> AsyncIterator[None]:
    """A stock server that is asleep would load into memory that it has freed. Raises if any cannot take it back."""
    sleepers = [worker for worker in stock if worker.url in shared.state.sleepers and not worker.problem]

    async def on_sleepers(call: WorkerCall) -> list[BaseException]:
        calls = (unless_down(worker, call(worker)) for worker in sleepers)
        return [failure for failure in await asyncio.gather(*calls, return_exceptions=True) if failure]

    try:
        for failure in await on_sleepers(lambda worker: worker.engine.wake(only_weights=True)):
            raise failure
        yield
    finally:
        for failure in await run_to_end(on_sleepers(lambda worker: worker.engine.sleep())) if sleepers else ():
            log.warning("a worker did not go back to sleep after a load: %s", failure)
