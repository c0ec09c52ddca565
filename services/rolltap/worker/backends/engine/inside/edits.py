"""The tables that tell the row op how to edit a pass.

The tables at fixed addresses have only a count for each site, and two integers for each row. One of those is the
address of the table of that row's run, so a recorded graph serves any number of edits and arrays.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rolltap._wire.hooks import Site
from rolltap.tap._device_arrays import DeviceArrays
from rolltap.tap._edits import RowEdit, changed
from rolltap.worker.backends.engine.messages import Span, edited_site
from rolltap.worker.backends.shared.devices import upload

KINDS = ("steer", "project", "zero")
# A step is one edit: its window's start and end, its kind, its array's address, and the bits of its float32 scale.
STEP_FIELDS = 5


class RunEdits:
    """A run's edits, by the index of their site. Runs with equal edits share one."""

    def __init__(self, edits: Sequence[RowEdit], index: Callable[[str, int | None], int]) -> None:
        self.by_site: dict[int, list[RowEdit]] = defaultdict(list)
        self._by_window: dict[range, dict[int, Site]] = defaultdict(dict)
        for edit in edits:
            site = index(*edited_site(edit.site))
            self.by_site[site].append(edit)
            self._by_window[edit.window][site] = edit.site
        self._tensors: list[Tensor] = []  # the table, and all that it points to

    def sites_in(self, span: Span) -> dict[int, Site]:
        """The sites at which some of the span's rows are edited, each with its name in the request."""
        found: dict[int, Site] = {}
        for window, sites in self._by_window.items():
            if window.start < span.end and span.start < window.stop:
                found |= sites
        return found

    def table(self, site_count: int, arrays: DeviceArrays, device: torch.device) -> Tensor:
        """Its values [s] and [s + 1] bound the steps of site s, which follow in the same tensor.

        The first call must be on the stream of the passes, so that no memory is reused while a kernel reads it.
        """
        if not self._tensors:
            bounds, steps = [site_count + 1], []
            vectors: dict[object, Tensor] = {}
            for site in range(site_count):
                for edit in self.by_site.get(site, ()):
                    change, address = edit.change, 0
                    if change.array:
                        address = vectors.setdefault(change.array, arrays.get(change.array, device)).data_ptr()
                    scale = int(np.float32(change.scale).view(np.int32))
                    steps += [edit.window.start, edit.window.stop, KINDS.index(change.kind), address, scale]
                bounds.append(bounds[0] + len(steps))
            self._tensors = [upload(torch.tensor(bounds + steps), device), *vectors.values()]
        return self._tensors[0]


class EditedSpan(NamedTuple):
    edits: RunEdits
    row: int  # of the span's first token
    span: Span
    sites: dict[int, Site]  # from `sites_in`


class EditTables:
    def __init__(self, site_count: int, max_pass_tokens: int, device: torch.device) -> None:
        # For each site, how many of the pass's leading rows to look up: 0 if none is edited there.
        self.edited_rows = torch.zeros(site_count, dtype=torch.int64, device=device)
        # For each row, the address of its run's table or 0, and its position.
        self.row_edits = torch.zeros((max_pass_tokens, 2), dtype=torch.int64, device=device)
        self.sites: set[int] = set()  # those that this pass edits
        self._spans: Sequence[EditedSpan] = ()
        self._arrays = DeviceArrays()

    def want(self, spans: Sequence[EditedSpan]) -> None:
        """Has the next pass edit these spans, which are in the order of their rows."""
        device, site_count = self.row_edits.device, len(self.edited_rows)
        rows = np.zeros((spans[-1].row + spans[-1].span.end - spans[-1].span.start, 2), np.int64)
        for edits, row, (_, start, end), _ in spans:
            rows[row : row + end - start, 0] = edits.table(site_count, self._arrays, device).data_ptr()
            rows[row : row + end - start, 1] = np.arange(start, end)
        self._spans, self.sites = spans, set().union(*(each.sites for each in spans))
        counts = np.zeros(site_count, np.int64)
        counts[[*self.sites]] = len(rows)
        self.row_edits[: len(rows)] = upload(torch.from_numpy(rows), device)
        self.edited_rows.copy_(upload(torch.from_numpy(counts), device))

    def apply(self, site: int, rows: Tensor, *, steers: bool) -> None:
        """Edits a pass's rows in place, without a kernel."""
        for edits, row, (_, start, end), _ in self._spans:
            for edit in edits.by_site.get(site, ()):
                first, last = max(start, edit.window.start), min(end, edit.window.stop)
                if first < last and (steers or edit.change.kind != "steer"):
                    own = rows[row + first - start : row + last - start]
                    own.copy_(changed(own, edit.change, self._arrays))

    def finish(self) -> None:
        if self.sites:
            self.edited_rows.zero_()
            self._spans, self.sites = (), set()
