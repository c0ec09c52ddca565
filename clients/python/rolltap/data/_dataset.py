"""The dataset."""

import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, cast

import ml_dtypes
import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from rolltap._wire import errors, hooks
from rolltap._wire.channels import MIB
from rolltap._wire.hooks import Site
from rolltap._wire.tensors import Array
from rolltap.client import RequestRecord, TelemetryClient
from rolltap.client._ranges import cut
from rolltap.client._reader import Reader
from rolltap.client._windows import Rows, ahead, label, patiently, positions, read_layout, version_spans
from rolltap.data._shares import batch_sizes, share, stretch
from rolltap.data._shuffle import shuffled

# Short windows mix more requests into the buffer, and long ones read faster.
_WINDOW_ROWS = 1024
_INDEX_BYTES = 24  # a row's token id, position and request in the buffer


class _RowSource(str):
    """A row's request id, with its weight version. A DataLoader rebuilds a batch from its fields, and keeps strings."""

    weight_version: str


class ActivationBatch(NamedTuple):
    """B rows. Each comes from the pass that consumed `token_ids[i]`, at `positions[i]` of `request_ids[i]`."""

    activations: torch.Tensor
    """[B, ...], in the stored dtype."""
    token_ids: torch.Tensor
    """int64 [B]."""
    positions: torch.Tensor
    """int64 [B]."""
    request_ids: list[str]

    @property
    def weight_versions(self) -> list[str]:
        """The version of the weights that made each row, or "" where it is unknown."""
        return [cast(_RowSource, each).weight_version for each in self.request_ids]


class ActivationDataset(IterableDataset[ActivationBatch]):
    """Shuffled batches of one hook and layer. Give it to `DataLoader(dataset, batch_size=None)`.

    An epoch has every row exactly once over all workers and ranks, and every rank gets `len(dataset)` batches.

    Args:
        request_ids: The same on every rank, in any order. Each must have the hook and layer.
        hook, layer: As in `TelemetryClient.read`. Attention is refused.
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
        request_ids: Iterable[str],
        hook: str,
        layer: int | None = None,
        *,
        batch_size: int = 1024,
        buffer_mb: float = 256,
        seed: int = 0,
        skip_shared: bool = False,
        weight_version: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        wait: float = 0,
    ) -> None:
        if isinstance(request_ids, str):
            raise errors.invalid("request_ids", "give a list of ids, not a string")
        _check_integer("batch_size", batch_size, 1)
        _check_integer("seed", seed, 0)
        if not 0 < buffer_mb < float("inf"):
            raise errors.invalid("buffer_mb", f"must be above 0 and finite, not {buffer_mb}")
        if not isinstance(weight_version, str | None):
            raise errors.invalid("weight_version", f"must be a string, not {type(weight_version).__name__}")
        self._rank, world_size = _place(rank, world_size)
        self._store, self._seed, self._wait = store, seed, wait
        with errors.converting("request_ids"):
            self._request_ids = sorted(set(request_ids))
        self._windows = self._plan(hook, layer, skip_shared, weight_version)  # [windows, 3]: request, start, end
        self.rows = int((self._windows[:, 2] - self._windows[:, 1]).sum())
        """The number of rows in an epoch, over all ranks."""
        self.row_shape = self._layout.shape
        """The shape of one row, such as (hidden,)."""
        self._sizes = batch_sizes(self.rows, batch_size, world_size)
        self._capacity = max(batch_size, int(buffer_mb * MIB) // (self._layout.nbytes + _INDEX_BYTES))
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
        order = np.random.default_rng([self._seed, epoch]).permutation(self._windows)
        windows = [(self._request_ids[request], window) for request, window in stretch(order, rows)]
        random = np.random.default_rng([self._seed, epoch, 1 + self._rank, worker])
        return self._batches(Reader(self._store, self._site, self._layout, windows, self._wait), sizes, random)

    def _batches(self, reader: Reader, sizes: Array, random: np.random.Generator) -> Iterator[ActivationBatch]:
        with closing(reader.here() if os.getpid() == self._pid else reader.in_new_process()) as windows:
            for *columns, request_ids in shuffled(map(_columns, windows), sizes.tolist(), self._capacity, random):
                values, token_ids, places = map(_tensor, columns)
                yield ActivationBatch(values, token_ids, places, request_ids.tolist())

    def _plan(self, hook: str, layer: int | None, skip_shared: bool, version: str | None) -> Array:
        def find(request_id: str) -> tuple[str, Site, list[range]]:
            record = patiently(partial(self._store.request, request_id, wait=self._wait))
            site = _find(record, hook, layer)
            ranges = positions(record, site, skip_shared)
            if version is not None:
                spans = version_spans(self._store, request_id, site, ranges, self._wait)
                ranges = [range(span.start, span.end) for span in spans if span.version == version]
            return request_id, site, ranges

        windows = array("q")
        for index, (request_id, site, ranges) in enumerate(ahead(find, self._request_ids)):
            self._site = site
            if not ranges:
                continue
            if not windows:
                self._layout = read_layout(self._store, request_id, site, ranges[0].start, self._wait)
            for window in cut(ranges, min(_WINDOW_ROWS, self._layout.window_rows)):
                windows.extend((index, window.start, window.stop))
        if not windows:
            wanted = repr(hook) + ("" if version is None else f" from weight version {version!r}")
            raise errors.invalid("request_ids", f"the {len(self._request_ids)} requests have no rows of {wanted}")
        return np.array(windows).reshape(-1, 3)


def _find(record: RequestRecord, hook: str, layer: int | None) -> Site:
    site = hooks.resolve(hook, {name for name, _ in record.series}) or Site(hook, None)
    if layer is not None:
        if site.layer not in (None, layer):
            raise errors.invalid("layer", f"is {layer}, but {hook!r} names layer {site.layer}")
        site = Site(site.hook, layer)
    if site not in record.series:
        has = ", ".join(label(Site(*each)) for each in list(record.series)[:16]) or "no series"
        raise errors.error(
            "NOT_FOUND", f"{label(site)} of request {record.request_id!r} was not captured; it has {has}"
        )
    return site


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


def _columns(rows: Rows) -> list[Array]:
    count = len(rows.values)
    request_ids = np.empty(count, object)
    for version in set(rows.weight_versions):
        source = _RowSource(rows.request_id)
        source.weight_version = version
        request_ids[rows.weight_versions == version] = np.array([source], object)
    return [rows.values, rows.token_ids.astype(np.int64), np.arange(rows.start, rows.start + count), request_ids]


def _tensor(values: Array) -> torch.Tensor:
    if values.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
