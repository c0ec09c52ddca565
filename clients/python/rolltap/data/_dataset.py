"""The dataset."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from rolltap._wire import errors
from rolltap._wire.channels import MIB
from rolltap._wire.labels import Labels
from rolltap._wire.tensors import Array
from rolltap.client import TelemetryClient
from rolltap.client._reader import Reader, Window
from rolltap.data._batch import ActivationBatch, activations, columns
from rolltap.data._plan import Hooks, Layers, Plan, Wanted, choose_requests
from rolltap.data._shares import batch_sizes, share, stretch
from rolltap.data._shuffle import shuffled

_INDEX_BYTES = 24  # a row's token id, position and request in the buffer


class ActivationDataset(IterableDataset[ActivationBatch]):
    """Shuffled batches of stored rows. Give it to `DataLoader(dataset, batch_size=None)`.

    An epoch has every row exactly once over all workers and ranks, and every rank gets `len(dataset)` batches.

    Args:
        request_ids: The same on every rank, in any order. Each must have every series and score that is asked for.
        hook, layer: As in `TelemetryClient.read`. Attention is refused. For several series, give a list of layers,
            or a list of hooks and (hook, layer) pairs. The rows are then the positions that all those series have.
        labels: In place of `request_ids`, takes the requests that have these labels by now.
        scores: The names of the scores for `batch.scores`. Their values are read now.
        dtype: Converts floating-point rows to this dtype. None keeps the stored dtype.
        batch_size: Rows in a batch. Only an epoch's last two can have fewer.
        buffer_mb: The size of each worker's shuffle buffer. It always has room for one batch.
        seed: With the epoch and the numbers of workers and ranks, it decides the order.
        skip_shared: Leaves out rows that are stored under another request, as a prompt's are for all samples but the
            first, and a session's earlier turns for the later ones.
        weight_version: Keeps only the rows that these weights made.
        rank, world_size: By default those of torch.distributed, if it is initialized by now.
        wait: Seconds to wait for each record or window that has not arrived.
    """

    def __init__(
        self,
        store: TelemetryClient,
        request_ids: Iterable[str] | None = None,
        hook: Hooks = (),
        layer: Layers = None,
        *,
        labels: Labels | None = None,
        scores: Sequence[str] = (),
        dtype: torch.dtype | None = None,
        batch_size: int = 1024,
        buffer_mb: float = 256,
        seed: int = 0,
        skip_shared: bool = False,
        weight_version: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        wait: float = 0,
    ) -> None:
        _check_integer("batch_size", batch_size, 1)
        _check_integer("seed", seed, 0)
        if not 0 < buffer_mb < float("inf"):
            raise errors.invalid("buffer_mb", f"must be above 0 and finite, not {buffer_mb}")
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise errors.invalid("dtype", f"must be a floating-point torch dtype, not {dtype!r}")
        wanted = Wanted.of(hook, layer, scores, skip_shared, weight_version)
        self._rank, world_size = _place(rank, world_size)
        self._store, self._seed, self._wait, self._dtype, self._several = store, seed, wait, dtype, wanted.several
        self.request_ids = choose_requests(store, request_ids, labels)
        """The chosen requests, sorted."""
        self._plan = plan = Plan(store, self.request_ids, wanted, wait)
        self.rows = int((plan.windows[:, 2] - plan.windows[:, 1]).sum())
        """The number of rows in an epoch, over all ranks."""
        self.row_shape: Any = self._by_series([layout.shape for layout in plan.layouts.values()])
        """The shape of one row, such as (hidden,). For several series, a dict of shapes by (hook, layer)."""
        self._sizes = batch_sizes(self.rows, batch_size, world_size)
        self._capacity = max(batch_size, int(buffer_mb * MIB) // (plan.row_bytes + _INDEX_BYTES))
        # In shared memory, so that set_epoch reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._pid = os.getpid()  # of the process that `_store` belongs to

    def set_epoch(self, epoch: int) -> None:
        """Call this before each epoch, on every rank. Otherwise every epoch has the same order."""
        _check_integer("epoch", epoch, 0)
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self._sizes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pid=os.getpid())

    def __iter__(self) -> Iterator[ActivationBatch]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        epoch = int(self._epoch)
        sizes, rows = share(self._sizes, self._rank, worker, workers)
        order = np.random.default_rng([self._seed, epoch]).permutation(self._plan.windows)
        windows = [(self.request_ids[request], window) for request, window in stretch(order, rows)]
        random = np.random.default_rng([self._seed, epoch, 1 + self._rank, worker])
        return self._batches(Reader(self._store, self._plan.layouts, windows, self._wait), sizes, random)

    def _batches(self, reader: Reader, sizes: Array, random: np.random.Generator) -> Iterator[ActivationBatch]:
        def block(window: Window) -> list[Array]:
            return columns(window, self._plan.scores(window.series[0].request_id))

        with closing(reader.here() if os.getpid() == self._pid else reader.in_new_process()) as windows:
            for *series, tokens, places, sources in shuffled(
                map(block, windows), sizes.tolist(), self._capacity, random
            ):
                values = [activations(*each, self._dtype) for each in zip(self._plan.layouts, series, strict=True)]
                tensors = self._by_series(values), torch.from_numpy(tokens), torch.from_numpy(places)
                yield ActivationBatch(*tensors, sources.tolist())

    def _by_series(self, values: Sequence[Any]) -> Any:
        return dict(zip(map(tuple, self._plan.layouts), values, strict=True)) if self._several else values[0]


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if joined else (0, 1)
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise errors.invalid("rank", f"give a rank from 0 and a larger world_size, not {rank} and {world_size}")
    return rank, world_size


def _check_integer(name: str, value: object, least: int) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise errors.invalid(name, f"must be an integer of at least {least}, not {value!r}")
