"""Gathers the rows that forward passes give for each request into pieces that are large enough to send.

`tap()` and every worker backend share this module, so it imports no torch.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.hooks import ATTENTION, Site
from rolltap._wire.rows import Rows, Shard
from rolltap._wire.tensors import Array
from rolltap.v1.telemetry_pb2 import Origin

# Rows are sent when the average series has this many bytes, a size that ClickHouse stores quickly, or when the oldest
# row has waited this long.
_SERIES_BYTES = 256 * 1024
_GATHER_SECONDS = 5.0


@dataclass(frozen=True, eq=False, slots=True)
class Stream:
    """One request's rows, which come in the order of their positions."""

    model: str
    request_id: str
    request_time: Timestamp
    sites: tuple[Site, ...]
    dtype: int = 0  # as in Capture
    attempt: int = 0
    key_start: int = 0  # attention keeps the keys from this position on
    recomputed_end: int = 0  # rows before this position are marked as recomputed
    shard: Shard | None = None
    origin: Origin | None = None
    adapter: str = ""


class Take(NamedTuple):
    """Says that `columns` of the batch's row `row` hold a stream's positions from `start` on."""

    stream: Stream
    row: int
    columns: range
    start: int
    # For attention: the keys' columns, counted over the KV cache and the pass, and how many keys the cache had.
    keys: Sequence[int] = ()
    past: int = 0


def slices(takes: Sequence[Take]) -> Iterator[tuple[Take, slice]]:
    """Where each take's rows are in a block."""
    for take, end in zip(takes, accumulate(len(take.columns) for take in takes), strict=True):
        yield take, slice(end - len(take.columns), end)


class HostCopy(Protocol):
    """Copies the rows of one forward pass from the device to the host, while the next pass runs."""

    def start(self) -> None:
        """Starts the copy, and does not wait for the device."""

    @property
    def done(self) -> bool:
        """Whether `blocks` would return without waiting."""

    def blocks(self) -> Iterable[tuple[tuple[Site, ...], Array, Sequence[Take]]]:
        """Waits for the copy. A block is sites, their values [sites, rows, ...], and the takes that own the rows."""


class RowSink(Protocol):
    def send_rows(self, rows: Rows, /) -> None: ...


class _Copy(NamedTuple):
    rows: HostCopy
    since: float


@dataclass(slots=True)
class _Gathered:
    start: int
    since: float
    # By the sites of a block: pieces [sites, rows, ...].
    pieces: dict[tuple[Site, ...], list[Array]] = field(default_factory=lambda: defaultdict(list))
    nbytes: int = 0


class Gatherer:
    """Holds at most `max_bytes` of rows after each `send_due`, plus the one pass that is being copied to the host."""

    def __init__(self, sink: RowSink, max_bytes: int) -> None:
        self.oldest: float | None = None  # when the oldest row here was computed; safe on any thread
        self._sink = sink
        self._max_bytes = max_bytes
        self._copy: _Copy | None = None
        self._gathered: dict[Stream, _Gathered] = {}  # oldest first
        self._nbytes = 0
        self._weight_versions: Mapping[str, str] = {}

    def set_weight_versions(self, versions: Mapping[str, str]) -> None:
        """Sets the version for the rows of later passes, by `Stream.adapter`. Earlier rows are sent first."""
        self._land()
        for stream in list(self._gathered):
            self._send(stream)
        self._note_oldest()
        self._weight_versions = versions

    def add(self, rows: HostCopy) -> None:
        """Finishes the previous pass's copy, and starts this pass's without waiting for it."""
        self._land()
        rows.start()
        self._copy = _Copy(rows, time.monotonic())
        self._note_oldest()

    def send(self, stream: Stream) -> None:
        """Sends all the rows that have been added for `stream`."""
        self._land()
        self._send(stream)
        self._note_oldest()

    def send_due(self) -> None:
        if self._copy and self._copy.rows.done:
            self._land()
        due = time.monotonic() - _GATHER_SECONDS
        for stream, gathered in list(self._gathered.items()):
            if gathered.since > due and self._nbytes <= self._max_bytes:
                break
            self._send(stream)
        self._note_oldest()

    def _land(self) -> None:
        """Waits for the copy under way, and adds its rows to their streams."""
        copy, self._copy = self._copy, None
        if copy is None:
            return
        taken: dict[Stream, tuple[Take, dict[tuple[Site, ...], Array]]] = {}
        for sites, array, takes in copy.rows.blocks():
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
                weight_version=self._weight_versions.get(stream.adapter, ""),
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
    """The first `count` rows of a piece. For attention, it also drops the keys that come after those rows."""
    later = piece.shape[1] - count
    return piece[:, :count, :, :-later] if sites[0].hook in ATTENTION else piece[:, :count]
