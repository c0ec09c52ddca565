"""Finds a dataset's requests, series and positions, and checks that each request has what was asked for."""

import operator
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Self, TypeAlias

import numpy as np

from rolltap._wire import errors, hooks
from rolltap._wire.hooks import Site
from rolltap._wire.labels import Labels
from rolltap.client import RequestRecord, TelemetryClient
from rolltap.client._ranges import common, cut
from rolltap.client._windows import WINDOW_BYTES, ahead, label, patiently, positions, read_layout, version_spans

Hooks: TypeAlias = str | Sequence[str | tuple[str, int | None]]
Layers: TypeAlias = int | Iterable[int] | None

# Short windows mix more requests into the buffer, and long ones read faster.
_WINDOW_ROWS = 1024
_NAMES_SHOWN = 16


@dataclass(frozen=True)
class Wanted:
    """The dataset's arguments that say what to read of each request."""

    hooks: list[str | Site]
    layers: list[int]
    several: bool
    """Whether the caller gave a list, of any length, and so expects dicts."""
    scores: list[str]
    skip_shared: bool
    weight_version: str | None

    @classmethod
    def of(cls, hook: Hooks, layer: Layers, scores: Sequence[str], skip_shared: bool, version: str | None) -> Self:
        with errors.converting("hook"):
            named = (
                [hook] if isinstance(hook, str) else [each if isinstance(each, str) else _pair(each) for each in hook]
            )
        if not named:
            raise errors.invalid("hook", "name at least one, such as resid_post")
        with errors.converting("layer"):
            layers = [] if layer is None else [*map(operator.index, layer if np.iterable(layer) else [layer])]
        if isinstance(scores, str) or not isinstance(scores, Sequence) or not all(isinstance(s, str) for s in scores):
            raise errors.invalid("scores", f"give a list of names, such as ['reward'], not {scores!r}")
        if not isinstance(version, str | None):
            raise errors.invalid("weight_version", f"must be a string, not {type(version).__name__}")
        return cls([*named], layers, np.iterable(layer) or not isinstance(hook, str), [*scores], skip_shared, version)

    def sites(self, record: RequestRecord) -> Iterator[Site]:
        """The series under their stored names. As in `Capture`, the layers apply only to the hooks that need them."""
        known = {name for name, _ in record.series}
        for each in self.hooks:
            name, layer = (each, None) if isinstance(each, str) else each
            if not self.several:
                layer = next(iter(self.layers), None)
            site = hooks.resolve(name, known) or Site(name, None)
            if layer is not None:
                if site.layer not in (None, layer):
                    raise errors.invalid("layer", f"is {layer}, but {name!r} names layer {site.layer}")
                yield Site(site.hook, layer)
            elif site.layer is not None or site in record.series or not self.layers:
                yield site
            else:
                yield from (Site(site.hook, layer) for layer in self.layers)


def _pair(given: tuple[str, int | None]) -> Site:
    match given:
        case (str(name), int() | np.integer() | None as layer):
            return Site(name, None if layer is None else int(layer))
    raise TypeError(f"give a hook's name or a (hook, layer) pair, not {given!r}")


def choose_requests(store: TelemetryClient, request_ids: Iterable[str] | None, labels: Labels | None) -> list[str]:
    if isinstance(request_ids, str):
        raise errors.invalid("request_ids", "give a list of ids, not a string")
    if (request_ids is None) == (not labels):
        raise errors.invalid("request_ids", "give either request ids or labels")
    if request_ids is not None:
        with errors.converting("request_ids"):
            return sorted(set(request_ids))
    if not (found := sorted(each.request_id for each in store.requests(labels=labels))):
        raise errors.error("NOT_FOUND", f"no request has the labels {labels}")
    return found


class Plan:
    """The windows of an epoch, and the requests' scores."""

    def __init__(self, store: TelemetryClient, request_ids: Sequence[str], wanted: Wanted, wait: float) -> None:
        def record_of(request_id: str) -> RequestRecord:
            return patiently(partial(store.request, request_id, wait=wait))

        def ranges_of(record: RequestRecord, site: Site) -> list[range]:
            if site not in record.series:
                raise _lacking(record, label(site), "was not captured", [label(Site(*s)) for s in record.series])
            ranges = positions(record, site, wanted.skip_shared)
            if wanted.weight_version is None:
                return ranges
            spans = version_spans(store, record.request_id, site, ranges, wait)
            return [range(span.start, span.end) for span in spans if span.version == wanted.weight_version]

        def find(request_id: str) -> tuple[list[range], list[float]]:
            record = record_of(request_id)
            ranges = reduce(common, (ranges_of(record, site) for site in sites))
            for name in wanted.scores:
                if name not in record.scores:
                    raise _lacking(record, f"the score {name!r}", "is missing", [*map(repr, record.scores)])
            return ranges, [record.scores[name] for name in wanted.scores]

        sites = [*dict.fromkeys(wanted.sites(record_of(request_ids[0])))] if request_ids else []
        self._request_ids, self._score_names = request_ids, wanted.scores
        self._scores = np.empty((len(request_ids), len(wanted.scores)))
        windows = array("q")
        for index, (ranges, self._scores[index]) in enumerate(ahead(find, request_ids)):
            if not ranges:
                continue
            if not windows:
                self.layouts = {s: read_layout(store, request_ids[index], s, ranges[0].start, wait) for s in sites}
                self.row_bytes = sum(layout.nbytes for layout in self.layouts.values())
            for window in cut(ranges, self._window_rows):
                windows.extend((index, window.start, window.stop))
        if not windows:
            rows = " together with ".join(map(label, sites) if sites else map(repr, wanted.hooks))
            rows += "" if wanted.weight_version is None else f" from weight version {wanted.weight_version!r}"
            raise errors.invalid("request_ids", f"the {len(request_ids)} requests have no rows of {rows}")
        self.windows = np.array(windows).reshape(-1, 3)  # request, start, end

    def scores(self, request_id: str) -> dict[str, float]:
        values = self._scores[bisect_left(self._request_ids, request_id)].tolist()
        return dict(zip(self._score_names, values, strict=True))

    @property
    def _window_rows(self) -> int:
        """Each series is read by its own call. Beyond 8 series, the calls shrink so that a window stays bounded."""
        widest = (layout.window_rows for layout in self.layouts.values())
        return max(1, min(_WINDOW_ROWS, *widest, 8 * WINDOW_BYTES // max(1, self.row_bytes)))


def _lacking(record: RequestRecord, what: str, problem: str, has: Sequence[str]) -> errors.RolltapError:
    others = ", ".join(has[:_NAMES_SHOWN]) or "none"
    return errors.error("NOT_FOUND", f"{what} of request {record.request_id!r} {problem}; it has {others}")
