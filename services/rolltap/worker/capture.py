"""Takes each sequence's activation rows out of a step, and gathers them into pieces worth sending."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from rolltap._wire.sender import Rows
from rolltap._wire.tensors import Array
from rolltap.tap._hooks import Recording, Site
from rolltap.worker.state import CaptureOptions, Sequence, Span

# Rows go out when one series has this much, which is what storage likes, or when the oldest is this old.
_SERIES_BYTES = 256 * 1024
_GATHER_SECONDS = 5.0


class RowSink(Protocol):
    @property
    def full(self) -> bool: ...

    @property
    def oldest_unacknowledged(self) -> float | None: ...

    def send_rows(self, rows: Rows, /) -> None: ...


@dataclass(slots=True)
class _Gathered:
    options: CaptureOptions
    start: int
    since: float
    pieces: list[Array] = field(default_factory=list)  # each [sites, rows, width]
    nbytes: int = 0


class Capturer:
    def __init__(
        self, model_name: str, modules: Mapping[Site, nn.Module], device: torch.device, sink: RowSink, max_bytes: int
    ) -> None:
        self._model_name = model_name
        self._modules = modules
        self._device = device
        self._sink = sink
        self._max_bytes = max_bytes
        self._gathered: dict[Sequence, _Gathered] = {}  # oldest first
        self._oldest: float | None = None  # the first one's `since`, for other threads
        self._nbytes = 0

    @property
    def full(self) -> bool:
        return self._sink.full

    @property
    def unstored_seconds(self) -> float:
        """Safe on any thread: a row reaches the sink before it stops counting here, and this looks here first."""
        times = [since for since in (self._oldest, self._sink.oldest_unacknowledged) if since is not None]
        return time.monotonic() - min(times) if times else 0.0

    @contextmanager
    def watching(self, spans: list[Span]) -> Iterator[None]:
        """Wraps the forward pass of `spans`. Positions that are recomputed after preemption are not taken again."""
        rows: list[int] = []
        takers = []
        offset = 0
        for span in spans:
            offset += len(span)
            count = span.end - max(span.start, span.sequence.captured)
            if count > 0 and (options := span.sequence.request.capture):
                takers.append((span.sequence, options, slice(len(rows), len(rows) + count)))
                rows += range(offset - count, offset)
        if not takers:
            yield
            return

        wanted = {options.sites for _, options, _ in takers}
        sites = sorted(set().union(*wanted))
        recording = Recording(sites, torch.tensor(rows, device=self._device))
        with recording.attached(self._modules):
            yield
        values = recording.to_host()
        places = {site: index for index, site in enumerate(sites)}
        indexes = {each: [places[site] for site in each] for each in wanted}
        for sequence, options, own in takers:
            # Indexing by a list copies, so rows that wait keep no one else's alive.
            piece = values[indexes[options.sites], own]
            recomputed = options.recomputed_end - sequence.captured
            for part in (piece[:, :recomputed], piece[:, recomputed:]) if 0 < recomputed < piece.shape[1] else (piece,):
                self._add(sequence, options, part)

    def send(self, sequence: Sequence) -> None:
        """Hands over whatever has gathered for `sequence`."""
        if gathered := self._gathered.pop(sequence, None):
            self._nbytes -= gathered.nbytes
            options = gathered.options
            self._sink.send_rows(
                Rows(
                    model=self._model_name,
                    request_id=sequence.request_id,
                    attempt=options.attempt,
                    request_time=options.request_time,
                    start=gathered.start,
                    tensors={site: [piece[i] for piece in gathered.pieces] for i, site in enumerate(options.sites)},
                    recomputed=gathered.start < options.recomputed_end,
                    since=gathered.since,
                )
            )
            self._note_oldest()

    def send_due(self) -> None:
        due = time.monotonic() - _GATHER_SECONDS
        for sequence, gathered in list(self._gathered.items()):
            if gathered.since > due and self._nbytes <= self._max_bytes:
                break
            self.send(sequence)

    def _add(self, sequence: Sequence, options: CaptureOptions, piece: Array) -> None:
        if sequence not in self._gathered:
            self._gathered[sequence] = _Gathered(options, sequence.captured, time.monotonic())
            self._note_oldest()
        gathered = self._gathered[sequence]
        gathered.pieces.append(piece)
        gathered.nbytes += piece.nbytes
        self._nbytes += piece.nbytes
        sequence.captured += piece.shape[1]
        if gathered.nbytes >= _SERIES_BYTES * len(options.sites) or sequence.captured == options.recomputed_end:
            self.send(sequence)

    def _note_oldest(self) -> None:
        self._oldest = next((gathered.since for gathered in self._gathered.values()), None)
