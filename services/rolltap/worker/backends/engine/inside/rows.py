"""Edits and copies chosen rows of a forward pass, also one that is compiled or replayed from a CUDA graph.

The model calls a custom op at every site. Before each pass, small tables at fixed addresses tell the op which rows to
edit in place, and which to copy into a fixed buffer, so one graph serves every choice of requests, sites and positions.
For a site that nobody wants, the op's kernel ends after reading three integers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rolltap._wire.hooks import Site
from rolltap.worker.backends.engine.inside.edits import EditTables
from rolltap.worker.backends.shared.devices import upload

MODEL_HOOKS = ("embed", "final_ln")
LAYER_HOOKS = ("resid_pre", "attn_out", "mlp_out", "resid_post")

# The op finds its tables here. If the large buffer were an argument, a compiler might copy it at each call.
_taps: "list[RowTap]" = []


class Visit(NamedTuple):
    """What one call of the op may do."""

    site: int
    edits: bool
    copies: bool
    leads: bool  # false if the value is this rank's part of a sum, to which another rank adds what must count once


@torch.library.custom_op("rolltap::note_rows", mutates_args=["value", "residual", "marks"])
def _note_rows(
    value: Tensor,
    residual: Tensor | None,
    marks: Tensor,
    number: int,
    site: int,
    edits: bool,
    copies: bool,
    leads: bool,
) -> None:
    visit = visit_in_kernel if value.is_cuda else visit_rows
    if value.ndim == 3:  # a compiler might copy a view that was made outside of the op
        value, residual = value[0], None if residual is None else residual[0]
    visit(_taps[number], value, residual, Visit(site, edits, copies, leads), marks)


def visit_rows(tap: "RowTap", value: Tensor, residual: Tensor | None, visit: Visit, marks: Tensor) -> None:
    """Edits the rows of `value + residual`, and then fills the site's rows of the buffer with them.

    An edit is a linear map and then a shift. Each term of the sum gets the map, and only one gets the shift, so the
    ranks never need to add up their parts.
    """
    site = visit.site
    if visit.edits and site in tap.edits.sites:
        marks[site, 2] += 1
        marks[site, 3] = len(value)
        tap.edits.apply(site, value, steers=residual is None and visit.leads)
        if residual is not None:
            tap.edits.apply(site, residual, steers=True)
    start, end = tap.bounds[site : site + 2].tolist()
    if visit.copies and start < end:
        marks[site, 0] += 1
        marks[site, 1] = len(value)
        rows = tap.sources[start:end].clamp(max=len(value) - 1)
        tap.buffer[start:end] = value[rows] + residual[rows] if residual is not None and visit.leads else value[rows]


def visit_in_kernel(tap: "RowTap", value: Tensor, residual: Tensor | None, visit: Visit, marks: Tensor) -> None:
    """Does what `visit_rows` does, without reading any table on the host, so that a CUDA graph can replay it."""
    from rolltap.worker.backends.engine.inside.row_kernel import launch

    tables = tap.edits.edited_rows, tap.edits.row_edits, tap.bounds, tap.sources, tap.buffer, marks
    launch(value, residual, visit, tables)


class RowTap:
    """Make it before the engine sizes its KV cache, compiles the model or records a graph."""

    def __init__(
        self,
        layer_count: int,
        width: int,
        max_pass_tokens: int,
        max_bytes: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        layered = (Site(hook, layer) for hook in LAYER_HOOKS for layer in range(layer_count))
        self.sites = (*(Site(hook, None) for hook in MODEL_HOOKS), *layered)
        self._indexes = {site: index for index, site in enumerate(self.sites)}
        count = len(self.sites)
        # One position may be copied twice at each site: for a capture, and for a probe.
        capacity = 2 * count * max(min(max_bytes // (2 * count * width * dtype.itemsize), max_pass_tokens), 2)
        # Site s fills the rows bounds[s]:bounds[s + 1] of the buffer. Buffer row r gets the pass's row sources[r].
        self.bounds = torch.zeros(count + 1, dtype=torch.int64, device=device)
        self.sources = torch.zeros(capacity, dtype=torch.int64, device=device)
        self.buffer = torch.empty((capacity, width), dtype=dtype, device=device)
        # For each site: the calls that copied and the rows in the last of them, and then the same for edits.
        self.marks = torch.zeros((count, 4), dtype=torch.int64, device=device)
        self.edits = EditTables(count, max_pass_tokens, device)
        self.follows: frozenset[int] = frozenset()  # the sites at which this rank never `leads`
        self._width = width
        self._in_graphs = device.type == "cuda"
        self._wanted: set[int] = set()
        self._host_bounds = np.zeros(count + 1, np.int64)
        self._layer_count = layer_count
        self._number = len(_taps)
        _taps.append(self)
        for residual in (None, self.buffer.new_zeros(1, width)):  # compiles the kernel before a graph is recorded
            _note_rows(self.buffer.new_zeros(1, width), residual, self.marks, self._number, *Visit(0, True, True, True))

    def index(self, hook: str, layer: int | None = None) -> int:
        """The `site` argument of `note`."""
        return self._indexes[Site(hook, layer)]

    def is_active(self, site: int) -> bool:
        """Whether `note` would do anything now. Every rank gives the same answer."""
        if torch.compiler.is_compiling():
            return True
        is_wanted = site in self._wanted or site in self.edits.sites
        return is_wanted or (self._in_graphs and torch.cuda.is_current_stream_capturing())

    def note(
        self,
        site: int,
        value: object,
        residual: Tensor | None = None,
        *,
        edits: bool = True,
        copies: bool = True,
        leads: bool = True,
    ) -> None:
        """The model calls this at a site, whose rows are `value + residual`: [tokens, hidden] or [1, tokens, hidden].

        Any other value is passed over, and the site then fails the trial. Rows of padding may follow the pass's own.
        The options are those of a `Visit`. In each pass, one call must edit the site, and one copy it.
        """
        if not (self.is_active(site) and isinstance(value, Tensor) and value.shape[-1] == self._width):
            return
        if (value.ndim == 2 or (value.ndim == 3 and value.shape[0] == 1)) and (
            residual is None or residual.shape == value.shape
        ):
            leads = leads and site not in self.follows
            _note_rows(value, residual, self.marks, self._number, site, edits, copies, leads)

    def want(self, groups: Sequence[tuple[tuple[Site, ...], Sequence[int]]]) -> list[Tensor]:
        """Has the next pass copy each group's rows at the group's sites. Returns their places, each [sites, rows]."""
        by_site: list[list[Sequence[int]]] = [[] for _ in self.sites]
        counts = np.zeros(len(self.sites), np.int64)
        offsets = []
        for sites, rows in groups:
            indexes = [self._indexes[site] for site in sites]
            offsets.append((indexes, counts[indexes], len(rows)))
            counts[indexes] += len(rows)
            for index in indexes:
                by_site[index].append(rows)
        self._host_bounds = bounds = np.concatenate([[0], counts.cumsum()])
        sources = np.concatenate([rows for each in by_site for rows in each])
        device = self.buffer.device
        self.bounds.copy_(upload(torch.from_numpy(bounds), device))
        self.sources[: len(sources)] = upload(torch.from_numpy(sources), device)
        self._wanted = {*counts.nonzero()[0].tolist()}
        places = ((bounds[indexes] + offset)[:, None] + np.arange(count) for indexes, offset, count in offsets)
        return [upload(torch.from_numpy(each), device) for each in places]

    def places(self) -> dict[int, range]:
        """The buffer's rows that this pass fills, for each wanted site in order."""
        return {site: range(*self._host_bounds[site : site + 2]) for site in sorted(self._wanted)}

    def spoil(self, sites: Tensor, is_bad: Tensor) -> None:
        """Has this pass report each of `sites` as lacking where `is_bad` is true."""
        self.marks[sites, 0] *= ~is_bad

    def block_outputs(self) -> Tensor:
        """The part of the buffer that this pass fills at `attn_out` and `mlp_out`, for ranks to sum their parts in."""
        first, last = self.index("attn_out", 0), self.index("mlp_out", self._layer_count - 1)
        return self.buffer[self._host_bounds[first] : self._host_bounds[last + 1] if self._wanted else 0]

    def finish(self) -> Tensor:
        """Stops the editing and copying after a pass that was wanted, and returns its marks."""
        marks = self.marks.clone()
        self.marks.zero_()
        self.bounds.zero_()
        self._wanted = set()
        self.edits.finish()
        return marks
