"""Plans which keys and values a step's decoding tokens read, in batches of one shape. Holds no tensors."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from typing import NamedTuple

from rolltap.worker.backends.torch.runners.kv_pages import PAGE_TOKENS

# A shared prefix gets its own read only if that saves reading at least this many slots.
_WORTH_SHARING = 256


class Read(NamedTuple):
    """Says that `rows` of the packed batch attend to the first `length` slots of `pages`."""

    rows: Sequence[int]
    pages: Sequence[int]
    length: int


def split_prefixes(reads: Sequence[Read]) -> tuple[list[Read], list[Read]]:
    """Takes a read for each row. Returns a read for each prefix that rows share, and one for the rest of each row.

    The rest is never empty: only full pages are shared, and the token being decoded is not in a shared page.
    """
    readers = Counter(chain.from_iterable(read.pages for read in reads))
    families = defaultdict(list)
    for read in reads:
        families[tuple(takewhile(lambda page: readers[page] > 1, read.pages))].append(read)
    prefixes, rest = [], []
    for pages, family in families.items():
        length = len(pages) * PAGE_TOKENS
        if (len(family) - 1) * length < _WORTH_SHARING:
            rest += family
        else:
            prefixes.append(Read([row for read in family for row in read.rows], pages, length))
            rest += (Read(read.rows, read.pages[len(pages) :], read.length - length) for read in family)
    return prefixes, rest


def in_batches(reads: Sequence[Read], max_slots: int) -> Iterator[list[Read]]:
    """Groups reads that have the same number of rows and similar lengths, so that padding them wastes little."""
    batch: list[Read] = []
    for read in sorted(reads, key=lambda read: (len(read.rows), -read.length)):
        if batch:
            rows, _, longest = batch[0]
            alike = len(rows) == len(read.rows) and longest <= 1.5 * read.length + 2 * PAGE_TOKENS
            if not alike or (len(batch) + 1) * longest > max_slots:
                yield batch
                batch = []
        batch.append(read)
    if batch:
        yield batch
