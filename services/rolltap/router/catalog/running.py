"""Runs one model beside the default. It starts in the background, so that its outage holds up no other model."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress

from rolltap._wire.errors import RolltapError, error
from rolltap.router.assembly import Commons, read_files, serving_model
from rolltap.router.generation.metrics import read_fleet
from rolltap.router.served import ModelFleet
from rolltap.serving.process.startup import StartupError
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 5


class RunningModel:
    def __init__(self, fleet: ModelFleet, stored_id: str, commons: Commons) -> None:
        self.fleet = fleet
        self.stored_id = stored_id
        self._commons = commons
        self._stack = AsyncExitStack()
        self._following = self._closed = False
        self._waiting = False  # for a worker to say which model this is
        self._failure: StartupError | RolltapError | None = None  # of the last attempt, until the next begins
        self._retry_now = asyncio.Event()
        read_fleet(self._stack.enter_context(commons.metrics.part(model=fleet.name)), fleet.members, fleet.placement)
        self._stack.push_async_callback(fleet.members.close)
        self._tasks = Tasks(stops_service("the task that starts a model"))
        self._tasks.start(self._keep_trying())

    async def settle(self) -> None:
        """Waits until the model serves, or only lacks a healthy worker. Raises what keeps it from starting."""
        self._failure = None
        self._retry_now.set()
        while not (self.fleet.served or (self._waiting and not self.fleet.members.model.name)):
            if self._closed:
                raise self._removal()
            if self._failure:
                raise self._failure
            await asyncio.sleep(_POLL_SECONDS)

    async def close(self) -> None:
        self._closed = True
        await self._tasks.close()
        for call in list(self.fleet.aborts.calls):
            call.fail(self._removal())
        self.fleet.served, self.fleet.problem = None, "it was removed"
        await self._stack.aclose()

    def _removal(self) -> RolltapError:
        return error("NOT_FOUND", f"the model {self.fleet.name!r} was removed", field="model")

    async def _keep_trying(self) -> None:
        while self.fleet.served is None:
            try:
                await self._start()
            except (StartupError, RolltapError) as failure:
                if str(failure) != self.fleet.problem:
                    log.warning("cannot serve the model %r: %s", self.fleet.name, failure)
                self._failure, self.fleet.problem = failure, str(failure)
                self._retry_now.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY_SECONDS):
                        await self._retry_now.wait()

    async def _start(self) -> None:
        fleet = self.fleet
        files = await read_files(fleet.config)
        if not self._following:
            await fleet.shared.finish_reset()  # at once, since workers may be added before the model is known
            await fleet.members.start()
            self._following = True
        if not await fleet.members.identify():
            self._waiting, fleet.problem = True, "none of its workers has answered; see `rolltap workers`"
        while not fleet.members.model.name:
            await asyncio.sleep(_POLL_SECONDS)
        fleet.served = await self._stack.enter_async_context(serving_model(fleet, files, self._commons))
