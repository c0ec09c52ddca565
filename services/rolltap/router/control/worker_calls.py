"""The steps that pauses and weight updates share."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias

from rolltap._wire import errors
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation.recorder import Recorder
from rolltap.v1.fleet_pb2 import WorkerResult

log = logging.getLogger(__name__)

WorkerCall: TypeAlias = Callable[[Worker], Coroutine[Any, Any, None]]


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
    task = None if worker.problem else asyncio.create_task(call(worker))
    try:
        while task and not task.done() and not worker.problem:
            await asyncio.wait([task], timeout=0.2)
        if not (task and task.done()):
            raise errors.error("WORKER_LOST", f"{worker.url} is down: {worker.problem}")
        task.result()
    except errors.RolltapError as failure:
        log.warning("%s failed a call to the fleet: %s", worker.url, failure)
        if failure.reason not in errors.CODES:
            failure = errors.error("WORKER_FAILED", str(failure))
        return WorkerResult(url=worker.url, error=errors.to_message(failure))
    finally:
        if task:
            task.cancel()
    await members.check(worker)
    return WorkerResult(url=worker.url)
