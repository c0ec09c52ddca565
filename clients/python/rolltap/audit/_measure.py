"""One pass of a request's tokens through the model, compared with what was stored as it goes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rolltap._wire.hooks import ATTENTION, NAMES, NORM, Site, site_text
from rolltap._wire.output_arrays import READOUT_PREFIX
from rolltap._wire.stamps import WeightSpan, read_stamp, span_stamp
from rolltap._wire.tensors import Array
from rolltap.audit._experts import Router, Routing
from rolltap.audit._logprobs import Logprobs, under_bans
from rolltap.audit._model import Head, Watch
from rolltap.audit._noise import Errors, Noise, distances, narrowest_holding, relative
from rolltap.client import NotFoundError, RequestRecord, TelemetryClient
from rolltap.client._edits import edit_messages
from rolltap.tap._edit_hooks import edited
from rolltap.tap._points import Point
from rolltap.tap._row_hooks import RowHooks
from rolltap.tap._sites import Sites

EXPERTS = "router_experts"
_ROUTED, _TOP_IDS, _TOP_LOGPROBS = (Site(name, None) for name in ("routed_experts", "top_token_ids", "top_logprobs"))
# These say nothing of the sampler's dtype: they are computed in float32, or may be weights that any dtype holds.
_NO_DTYPE = (NORM, "token_ids", "embed", "router_weights", "router_logits")


class _Stored(NamedTuple):
    """Rows that the audited weights made."""

    positions: Array
    rows: Tensor


class Measurement:
    """Compares what the weights `version` made, or everything if that is None.

    With `replay`, experts that flipped within that noise take the sampler's side. Edits need `row_hooks`.
    """

    def __init__(
        self,
        store: TelemetryClient,
        record: RequestRecord,
        version: str | None,
        model: Any,
        temperature: float,
        wait: float,
        replay: Noise | None = None,
        row_hooks: RowHooks | None = None,
    ) -> None:
        self.record = record
        self.stamp, self.version = version, version and read_stamp(version).name
        self.temperature = temperature
        self.series: list[Errors] = []  # in the order of computation
        self.skipped: dict[Site, str] = {}
        self.other_rows: set[WeightSpan] = set()  # by position: those left out, as other weights made them
        self.logprobs: Logprobs | None = None
        self.dtypes: set[torch.dtype] = set()  # the narrowest that holds each stored series
        self.flips = self.choices = 0
        self._store, self._wait = store, wait
        self._windows = {
            Site(*key): window
            for key, window in record.series.items()
            if window and not key[0].startswith(READOUT_PREFIX)
        }
        self._points = _points(model, paths=any("." in site.hook for site in self._windows))
        self._layer_count: int = model.config.get_text_config().num_hidden_layers
        self._depth = 0
        self._left_out: set[Site] = set()  # the series that had a window with no row of the audited weights
        self._ties: list[tuple[int, int, Tensor]] = []  # where experts are unknown: series so far, depth, margins

        head = Head(model)
        watched = {s: w for s, w in sorted(self._windows.items(), key=_rank) if self._is_watched(s)}
        token_ids = record.all_token_ids.tolist()
        needed = max([len(token_ids) - 1, 1, *(window.stop for window in watched.values())])
        with ExitStack() as hooks:
            if row_hooks:  # first, so that the other hooks see the edited rows
                edits = edit_messages(record.edits)
                hooks.enter_context(edited(row_hooks, edits, len(record.prompt_token_ids), (1, needed)))
            self._watch_experts(hooks, replay)
            head.run(token_ids[:needed], Watch(self._points, watched, self._compare).attempt)
        for site in [site for site in self._windows if site.hook.removesuffix(NORM) == "final_logits"]:
            self._compare_logits(site, head)
        if record.logprobs is not None and len(record.token_ids) and len(record.prompt_token_ids):
            self._score(head)
        for site in (
            self._windows.keys() - self._left_out - {each.site for each in self.series} - {_TOP_IDS, _TOP_LOGPROBS}
        ):
            if not (site == _ROUTED and self.choices):
                self.skipped.setdefault(site, "the model gave no such rows")

    def judged(self, noise: Noise) -> list[Errors]:
        """Returns the errors of each series, and then of the logprobs if there are any.

        Each is marked with the first position that an unrecorded expert flip could have affected.
        """
        series = [*self.series]
        if self.logprobs:
            series.append(self.logprobs.errors(self.logprobs.ours, self.logprobs.theirs))
        for count, depth, margins in self._ties:
            if len(near := (margins <= noise.limits(Site(EXPERTS, None), depth)[0]).nonzero()):
                first = int(near[0])
                series[count:] = [
                    each
                    if each.unsure_from is not None and each.unsure_from < first
                    else replace(each, unsure_from=first)
                    for each in series[count:]
                ]
        return series

    def _is_watched(self, site: Site) -> bool:
        hook = site.hook.removesuffix(NORM)
        return Site(hook, site.layer) in self._points and hook not in (EXPERTS, "final_logits")

    def _read(self, site: Site, window: range) -> tuple[Tensor, list[WeightSpan]] | None:
        try:
            array, spans = self._store.read_with_versions(
                self.record.request_id, *site, start=window.start, end=window.stop, wait=self._wait
            )
        except NotFoundError as failure:
            self.skipped[site] = str(failure)
            self._wait = 0  # the remaining series have had the same time to arrive
            return None
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16), spans
        return torch.from_numpy(array), spans

    def _audited_rows(self, site: Site, window: range) -> _Stored | None:
        """Reads a window's rows that the audited weights made. Returns None if there are none, or if the read fails."""
        if not (read := self._read(site, window)):
            return None
        rows, spans = read
        if site.hook in ATTENTION:
            rows = rows.transpose(0, 1)
        self.other_rows.update(span for span in spans if not self.is_audited(span))
        if not len(positions := self._audited(spans, window)):
            self._left_out.add(site)
            return None
        return _Stored(positions, _select(rows, positions - window.start))

    def is_audited(self, span: WeightSpan) -> bool:
        """Whether a span is from the audited weights. If those sampled no token here, their name is enough.

        Rows from a producer that names no versions, such as tap(), all count.
        """
        sampled = self.record.weight_versions
        if self.stamp in (None, span_stamp(span)) or not (span.version or sampled):
            return True
        return self.stamp == span.version and self.stamp not in map(span_stamp, sampled)

    def _audited(self, spans: Sequence[WeightSpan], window: range) -> Array:
        """The indices in `window` that are in no span of another version."""
        audited = np.ones(window.stop, bool)
        for span in spans:
            audited[span.start : span.end] = self.is_audited(span)
        return np.flatnonzero(audited[window.start :]) + window.start

    def _distances(self, site: Site, window: range, ours: Tensor) -> tuple[Array, Tensor, torch.dtype] | None:
        if not (stored := self._audited_rows(site, window)):
            return None
        positions, theirs = stored
        if (len(window), *theirs.shape[1:]) != ours.shape:
            self.skipped[site] = f"a stored row is {[*theirs.shape[1:]]}, and the model's is {[*ours.shape[1:]]}"
            return None
        ours = _select(ours.cpu(), positions - window.start)
        stored_as = theirs.dtype if theirs.is_floating_point() else torch.float32
        if site.hook == "router_weights":  # in the order of the experts, which rounding may change
            ours, theirs = ours.sort().values, theirs.sort().values
        if theirs.is_floating_point():
            # A value that overflowed in storage must overflow here too.
            ours = torch.where(theirs.isinf(), ours.to(stored_as), ours)
            if not site.hook.endswith(_NO_DTYPE):
                self.dtypes.add(narrowest_holding(theirs))
        return positions, distances(ours, theirs), stored_as

    def _compare(self, site: Site, ours: Tensor) -> None:
        if site.layer is not None:
            self._depth = site.layer + 1
        elif site.hook.startswith("final_") or site.hook.removesuffix(NORM).endswith(("norm", "ln_f")):
            self._depth = self._layer_count
        window = self._windows[site]
        if not (measured := self._distances(site, window, ours)):
            return
        place = len(self.series)
        if site.hook in ATTENTION:  # attention's rows arrive when its module ends, after its output projection's
            after = [self._points.get(Site(hook, site.layer)) for hook in ("z", "attn_out")]
            modules = [point.module for point in after if point]
            while place and self._module(self.series[place - 1].site) in modules:
                if self.series[place - 1].site.hook in ATTENTION:
                    break
                place -= 1
        positions, apart, stored_as = measured
        self.series.insert(place, Errors(site, positions, relative(apart), self._depth, stored_as))

    def _module(self, site: Site) -> torch.nn.Module:
        return self._points[Site(site.hook.removesuffix(NORM), site.layer)].module

    def _compare_logits(self, site: Site, head: Head) -> None:
        parts = []
        for block, logits in head.blocks(self._windows[site]):
            ours = logits.float().norm(dim=1) if site.hook.endswith(NORM) else logits
            if measured := self._distances(site, block, ours):
                parts.append(measured)
            elif site in self.skipped:
                return
        if parts:
            positions, apart, dtypes = zip(*parts, strict=True)
            values = relative(torch.cat(apart, 1))
            self.series.append(Errors(site, np.concatenate(positions), values, self._layer_count, dtypes[0]))

    def _score(self, head: Head) -> None:
        start, count = len(self.record.prompt_token_ids), len(self.record.token_ids)
        compared = self._audited(self.record.weight_versions, range(count))
        if not len(compared := compared[~under_bans(self.record)[compared]]):
            return
        self.logprobs = Logprobs(self.record, self.temperature, compared)
        top = [self._read(s, range(start, start + count)) for s in (_TOP_IDS, _TOP_LOGPROBS) if s in self._windows]
        ids, values = (read[0] if read else None for read in top) if len(top) == 2 else (None, None)
        for block, logits in head.blocks(range(start - 1, start + count - 1)):
            rows = slice(block.start + 1 - start, block.stop + 1 - start)
            self.logprobs.add(rows.start, logits, None if ids is None or values is None else (ids[rows], values[rows]))

    def _watch_experts(self, hooks: ExitStack, replay: Noise | None) -> None:
        routed = self._audited_rows(_ROUTED, self._windows[_ROUTED]) if _ROUTED in self._windows else None
        for site, point in self._points.items():
            if site.hook != EXPERTS or site.layer is None:
                continue
            stored = None
            if routed and routed.rows.shape[1] == self._layer_count:
                stored = routed._replace(rows=routed.rows[:, site.layer])
            elif site in self._windows:
                stored = self._audited_rows(site, self._windows[site])
            positions, theirs = stored or (np.empty(0, np.int64), None)
            logits = self._points.get(Site("router_logits", site.layer))
            limit = replay.limits(site, site.layer + 1)[0] if replay else -1
            router = Router(logits, theirs, torch.from_numpy(positions), limit, partial(self._routed, site, positions))
            if logits:
                hooks.enter_context(logits.module.register_forward_hook(router.on_logits))
            hooks.enter_context(point.module.register_forward_pre_hook(router.on_choice, with_kwargs=True))

    def _routed(self, site: Site, positions: Array, routing: Routing) -> None:
        depth = (site.layer or 0) + 1
        if routing.margins is not None:
            self.series.append(Errors(site, positions, routing.margins.numpy(), depth))
            self.flips += routing.flips
            self.choices += routing.choices
            routing.ties[torch.from_numpy(positions)] = torch.inf
        self._ties.append((len(self.series), depth, routing.ties))

    def describe_skipped(self) -> list[str]:
        alike: dict[tuple[str, str], list[Site]] = {}
        for site, why in sorted(self.skipped.items(), key=_rank):
            alike.setdefault((site.hook, why), []).append(site)
        return [
            f"{site_text(sites[0])}{f' and {len(sites) - 1} more layers' if sites[1:] else ''}: {why}"
            for (_, why), sites in alike.items()
        ]


def _select(rows: Tensor, indices: Array) -> Tensor:
    """Returns the rows at the ascending `indices`, without a copy if those are all the rows."""
    return rows if len(indices) == len(rows) else rows[torch.from_numpy(indices)]


def _points(model: Any, paths: bool) -> dict[Site, Point]:
    try:
        return Sites(model, paths)
    except LookupError:
        return {}


def _rank(item: tuple[Site, object]) -> tuple[int, str, int]:
    """The order among hooks that see one tensor, or one module's call."""
    hook, layer = item[0]
    stem = hook.removesuffix(NORM)
    return NAMES.index(stem) if stem in NAMES else len(NAMES), hook, layer or 0
