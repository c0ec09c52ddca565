"""Adds, drains, removes and lists workers."""

from collections.abc import Mapping

from rolltap._wire import errors
from rolltap.router.fleet.addresses import FORMS, normal_url
from rolltap.router.fleet.members import Members, unlist
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fleet.worker import Worker
from rolltap.v1.fleet_pb2 import WorkerStatus
from rolltap.v1.fleet_store_pb2 import StoredFleet

MAX_ADDED_WORKERS = 4096


class Membership:
    def __init__(self, members: Members, shared: SharedState) -> None:
        self._members = members
        self._shared = shared

    async def workers(self) -> tuple[Mapping[str, Worker], StoredFleet]:
        """Returns the workers by URL and the fleet's state, with the changes that other replicas have stored."""
        await self._shared.refresh()
        return self._members.workers, self._shared.state

    async def add(self, given: str) -> WorkerStatus:
        url = worker_url(given)

        def edit(state: StoredFleet) -> None:
            unlist([url], state.added, state.removed, state.draining)
            if len(state.added) >= MAX_ADDED_WORKERS:
                raise errors.invalid("url", f"{MAX_ADDED_WORKERS} workers have been added already")
            state.added.append(url)

        await self._shared.change(edit)
        worker = self._members.workers[url]
        await self._members.check(worker)
        return worker.status()

    async def drain(self, given: str) -> None:
        url = worker_url(given)
        await self._shared.refresh()
        if url not in self._members.workers:
            raise errors.error("NOT_FOUND", f"the fleet has no worker {url}", field="url")

        def edit(state: StoredFleet) -> None:
            state.draining[:] = sorted({*state.draining, url})

        await self._shared.change(edit)

    async def remove(self, given: str) -> None:
        url = worker_url(given)

        def edit(state: StoredFleet) -> None:
            unlist([url], state.added, state.removed, state.draining)
            if url in self._members.configured():
                state.removed.append(url)

        await self._shared.change(edit)


def worker_url(given: str) -> str:
    url = normal_url(given)
    if url is None:
        raise errors.invalid("url", f"give {FORMS}")
    return url
