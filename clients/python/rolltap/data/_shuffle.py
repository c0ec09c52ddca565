"""A shuffle buffer of a fixed size."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rolltap._wire.tensors import Array


def shuffled(
    blocks: Iterator[Sequence[Array]], sizes: Sequence[int], capacity: int, random: np.random.Generator
) -> Iterable[list[Array]]:
    """Yields a random batch of each size in `sizes`.

    A block and a batch are both columns of equal length, and the sizes must add up to the rows of all blocks.
    """
    left, held = sum(sizes), 0  # the rows not yet read, and the rows in the buffer
    buffer: list[Array] = []
    block: Sequence[Array] = ()
    for size in sizes:
        while left and held < capacity:
            if not block or not len(block[0]):
                block = next(blocks)
            buffer = buffer or [np.empty((min(capacity, left), *each.shape[1:]), each.dtype) for each in block]
            count = min(capacity - held, len(block[0]))
            for column, new in zip(buffer, block, strict=True):
                column[held : held + count] = new[:count]
            block, held, left = [new[count:] for new in block], held + count, left - count
        drawn = random.choice(held, size, replace=False)
        batch = [column[drawn] for column in buffer]
        # The last rows fill the holes, so that rows [0, held) are always the ones to draw from.
        held -= size
        holes, last = drawn[drawn < held], np.setdiff1d(np.arange(held, held + size), drawn)
        for column in buffer:
            column[holes] = column[last]
        yield batch
