"""Keeps the workers in order of load, so that placing a job does not take longer in a larger fleet."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rolltap.router.fleet.worker import OVERFILL, Worker


class _Entry(NamedTuple):
    share: float  # the worker's load over its capacity
    last_job: int
    serial: int  # unique, so that workers are never compared
    worker: Worker


class LoadOrder:
    """The order only says which workers to try first. Whether one can take a job is for the worker itself to say."""

    def __init__(self, workers: Mapping[str, Worker]) -> None:
        self._workers = workers
        self._sorted: list[_Entry] = []
        self._entries: dict[Worker, _Entry] = {}
        self._changed: dict[Worker, None] = {}
        self._stalled: set[Worker] = set()
        self._largest_capacity = 1
        self._serials = itertools.count()
        self.note_change(None)

    def note_change(self, worker: Worker | None) -> None:
        """Notes that a worker's load or description has changed. With None, the list of workers may have changed."""
        if worker:
            self._changed[worker] = None
        else:
            self._changed |= dict.fromkeys([*self._entries, *self._workers.values()])

    def with_room(self, rollouts: int) -> Iterator[Worker]:
        """Yields every worker that may have room for this many more rollouts, the least loaded first."""
        self._sort()
        fullest = OVERFILL - (rollouts - 0.5) / self._largest_capacity
        for share, _, _, worker in self._sorted:
            if share and share > fullest:
                break
            yield worker
        # Some of a stalled worker's load may not count. See `Worker.has_room`.
        for entry in sorted(map(self._entries.__getitem__, self._stalled)):
            if entry.share and entry.share > fullest:
                yield entry.worker

    def _sort(self) -> None:
        for worker in self._changed:
            if old := self._entries.pop(worker, None):
                del self._sorted[bisect.bisect_left(self._sorted, old)]
                self._stalled.discard(worker)
            if self._workers.get(worker.url) is worker:
                capacity = worker.capacity
                entry = _Entry(worker.load / capacity, worker.last_job, next(self._serials), worker)
                bisect.insort(self._sorted, entry)
                self._entries[worker] = entry
                self._largest_capacity = max(self._largest_capacity, capacity)
                if worker.stalled:
                    self._stalled.add(worker)
        self._changed.clear()
