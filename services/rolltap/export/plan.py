"""Decides what to export, and proves that it is all there, before any row is read."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NamedTuple

from rolltap._wire import errors, hooks
from rolltap._wire.hooks import Site
from rolltap._wire.tensors import Array
from rolltap.client import NotFoundError, RequestRecord, TelemetryClient
from rolltap.client._windows import ahead, label, patiently, positions, version_spans


@dataclass(frozen=True)
class Selection:
    """Which rows. No hooks means all hooks, and no layers all layers."""

    request_ids: Iterable[str]
    hooks: Sequence[str] = ()
    layers: Sequence[int] = ()
    named: bool = True
    """Whether the user named each request. One that a filter found may lack hooks and layers."""
    skip_shared: bool = False
    skip_incomplete: bool = False
    wait: float = 0
    weight_version: str | None = None
    """Only the rows that these weights made. None means all."""


class Entry(NamedTuple):
    request_id: str
    token_ids: Array
    positions: dict[Site, list[range]]
    other_rows: Counter[str]
    about: dict[str, Any]
    """Its line in the list of requests."""


class Plan:
    """The requests and series to export.

    The entries are kept in the file `spool`, so that memory does not grow with them.
    """

    def __init__(self, store: TelemetryClient, selection: Selection, spool: IO[bytes], checked: Callable[[], None]):
        self._store, self._selection, self._spool = store, selection, spool
        self.requests = 0
        self.without_rows = 0
        self.rows = Counter[Site]()
        self.other_rows = Counter[str]()  # left out, by the weight version that made them
        self.skipped: dict[str, str] = {}
        for request_id, entry in ahead(self._try, selection.request_ids):
            if isinstance(entry, NotFoundError):
                self.skipped[request_id] = str(entry)
            elif entry.positions:
                pickle.dump(entry, spool)
                self.requests += 1
                self.rows.update({site: sum(map(len, ranges)) for site, ranges in entry.positions.items()})
            else:
                self.without_rows += 1
            if isinstance(entry, Entry):
                self.other_rows += entry.other_rows
            checked()
        if not self.rows:
            counts = f"{self.without_rows} have none of the rows asked for, and {len(self.skipped)} are incomplete"
            first = "".join(f"; the first: {why}" for why in list(self.skipped.values())[:1])
            found = f"of the requests, {counts}{first}" if self.without_rows or self.skipped else "no request matches"
            raise errors.error("NOT_FOUND", f"nothing to export: {found}")
        if lacking := self._choose(self.rows)[1]:
            raise errors.error("NOT_FOUND", f"no selected request has {lacking[0]}")

    def entries(self, site: Site | None = None) -> Iterator[Entry]:
        """The requests with rows of this series, or of any."""
        self._spool.seek(0)
        for _ in range(self.requests):
            entry = pickle.load(self._spool)
            if site is None or site in entry.positions:
                yield entry

    def _try(self, request_id: str) -> tuple[str, Entry | NotFoundError]:
        try:
            record = patiently(partial(self._store.request, request_id, wait=self._selection.wait))
            return request_id, self._entry(record)
        except NotFoundError as failure:
            if not self._selection.skip_incomplete:
                raise errors.error("MISSING_ROWS", f"{failure}. --skip-incomplete leaves such requests out") from None
            return request_id, failure

    def _entry(self, record: RequestRecord) -> Entry:
        selection, request_id = self._selection, record.request_id
        sites, lacking = self._choose([Site(*site) for site in record.series])
        if selection.named and (lacking or not sites):
            raise errors.error("NOT_FOUND", f"request {request_id!r} has no {lacking[0] if lacking else 'series'}")
        about = {name: getattr(record, name) for name in ("request_id", "labels", "group_id", "scores")}
        about |= {"edited": bool(record.edits), "prompt_length": len(record.prompt_token_ids)}
        entry = Entry(request_id, record.all_token_ids, {}, Counter(), about)
        for site in sites:
            stored = positions(record, site, selection.skip_shared)
            for version, start, end in version_spans(self._store, request_id, site, stored, selection.wait):
                if selection.weight_version in (None, version):
                    entry.positions.setdefault(site, []).append(range(start, end))
                else:
                    entry.other_rows[version] += end - start
        return entry

    def _choose(self, stored: Iterable[Site]) -> tuple[list[Site], list[str]]:
        """Returns the sites in `stored` that the selection asks for, and the labels of those that it lacks."""
        stored, layers = set(stored), self._selection.layers
        known = {site.hook for site in stored}
        wanted: set[Site] = set()
        for name in self._selection.hooks or known:
            site = hooks.resolve(name, known) or Site(name, None)
            has = {each for each in stored if each.hook == site.hook}
            if site.layer is not None or not has or has == {site}:
                wanted.add(site)
            else:
                wanted.update((Site(site.hook, layer) for layer in layers) if layers else has)
        lacking = sorted(map(label, wanted - stored))
        if not self._selection.hooks:  # with no hook named, a layer is lacking only if no hook has it
            found = {site.layer for site in wanted & stored}
            lacking = [f"layer {layer}" for layer in layers if layer not in found]
        return sorted(wanted & stored, key=order), lacking


def order(site: Site) -> tuple[str, int]:
    return site.hook, -1 if site.layer is None else site.layer
