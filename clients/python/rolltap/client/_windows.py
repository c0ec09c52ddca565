"""Reads series a window at a time, a few calls ahead. `rolltap export` and `rolltap.data` share this."""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rolltap._wire import errors, hooks
from rolltap._wire.channels import MIB
from rolltap._wire.hooks import Site
from rolltap._wire.stamps import WeightSpan, span_stamp
from rolltap._wire.tensors import Array
from rolltap.client._ranges import cut
from rolltap.client._records import RequestRecord
from rolltap.client._telemetry import TelemetryClient

T = TypeVar("T")
R = TypeVar("R")

WINDOW_BYTES = 2 * MIB
WINDOW_ROWS = 16_384
CALLS_IN_FLIGHT = 4
RETRY_SECONDS = 60


class Layout(NamedTuple):
    """The dtype and shape of one row."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    @property
    def window_rows(self) -> int:
        return max(1, min(WINDOW_ROWS, WINDOW_BYTES // max(1, self.nbytes)))


class Rows(NamedTuple):
    """Consecutive positions of one request."""

    request_id: str
    start: int
    token_ids: Array
    values: Array
    stamps: Array  # of strings: which weights made each row

    def part(self, start: int, end: int | None = None) -> "Rows":
        columns = self.token_ids, self.values, self.stamps
        return Rows(self.request_id, self.start + start, *(column[start:end] for column in columns))


def label(site: Site) -> str:
    return repr(site.hook) + ("" if site.layer is None else f" layer {site.layer}")


def positions(record: RequestRecord, site: Site, skip_shared: bool) -> list[range]:
    """A series' positions, in order. No range is empty."""
    whole = record.series[site]
    kept, start = [], whole.start
    for shared in sorted(record.shared[site] if skip_shared else (), key=lambda shared: shared.start):
        kept.append(range(start, min(shared.start, whole.stop)))
        start = max(start, shared.stop)
    return [each for each in (*kept, range(start, whole.stop)) if each]


def version_spans(
    store: TelemetryClient, request_id: str, site: Site, ranges: Iterable[range], wait: float
) -> Iterator[WeightSpan]:
    """Returns the weight versions of the rows in `ranges`. It fails where a read would, but fetches no rows."""
    for window in cut(ranges, WINDOW_ROWS):  # to stay under the service's limit on stored rows
        if site.hook in hooks.ATTENTION:
            raise refuse_attention(site)
        start, end = window.start, window.stop
        yield from patiently(partial(store.weight_versions, request_id, *site, start=start, end=end, wait=wait))


def refuse_attention(site: Site) -> errors.RolltapError:
    why = "is attention, whose rows differ in length and cannot be read in windows"
    return errors.unsupported("hook", f"{site.hook!r} {why}: name other hooks, and read it with TelemetryClient.read")


def read_layout(store: TelemetryClient, request_id: str, site: Site, position: int, wait: float) -> Layout:
    if site.hook in hooks.ATTENTION:
        raise refuse_attention(site)
    row = patiently(partial(store.read, request_id, *site, start=position, end=position, wait=wait))
    if len(row):  # attention under another producer's name, whose empty window is [heads, 0, 0]
        raise refuse_attention(site)
    return Layout(row.dtype, row.shape[1:])


def read_rows(
    store: TelemetryClient, site: Site, layout: Layout, request_id: str, window: range, token_ids: Array, wait: float
) -> Rows:
    """Reads one window's rows. `token_ids` are those of the whole request."""
    start, end = window.start, window.stop
    values, spans = patiently(partial(store.read_with_versions, request_id, *site, start=start, end=end, wait=wait))
    if (found := Layout(values.dtype, values.shape[1:])) != layout:
        problem = f"{label(site)} is {found} in request {request_id!r}, but {layout} in others"
        raise errors.invalid("requests", f"{problem}: select them separately")
    stamps = np.array([span_stamp(span) for span in spans], object).repeat([span.end - span.start for span in spans])
    return Rows(request_id, start, token_ids[start:end], values, stamps)


def patiently(call: Callable[[], R]) -> R:
    """Retries a call while the service's errors give a retry delay, for up to RETRY_SECONDS."""
    deadline = time.monotonic() + RETRY_SECONDS
    while True:
        try:
            return call()
        except errors.UnavailableError as failure:
            if failure.retry_after is None or time.monotonic() + failure.retry_after > deadline:
                raise
            time.sleep(failure.retry_after * random.uniform(1, 1.5))


def ahead(call: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `map`, with CALLS_IN_FLIGHT calls under way. `Executor.map` would start every call and hold every result."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(CALLS_IN_FLIGHT)
    try:
        for item in items:
            pending.append(pool.submit(call, item))
            if len(pending) == CALLS_IN_FLIGHT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
