"""Divides an epoch among ranks and their workers. Each computes its own share, with no communication."""

from collections.abc import Iterator

import numpy as np

from rolltap._wire.errors import invalid
from rolltap._wire.tensors import Array


def batch_sizes(rows: int, batch_size: int, ranks: int) -> Array:
    """Returns the batch sizes as [steps, ranks].

    Every rank has a batch in every step, since a rank that ran out would hang the others.
    """
    steps = -(-rows // (batch_size * ranks))
    if rows < steps * ranks:
        raise invalid(
            "batch_size", f"{rows} rows in batches of {batch_size} leave one of {ranks} ranks without a batch"
        )
    full = (steps - 1) * ranks
    # The last step cannot give every rank a row, so it takes some from the step before.
    if rows - full * batch_size < ranks:
        full -= ranks
    sizes = np.full(steps * ranks, batch_size)
    size, larger = divmod(rows - full * batch_size, len(sizes) - full)
    sizes[full:] = size
    sizes[full : full + larger] += 1
    return sizes.reshape(steps, ranks)


def share(sizes: Array, rank: int, worker: int, workers: int) -> tuple[Array, range]:
    """One worker's batch sizes, and its stretch of the epoch's rows. A DataLoader asks its workers in turn."""
    start = int(sizes[:, :rank].sum() + sum(sizes[earlier::workers, rank].sum() for earlier in range(worker)))
    own = sizes[worker::workers, rank]
    return own, range(start, start + int(own.sum()))


def stretch(windows: Array, rows: range) -> Iterator[tuple[int, range]]:
    """The (request, positions) that make up `rows`, if `windows` of [request, start, end] are laid end to end."""
    if not rows:
        return
    ends = np.cumsum(windows[:, 2] - windows[:, 1])
    for index in range(np.searchsorted(ends, rows.start, "right"), np.searchsorted(ends, rows.stop) + 1):
        request, start, end = windows[index].tolist()
        before = int(ends[index]) - (end - start)
        yield request, range(start, end)[max(0, rows.start - before) : rows.stop - before]
