"""Brings recorded rows to the host, and gathers each stream's into pieces worth sending."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, Protocol

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from rolltap._wire.hooks import ATTENTION, Site
from rolltap._wire.sender import Rows
from rolltap._wire.tensors import Array
from rolltap.tap._recording import Block, Recording, Stream, Take, slices

# Rows are sent when the average series has this many bytes, a size that ClickHouse stores quickly, or when the oldest
# row has waited this long.
_SERIES_BYTES = 256 * 1024
_GATHER_SECONDS = 5.0


class RowSink(Protocol):
    def send_rows(self, rows: Rows, /) -> None: ...


class _Copy(NamedTuple):
    """One pass's blocks on their way to the host."""

    blocks: list[Block]
    arrivals: list[torch.cuda.Event]
    since: float


@dataclass(slots=True)
class _Gathered:
    start: int
    since: float
    # By the sites of a block: pieces [sites, rows, ...].
    pieces: dict[tuple[Site, ...], list[Array]] = field(default_factory=lambda: defaultdict(list))
    nbytes: int = 0


class Gatherer:
    """Holds up to `max_bytes` after each `send_due`, and one pass that is being copied."""

    def __init__(self, sink: RowSink, max_bytes: int) -> None:
        self.oldest: float | None = None  # when the oldest row here was computed; safe on any thread
        self._sink = sink
        self._max_bytes = max_bytes
        self._copy: _Copy | None = None
        self._gathered: dict[Stream, _Gathered] = {}  # oldest first
        self._nbytes = 0
        self._weight_version = ""

    def set_weight_version(self, version: str) -> None:
        """Marks the rows of later passes. Those of earlier passes are sent first, under their own version."""
        self._land()
        for stream in list(self._gathered):
            self._send(stream)
        self._note_oldest()
        self._weight_version = version

    def add(self, recording: Recording) -> None:
        """Starts copying a pass's blocks to the host. It does not wait for the device."""
        self._land()
        arrivals: list[torch.cuda.Event] = []
        blocks = [block._replace(values=_to_host(block.values, arrivals)) for block in recording.blocks()]
        self._copy = _Copy(blocks, arrivals, time.monotonic())
        self._note_oldest()

    def send(self, stream: Stream) -> None:
        """Hands over all that has been taken for `stream`."""
        self._land()
        self._send(stream)
        self._note_oldest()

    def send_due(self) -> None:
        if self._copy and all(arrival.query() for arrival in self._copy.arrivals):
            self._land()
        due = time.monotonic() - _GATHER_SECONDS
        for stream, gathered in list(self._gathered.items()):
            if gathered.since > due and self._nbytes <= self._max_bytes:
                break
            self._send(stream)
        self._note_oldest()

    def _land(self) -> None:
        copy, self._copy = self._copy, None
        if copy is None:
            return
        for arrival in copy.arrivals:
            arrival.synchronize()
        taken: dict[Stream, tuple[Take, dict[tuple[Site, ...], Array]]] = {}
        for sites, values, takes in copy.blocks:
            array = _to_numpy(values)
            for take, own in slices(takes):
                taken.setdefault(take.stream, (take, {}))[1][sites] = array[:, own]
        for stream, (take, pieces) in taken.items():
            count, marked = len(take.columns), stream.recomputed_end - take.start
            if 0 < marked < count:
                head = {sites: _head(sites, piece, marked) for sites, piece in pieces.items()}
                self._gather(stream, take.start, marked, head, copy.since)
                tail = {sites: piece[:, marked:] for sites, piece in pieces.items()}
                self._gather(stream, stream.recomputed_end, count - marked, tail, copy.since)
            else:
                self._gather(stream, take.start, count, pieces, copy.since)

    def _gather(
        self, stream: Stream, start: int, count: int, pieces: dict[tuple[Site, ...], Array], since: float
    ) -> None:
        if stream not in self._gathered:
            self._gathered[stream] = _Gathered(start, since)
        gathered = self._gathered[stream]
        for sites, piece in pieces.items():
            # A copy, so that the piece keeps neither pinned memory nor other streams' rows alive.
            gathered.pieces[sites].append(piece.copy())
            gathered.nbytes += piece.nbytes
            self._nbytes += piece.nbytes
        if gathered.nbytes >= _SERIES_BYTES * len(stream.sites) or start + count == stream.recomputed_end:
            self._send(stream)

    def _send(self, stream: Stream) -> None:
        if gathered := self._gathered.pop(stream, None):
            self._nbytes -= gathered.nbytes
            rows = Rows(
                model=stream.model,
                request_id=stream.request_id,
                attempt=stream.attempt,
                request_time=stream.request_time,
                start=gathered.start,
                tensors={
                    site: own for sites, pieces in gathered.pieces.items() for site, own in _by_site(sites, pieces)
                },
                recomputed=gathered.start < stream.recomputed_end,
                since=gathered.since,
                key_start=stream.key_start,
                shard=stream.shard,
                origin=stream.origin,
                weight_version=self._weight_version,
            )
            self._sink.send_rows(rows)

    def _note_oldest(self) -> None:
        first = next(iter(self._gathered.values()), self._copy)
        self.oldest = first.since if first else None


def _by_site(sites: tuple[Site, ...], pieces: list[Array]) -> Iterator[tuple[Site, list[Array]]]:
    """Yields each site's pieces.

    They are joined for all sites at once, so that the sender need not visit each step's row of each site. Attention's
    pieces differ in width, and stay apart.
    """
    if len(pieces) > 1 and sites[0].hook not in ATTENTION:
        pieces = [np.concatenate(pieces, axis=1)]
    for index, site in enumerate(sites):
        yield site, [piece[index] for piece in pieces]


def _head(sites: tuple[Site, ...], piece: Array, count: int) -> Array:
    """Returns a piece's first `count` rows. For attention, it also drops the keys after the last of those rows."""
    later = piece.shape[1] - count
    return piece[:, :count, :, :-later] if sites[0].hook in ATTENTION else piece[:, :count]


def _to_host(values: Tensor, arrivals: list[torch.cuda.Event]) -> Tensor:
    """Copies a tensor to the host.

    On CUDA the copy overlaps the next pass, and is valid once the event that this function adds has completed.
    """
    if not values.is_cuda:
        return values.cpu()
    side = _side_stream(values.device)
    side.wait_stream(torch.cuda.current_stream(values.device))
    pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    with torch.cuda.stream(side):
        pinned.copy_(values, non_blocking=True)
    values.record_stream(side)  # keeps the allocator from giving this memory to the next pass during the copy
    arrivals.append(side.record_event(torch.cuda.Event()))
    return pinned


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _to_numpy(values: Tensor) -> Array:
    array: Array = values.view(torch.int16).numpy() if values.dtype == torch.bfloat16 else values.numpy()
    return array.view(ml_dtypes.bfloat16) if values.dtype == torch.bfloat16 else array
