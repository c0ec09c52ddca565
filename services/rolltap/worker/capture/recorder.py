"""Says which rows of a forward pass belong to which sequence, and has them taken and sent."""

import operator
import time
from collections import abc
from functools import partial
from typing import Any, Protocol

from rolltap._wire.errors import RolltapError
from rolltap._wire.gather import Gatherer, RowSink, Stream, Take
from rolltap._wire.hooks import ATTENTION, NORM
from rolltap.tap._attention import Lens
from rolltap.tap._host_copy import TorchHostCopy
from rolltap.tap._recording import Recording
from rolltap.tap._sites import Sites
from rolltap.worker.backends.torch.model import Through
from rolltap.worker.backends.torch.sequences import Sequence, Span

# No value that is stored takes more.
_VALUE_BYTES = 4


class Sink(RowSink, Protocol):
    @property
    def full(self) -> bool: ...

    @property
    def oldest_unacknowledged(self) -> float | None: ...


class Capturer:
    def __init__(self, model_name: str, sites: Sites, sink: Sink, max_bytes: int) -> None:
        self._model_name = model_name
        self._sites = sites
        self._sink = sink
        self._gatherer = Gatherer(sink, max_bytes)
        self._failures: dict[Sequence, RolltapError] = {}

    @property
    def full(self) -> bool:
        return self._sink.full

    @property
    def unstored_seconds(self) -> float:
        """Safe on any thread: a row reaches the sink before it stops counting here, and this looks here first."""
        times = [since for since in (self._gatherer.oldest, self._sink.oldest_unacknowledged) if since is not None]
        return time.monotonic() - min(times) if times else 0.0

    def open(self, sequence: Sequence, request_id: str, start: int) -> None:
        """Has the sequence's rows from position `start` on stored under `request_id`, if its request wants any."""
        options = sequence.request.capture
        if options is None or max(start, options.window.start) >= options.window.stop:
            return
        sequence.captured = max(start, options.window.start)
        sequence.stream = Stream(
            model=self._model_name,
            request_id=request_id,
            request_time=options.request_time,
            sites=options.sites,
            dtype=options.dtype,
            attempt=options.attempt,
            key_start=options.window.start,
            recomputed_end=options.recomputed_end,
            origin=options.origin,
        )
        sizes = {site: 1 if site.hook.endswith(NORM) else self._sites.sizes[site] for site in options.sites}
        per_key = sum(size for site, size in sizes.items() if site.hook in ATTENTION)
        sequence.row_bytes = _VALUE_BYTES * (sum(sizes.values()) - per_key), _VALUE_BYTES * per_key

    def close(self, sequence: Sequence) -> None:
        if sequence.stream:
            self._gatherer.send(sequence.stream)
            sequence.stream = None

    def set_weight_version(self, version: str) -> None:
        self._gatherer.set_weight_version(version)

    def send_due(self) -> None:
        self._gatherer.send_due()

    def take_failures(self) -> dict[Sequence, RolltapError]:
        """The sequences whose rows did not fit their capture's dtype, since the last call."""
        failures, self._failures = self._failures, {}
        return failures

    def watch(self, spans: abc.Sequence[Span], lens: Lens | None) -> Through:
        takes = dict(_takes(spans))
        return partial(self._record, takes, lens) if takes else operator.call

    def _record(self, takes: dict[Sequence, Take], lens: Lens | None, model: Any, /, **inputs: Any) -> Any:
        recording = Recording(self._sites, [*takes.values()], lens)
        output = recording.run(model, **inputs)
        self._gatherer.add(TorchHostCopy(recording))
        overflows = recording.overflows()
        for sequence, take in takes.items():
            if take.stream in overflows:
                self._failures[sequence] = overflows[take.stream]
            sequence.captured += len(take.columns)
            if sequence.captured == _end(sequence):
                self.close(sequence)
        return output


def _takes(spans: abc.Sequence[Span]) -> abc.Iterator[tuple[Sequence, Take]]:
    """Positions that are computed again after a preemption are not taken again."""
    offset = 0
    for span in spans:
        sequence, shift = span.sequence, offset - span.start
        if sequence.stream and (start := sequence.captured) < (end := min(span.end, _end(sequence))):
            keys = range(sequence.stream.key_start, end)
            yield sequence, Take(sequence.stream, 0, range(start + shift, end + shift), start, keys, span.start)
        offset += len(span)


def _end(sequence: Sequence) -> int:
    return sequence.request.capture.window.stop if sequence.request.capture else 0
