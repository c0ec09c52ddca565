"""Decides which pages of the KV pool each sequence has, and keeps used pages as a prefix cache. Holds no tensors."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from typing import Protocol

from rolltap.worker.backends.shared.sequences import DecodeSequence, PageTable

PAGE_TOKENS = 16


class Memory(Protocol):
    """The budget for sequences' state, in pages. A sequence holds memory while `sequence.table.pages` is not empty."""

    page_count: int

    @property
    def available(self) -> int: ...

    def admit(self, sequence: DecodeSequence, spare: int) -> bool:
        """Gives the sequence room for all its tokens, if that leaves `spare` pages, and returns whether it did.

        It sets `sequence.computed` to the number of positions that came from the prefix cache.
        """

    def extend(self, sequence: DecodeSequence) -> bool:
        """Gives the sequence room for its new tokens, and returns whether there was enough."""

    def advance(self, sequence: DecodeSequence, end: int) -> None:
        """Notes that a forward pass has filled the sequence's positions up to `end`."""

    def release(self, sequence: DecodeSequence, *, keep: bool) -> None:
        """Frees the sequence's room. With `keep`, later sequences may reuse what it computed."""

    def clear(self) -> None:
        """Empties the prefix cache. No sequence may hold memory."""


class KVMemory:
    """The `Memory` of the packed runner. Each page is held by sequences, or idle (cached but not held), or free.

    A cached page is looked up by a digest of all the tokens up to its end, and is never written again. Sequences share
    full pages. A sequence that continues from a released sequence's part-filled last page copies that page, so a
    prompt's samples reuse its whole prefill.
    """

    def __init__(self, page_count: int) -> None:
        self.page_count = page_count
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free: list[int] = []
        self._touched = 0  # pages from this index on have never been used, so on a CPU they take no memory
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.page_count - len(self._holders)

    def admit(self, sequence: DecodeSequence, spare: int) -> bool:
        shared = []
        for index in range(sequence.reusable // PAGE_TOKENS):
            if (page := self._page_of.get(self._digest(sequence, index))) is None:
                break
            shared.append(page)
        needed = _pages_for(sequence.length) - sum(page in self._holders for page in shared)
        if needed + spare > self.available:
            return False

        for page in shared:
            self._idle.pop(page, None)
            self._holders[page] += 1
        table = sequence.table
        table.pages, table.published = shared, len(shared)
        source, sequence.computed = self._find_tail(sequence, len(shared) * PAGE_TOKENS)
        self.extend(sequence)
        if source is not None:
            # The source page may be evicted before the copy. That is safe: the runner copies before it writes any page.
            table.copy = (source, table.pages[table.published])
        return True

    def extend(self, sequence: DecodeSequence) -> bool:
        needed = _pages_for(sequence.length) - len(sequence.table.pages)
        if needed > self.available:
            return False
        sequence.table.pages += (self._take() for _ in range(needed))
        return True

    def advance(self, sequence: DecodeSequence, end: int) -> None:
        table = sequence.table
        sequence.computed, table.copy = end, None
        for index in range(table.published, end // PAGE_TOKENS):
            self._publish(table.pages[index], self._digest(sequence, index))
        table.published = end // PAGE_TOKENS

    def release(self, sequence: DecodeSequence, *, keep: bool) -> None:
        table = sequence.table
        if not keep:
            for page in table.pages:
                self._forget(page)
        elif sequence.computed % PAGE_TOKENS:
            self._publish(table.pages[table.published], self._digest_to(sequence, sequence.computed))
        for page in reversed(table.pages):  # last page first, so that a prefix is evicted after its continuation
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        sequence.computed, sequence.table = 0, PageTable(digests=table.digests)

    def clear(self) -> None:
        self._free += self._idle
        self._idle.clear()
        self._page_of.clear()
        self._digest_of.clear()

    def _find_tail(self, sequence: DecodeSequence, start: int) -> tuple[int | None, int]:
        """Returns the longest cached part-filled page that continues from `start`, or None, and where it ends."""
        for end in range(min(sequence.reusable, start + PAGE_TOKENS - 1), start, -1):
            if (page := self._page_of.get(self._digest_to(sequence, end))) is not None:
                self._refresh(page)
                return page, end
        return None, start

    def _take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._touched < self.page_count:
            page = self._touched
            self._touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            self._forget(page)
        self._holders[page] = 1
        return page

    def _publish(self, page: int, digest: bytes) -> None:
        if digest in self._page_of:
            self._refresh(self._page_of[digest])
        else:
            self._page_of[digest], self._digest_of[page] = page, digest

    def _refresh(self, page: int) -> None:
        if page in self._idle:
            self._idle.move_to_end(page)

    def _forget(self, page: int) -> None:
        if page in self._digest_of:
            del self._page_of[self._digest_of.pop(page)]

    def _digest(self, sequence: DecodeSequence, index: int) -> bytes:
        """Returns the digest of the full page `index`."""
        digests = sequence.table.digests
        while len(digests) <= index:
            digests.append(self._digest_to(sequence, (len(digests) + 1) * PAGE_TOKENS))
        return digests[index]

    def _digest_to(self, sequence: DecodeSequence, end: int) -> bytes:
        """Returns the digest of the tokens before `end`."""
        index = (end - 1) // PAGE_TOKENS
        before = self._digest(sequence, index - 1) if index else hashlib.sha256(sequence.request.cache_key).digest()
        return hashlib.sha256(before + array("i", sequence.tokens(index * PAGE_TOKENS, end)).tobytes()).digest()


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
