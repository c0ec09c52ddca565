"""Holds a transformers cache for each sequence within a budget, and keeps released ones as a prefix cache."""

import copy
import hashlib
import math
from array import array
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rolltap.worker.backends.shared.sequences import DecodeSequence, PageTable
from rolltap.worker.backends.torch.runners.kv_pages import PAGE_TOKENS

_MAX_IDLE = 1024  # the most idle caches to keep, since each admission scans them all


class Footprint(NamedTuple):
    """An upper bound on the bytes of one sequence's state."""

    fixed: int
    per_token: int

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.per_token or self.fixed

    def pages(self, tokens: int) -> int:
        return math.ceil((self.fixed + tokens * self.per_token) / self.page_bytes)

    def tokens(self, pages: int) -> float:
        """The longest sequence that fits in `pages`, which must be at least pages(1)."""
        return (pages * self.page_bytes - self.fixed) // self.per_token if self.per_token else math.inf


@dataclass(slots=True)
class Past:
    """All that the model has computed for a run of tokens."""

    cache: Any = None
    # A row for each token; copies of a Past share it, so it is replaced and never written to.
    replay_rows: Tensor | None = None


class _Idle(NamedTuple):
    past: Past
    length: int


class CacheMemory:
    """The `Memory` of the cache runner, in which pages are only a unit of the budget.

    A transformers cache cannot be truncated, so an idle cache serves only a prompt that starts with all its tokens.
    """

    def __init__(self, footprint: Footprint, page_count: int, max_continuation: float) -> None:
        self.page_count = page_count
        self.pasts: dict[DecodeSequence, Past] = {}
        self._footprint = footprint
        # A cache is reused only if at most this many tokens follow it; otherwise a new prefill is faster.
        self._max_continuation = max_continuation
        self._idle: OrderedDict[bytes, _Idle] = OrderedDict()  # by the tokens' digest, least recently used first
        self._held_pages = self._idle_pages = 0

    @property
    def available(self) -> int:
        return self.page_count - self._held_pages

    def admit(self, sequence: DecodeSequence, spare: int) -> bool:
        needed = self._footprint.pages(sequence.length)
        if needed + spare > self.available:
            return False
        past, length = Past(), 0
        if digest := self._longest_prefix(sequence):
            source = self._take_idle(digest)
            past, length = source
            if needed + (pages := self._footprint.pages(length)) <= self.available:
                self._evict(room=needed + pages)
                with torch.inference_mode():
                    past = Past(copy.deepcopy(past.cache), past.replay_rows)
                self._add_idle(digest, source)  # the original stays cached for the prompt's other samples
        self.pasts[sequence], sequence.computed = past, length
        return self.extend(sequence)

    def extend(self, sequence: DecodeSequence) -> bool:
        needed = self._footprint.pages(sequence.length) - len(sequence.table.pages)
        if needed > self.available:
            return False
        self._evict(room=needed)
        self._held_pages += needed
        sequence.table.pages += [0] * needed
        return True

    def advance(self, sequence: DecodeSequence, end: int) -> None:
        sequence.computed = end

    def release(self, sequence: DecodeSequence, *, keep: bool) -> None:
        past = self.pasts.pop(sequence)
        self._held_pages -= len(sequence.table.pages)
        if keep and sequence.computed:
            hasher = _new_hasher(sequence)
            hasher.update(array("i", sequence.tokens(0, sequence.computed)))
            self._add_idle(hasher.digest(), _Idle(past, sequence.computed))
            self._evict(room=0)
        sequence.computed, sequence.table = 0, PageTable()

    def clear(self) -> None:
        self._idle.clear()
        self._idle_pages = 0

    def _longest_prefix(self, sequence: DecodeSequence) -> bytes | None:
        shortest, longest = sequence.length - self._max_continuation, sequence.reusable
        found, hasher, start = None, _new_hasher(sequence), 0
        for end in sorted({idle.length for idle in self._idle.values() if shortest <= idle.length <= longest}):
            hasher.update(array("i", sequence.tokens(start, end)))
            start = end
            if (digest := hasher.digest()) in self._idle:
                found = digest
        return found

    def _add_idle(self, digest: bytes, idle: _Idle) -> None:
        if digest in self._idle:
            self._take_idle(digest)
        self._idle[digest] = idle
        self._idle_pages += self._footprint.pages(idle.length)

    def _take_idle(self, digest: bytes) -> _Idle:
        idle = self._idle.pop(digest)
        self._idle_pages -= self._footprint.pages(idle.length)
        return idle

    def _evict(self, room: int) -> None:
        while self._idle_pages + room > self.available or len(self._idle) > _MAX_IDLE:
            self._take_idle(next(iter(self._idle)))


def _new_hasher(sequence: DecodeSequence) -> "hashlib._Hash":
    return hashlib.sha256(hashlib.sha256(sequence.request.cache_key).digest())
