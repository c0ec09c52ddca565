"""Runs the edits and probes of a step's requests in a transformers forward pass, with the tap's hooks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rolltap._wire.tensors import Array
from rolltap.tap._attention import Lens
from rolltap.tap._device_arrays import DeviceArrays
from rolltap.tap._edit_hooks import PassEdits
from rolltap.tap._probe_reading import ProbeReading
from rolltap.tap._row_hooks import RowHooks
from rolltap.worker.backends.shared.sequences import DecodeSequence, TokenSpan
from rolltap.worker.backends.torch.model import Through
from rolltap.worker.backends.torch.runners.base import PassWatcher


class EditsAndProbes:
    """Serves one step, which on the cache runner has several passes."""

    def __init__(self, hooks: RowHooks, arrays: DeviceArrays, then: PassWatcher) -> None:
        self._hooks = hooks
        self._arrays = arrays
        self._then = then
        self._readings: list[ProbeReading[DecodeSequence]] = []

    def watch(self, spans: Sequence[TokenSpan], lens: Lens | None) -> Through:
        """The runners' `PassWatcher`."""
        edits = PassEdits(self._hooks, self._arrays)
        reading = ProbeReading[DecodeSequence](self._hooks.sites, self._arrays)
        end = 0
        for span in spans:
            start, end, request = end, end + len(span), span.sequence.request
            edits.add(request.edits, range(start, end), span.start)
            reading.add(span.sequence, request.probes, 0, range(end - span.logits, end))
        self._readings.append(reading)
        through = self._then(spans, lens)

        def run(model: Any, /, **inputs: Any) -> Any:
            forward = partial(through, model)
            return edits.run(partial(reading.run, forward) if reading else forward, **inputs)

        return run

    def probe_values(self) -> dict[DecodeSequence, dict[str, Array]]:
        """By sequence and the probe's name: a row for each of the sequence's rows of logits in this step."""
        parts = defaultdict(list)
        for reading in self._readings:
            for sequence, values in reading.values.items():
                parts[sequence].append(values)
        return {
            sequence: {name: np.concatenate([part[name] for part in own]) for name in own[0]}
            for sequence, own in parts.items()
        }
