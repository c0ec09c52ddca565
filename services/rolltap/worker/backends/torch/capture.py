"""Copies the rows that the worker's capture recorder wants out of a transformers forward pass, with the tap's hooks."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from rolltap._wire.errors import RolltapError
from rolltap._wire.gather import Take
from rolltap._wire.hooks import ATTENTION, NORM, Site
from rolltap.tap._attention import Lens
from rolltap.tap._host_copy import TorchHostCopy
from rolltap.tap._recording import Recording
from rolltap.tap._sites import Sites
from rolltap.worker.backends.shared.sequences import DecodeSequence, TokenSpan
from rolltap.worker.backends.torch.model import Through
from rolltap.worker.capture.recorder import CaptureRecorder, Cursor, takes

# The size of the widest dtype that is stored.
_VALUE_BYTES = 4


class TorchCapture:
    def __init__(self, sites: Sites, recorder: CaptureRecorder) -> None:
        self.recorder = recorder
        self._sites = sites
        self._failures: dict[DecodeSequence, RolltapError] = {}

    def row_bytes(self, sites: Sequence[Site]) -> tuple[int, int]:
        """A bound on a position's captured bytes: a fixed part, and a part for each key that it attends to."""
        sizes = {site: 1 if site.hook.endswith(NORM) else self._sites.sizes[site] for site in sites}
        per_key = sum(size for site, size in sizes.items() if site.hook in ATTENTION)
        return _VALUE_BYTES * (sum(sizes.values()) - per_key), _VALUE_BYTES * per_key

    def take_failures(self) -> dict[DecodeSequence, RolltapError]:
        """Returns the sequences whose values have overflowed their capture's dtype since the last call."""
        failures, self._failures = self._failures, {}
        return failures

    def watch(self, spans: Sequence[TokenSpan], lens: Lens | None) -> Through:
        """The runners' `PassWatcher`. A pass that captures nothing gets no hooks."""
        capturing = {span.sequence.cursor: span.sequence for span in spans if span.sequence.cursor}
        if capturing and (taken := takes((span.sequence.cursor, span.start, span.end) for span in spans)):
            return partial(self._record, capturing, taken, lens)
        return operator.call

    def _record(
        self,
        capturing: dict[Cursor, DecodeSequence],
        taken: dict[Cursor, Take],
        lens: Lens | None,
        model: Any,
        /,
        **inputs: Any,
    ) -> Any:
        recording = Recording(self._sites, [*taken.values()], lens)
        output = recording.run(model, **inputs)
        self.recorder.add(taken, TorchHostCopy(recording))
        overflows = recording.overflows()
        for cursor, sequence in capturing.items():
            if cursor.stream in overflows:
                self._failures[sequence] = overflows[cursor.stream]
            if cursor.done:
                sequence.cursor = None
        return output
