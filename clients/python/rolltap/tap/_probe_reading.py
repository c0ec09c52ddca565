"""Computes probes on chosen rows of a transformers forward pass."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.gather import Stream, Take, slices
from rolltap._wire.hooks import Site
from rolltap._wire.tensors import Array
from rolltap.tap._device_arrays import DeviceArrays
from rolltap.tap._points import Point
from rolltap.tap._probes import RowProbe, probe_values
from rolltap.tap._recording import Recording

_Owner = TypeVar("_Owner", bound=Hashable)
_NO_TIME = Timestamp()


class ProbeReading(Generic[_Owner]):
    """The probes of one pass. Only their values leave the device."""

    def __init__(self, points: Mapping[Site, Point], arrays: DeviceArrays) -> None:
        self.values: dict[_Owner, dict[str, Array]] = {}  # after `run`, by the probe's name: a row for each column
        self._points = points
        self._arrays = arrays
        self._takes: list[Take] = []
        self._owners: dict[Stream, tuple[_Owner, Sequence[RowProbe]]] = {}

    def __bool__(self) -> bool:
        return bool(self._takes)

    def add(self, owner: _Owner, probes: Sequence[RowProbe], row: int, columns: range) -> None:
        if probes and columns:
            stream = Stream("", "", _NO_TIME, tuple(dict.fromkeys(probe.site for probe in probes)))
            self._owners[stream] = owner, probes
            self._takes.append(Take(stream, row, columns, 0))

    def run(self, forward: Callable[..., Any], /, **inputs: Any) -> Any:
        """Returns `forward(**inputs)`."""
        recording = Recording(self._points, self._takes, field="outputs.readouts")
        output = recording.run(forward, **inputs)
        for sites, block, takes in recording.blocks():
            readers: dict[RowProbe, list[tuple[_Owner, slice]]] = defaultdict(list)
            for take, own in slices(takes):
                owner, probes = self._owners[take.stream]
                for probe in probes:
                    if probe.site in sites:
                        readers[probe].append((owner, own))
            for probe, owners in readers.items():
                self._read(probe, block[sites.index(probe.site)], owners)
        return output

    def _read(self, probe: RowProbe, rows: torch.Tensor, owners: Sequence[tuple[_Owner, slice]]) -> None:
        """Requests that have the same probe share one product."""
        index = [row for _, own in owners for row in range(own.start, own.stop)]
        own_rows = rows if len(index) == len(rows) else rows[index]
        values, start = probe_values(own_rows.reshape(len(index), -1), probe, self._arrays).cpu().numpy(), 0
        for owner, own in owners:
            end = start + own.stop - own.start
            self.values.setdefault(owner, {})[probe.name], start = values[start:end], end
