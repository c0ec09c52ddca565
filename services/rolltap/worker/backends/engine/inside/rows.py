"""Copies chosen rows out of a forward pass, also one that is compiled or replayed from a CUDA graph.

The model calls a custom op at every site. Before each pass, two small tables at fixed addresses tell the op which rows
to copy into a fixed buffer, so one graph serves every choice of requests, sites and positions. For a site that nobody
wants, the op's kernel ends after reading two integers.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rolltap._wire.hooks import Site
from rolltap.worker.backends.shared.devices import upload

MODEL_HOOKS = ("embed", "final_ln")
LAYER_HOOKS = ("resid_pre", "attn_out", "mlp_out", "resid_post")

# The op finds its tables here. If the large buffer were an argument, a compiler might copy it at each call.
_taps: "list[RowTap]" = []


@torch.library.custom_op("rolltap::note_rows", mutates_args=["marks"])
def _note_rows(value: Tensor, residual: Tensor | None, number: int, site: int, marks: Tensor) -> None:
    tap = _taps[number]
    if value.is_cuda:
        from rolltap.worker.backends.engine.inside.row_kernel import copy_rows as copy
    else:
        copy = copy_rows
    copy(value, residual, site, tap.bounds, tap.sources, tap.buffer, marks)


def copy_rows(
    value: Tensor, residual: Tensor | None, site: int, bounds: Tensor, sources: Tensor, buffer: Tensor, marks: Tensor
) -> None:
    """Fills the site's rows of `buffer` with rows of `value + residual`, and marks the call and the value's height."""
    start, end = bounds[site : site + 2].tolist()
    if start < end:
        marks[site, 0] += 1
        marks[site, 1] = len(value)
        rows = sources[start:end].clamp(max=len(value) - 1)
        buffer[start:end] = value[rows] if residual is None else value[rows] + residual[rows]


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
        capacity = 2 * count * min(max(max_bytes // (2 * count * width * dtype.itemsize), 1), max_pass_tokens)
        # Site s fills the rows bounds[s]:bounds[s + 1] of the buffer. Buffer row r gets the pass's row sources[r].
        self.bounds = torch.zeros(count + 1, dtype=torch.int64, device=device)
        self.sources = torch.zeros(capacity, dtype=torch.int64, device=device)
        self.buffer = torch.empty((capacity, width), dtype=dtype, device=device)
        self.marks = torch.zeros((count, 2), dtype=torch.int64, device=device)  # calls, and rows in the last call
        # At these sites the value is this rank's part of a sum, and another rank adds the residual.
        self.omits_residual: frozenset[int] = frozenset()
        self._width = width
        self._in_graphs = device.type == "cuda"
        self._wanted: set[int] = set()
        self._host_bounds = np.zeros(count + 1, np.int64)
        self._layer_count = layer_count
        self._number = len(_taps)
        _taps.append(self)
        for residual in (None, self.buffer[:1]):  # compiles the kernel now, and not while a graph is being recorded
            _note_rows(self.buffer[:1], residual, self._number, 0, self.marks)

    def index(self, hook: str, layer: int | None = None) -> int:
        """The `site` argument of `note`."""
        return self._indexes[Site(hook, layer)]

    def is_active(self, site: int) -> bool:
        """Whether `note` would do anything now. Every rank gives the same answer."""
        if torch.compiler.is_compiling():
            return True
        return site in self._wanted or (self._in_graphs and torch.cuda.is_current_stream_capturing())

    def note(self, site: int, value: object, residual: Tensor | None = None) -> None:
        """The model calls this at a site, whose rows are `value + residual`: [tokens, hidden] or [1, tokens, hidden].

        Any other value is passed over, and the site then fails the trial. Rows of padding may follow the pass's own.
        """
        if not (self.is_active(site) and isinstance(value, Tensor) and value.shape[-1] == self._width):
            return
        if (value.ndim == 2 or (value.ndim == 3 and value.shape[0] == 1)) and (
            residual is None or residual.shape == value.shape
        ):
            other = None if residual is None or site in self.omits_residual else residual.flatten(0, -2)
            _note_rows(value.flatten(0, -2), other, self._number, site, self.marks)

    def want(self, groups: Mapping[tuple[Site, ...], Sequence[int]]) -> list[Tensor]:
        """Has the next pass copy each group's rows at the group's sites. Returns their places, each [sites, rows]."""
        by_site: list[list[Sequence[int]]] = [[] for _ in self.sites]
        counts = np.zeros(len(self.sites), np.int64)
        offsets = []
        for sites, rows in groups.items():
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
        """Stops the copying after a pass that was wanted, and returns its marks."""
        marks = self.marks.clone()
        self.marks.zero_()
        self.bounds.zero_()
        self._wanted = set()
        return marks
