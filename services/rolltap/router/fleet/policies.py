"""The routing policies, each of which chooses a job's worker from among those that have room."""

import hashlib
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeAlias

from rolltap.router.fleet.worker import Worker
from rolltap.router.request import Prompt

_REMEMBERED_PREFIXES = 200_000
_SHORTEST_STEP = 16


@dataclass(frozen=True, slots=True)
class Candidates:
    """The workers that a job may go to. Checking a worker takes time, so a policy checks only until one passes."""

    by_load: Iterator[Worker]  # the least loaded first
    by_url: Mapping[str, Worker]
    can_take: Callable[[Worker], bool]

    def first(self, workers: Iterable[Worker | None]) -> Worker | None:
        return next(filter(self.can_take, filter(None, workers)), None)


# Chooses a worker, given the candidates, the prompt and the number of the prompt's rollouts. None if none can take it.
Policy: TypeAlias = Callable[[Candidates, Prompt, int], Worker | None]


def round_robin(workers: Candidates, prompt: Prompt, rollouts: int) -> Worker | None:
    return workers.first(sorted(workers.by_load, key=attrgetter("last_job")))


def least_loaded(workers: Candidates, prompt: Prompt, rollouts: int) -> Worker | None:
    return workers.first(workers.by_load)


class PrefixAware:
    """Sends a prompt to the worker that last got its session or prefix, unless that worker is much busier.

    Prefixes are keyed by a checksum, because a collision only costs a cache miss.
    """

    def __init__(self) -> None:
        self._urls: OrderedDict[int | str, str] = OrderedDict()  # by prefix or session, least recently used first

    def __call__(self, workers: Candidates, prompt: Prompt, rollouts: int) -> Worker | None:
        if (idlest := least_loaded(workers, prompt, rollouts)) is None:
            return None
        session, prefixes = prompt.lineage.session_id, list(_prefixes(prompt))
        # Only a prefix of at least half the prompt counts, or a shared system prompt would draw every request to one
        # worker.
        hints: list[int | str] = [key for length, key in reversed(prefixes) if 2 * length >= len(prompt.token_ids)]
        chosen = workers.first(workers.by_url.get(self._urls.get(key, "")) for key in ([session] if session else hints))
        if chosen is None and session:  # rendezvous hashing, so that every replica chooses the same worker
            urls = sorted(workers.by_url, key=lambda url: hashlib.sha256(f"{session} {url}".encode()).digest())
            chosen = workers.first(map(workers.by_url.get, reversed(urls)))

        fair_load = idlest.load / idlest.capacity * (chosen or idlest).capacity
        if chosen is None or chosen.load > 1.5 * fair_load + 2 * max(rollouts, 4):
            chosen = idlest
        for key in [session] if session else [key for _, key in prefixes]:
            self._urls[key] = chosen.url
            self._urls.move_to_end(key)
        while len(self._urls) > _REMEMBERED_PREFIXES:
            self._urls.popitem(last=False)
        return chosen


def _prefixes(prompt: Prompt) -> Iterator[tuple[int, int]]:
    """Yields the length and key of some of a prompt's prefixes.

    The lengths grow by about a quarter each, and are the same for every prompt.
    """
    checksum, start, end = zlib.crc32(prompt.edits_digest), 0, _SHORTEST_STEP
    while end <= len(prompt.token_ids):
        checksum = zlib.crc32(prompt.token_ids[start:end].data, checksum)
        yield end, end << 32 | checksum
        start, end = end, end + max(end // 4, _SHORTEST_STEP)


def new_policy(name: str) -> Policy:
    """`name` is one of `config.POLICIES`."""
    policies: Mapping[str, Policy] = {"prefix": PrefixAware(), "least_loaded": least_loaded, "round_robin": round_robin}
    return policies[name]
