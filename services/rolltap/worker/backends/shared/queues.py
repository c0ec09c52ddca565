"""The running and the waiting sequences, which every backend's scheduler keeps."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Hashable
from operator import attrgetter
from typing import NamedTuple

from rolltap.worker.backends.shared.sequences import DecodeRequest, DecodeSequence

RANK = attrgetter("rank")


class Gate(NamedTuple):
    """Says which sequences may advance in a step."""

    hold_capture: bool  # whether those that capture must stand still
    arrived_before: float  # requests with this arrival number or a later one are not admitted
    owner: Hashable | None = None  # if set, all other owners' sequences stand still

    def lets_advance(self, sequence: DecodeSequence) -> bool:
        return not (self.hold_capture and sequence.cursor) and self.owner in (None, sequence.request.owner)


class SequenceQueues(ABC):
    def __init__(self) -> None:
        self.running: list[DecodeSequence] = []  # both lists are sorted by rank
        self.waiting: list[DecodeSequence] = []
        self.held_owners: set[Hashable] = set()  # their sequences are not admitted
        self.prompt_tokens = self.cached_tokens = self.preemptions = 0  # totals since the start, for metrics

    @property
    @abstractmethod
    def cache_usage(self) -> float:
        """The share of the KV cache that running sequences hold. Any thread may read it."""

    def add(self, sequence: DecodeSequence) -> None:
        insort(self.waiting, sequence, key=RANK)

    @abstractmethod
    def remove(self, sequence: DecodeSequence, *, keep_cached: bool = True) -> None: ...

    def requeue(self, sequence: DecodeSequence) -> None:
        """Puts a running sequence back to waiting. What it has computed stays in the prefix cache."""
        self.remove(sequence)
        self.add(sequence)

    @abstractmethod
    def flush_cache(self) -> None:
        """Drops all keys and values. Running sequences go back to waiting, and compute theirs again."""

    def count_prompt(self, request: DecodeRequest, cached: int) -> None:
        """Notes how much of the prompt came from the prefix cache, the first time that it runs."""
        if request.cached_tokens is None:
            request.cached_tokens = cached
            self.prompt_tokens += len(request.prompt)
            self.cached_tokens += cached


def discard(sequences: list[DecodeSequence], sequence: DecodeSequence) -> bool:
    index = bisect_left(sequences, sequence.rank, key=RANK)
    found = index < len(sequences) and sequences[index] is sequence
    if found:
        del sequences[index]
    return found
