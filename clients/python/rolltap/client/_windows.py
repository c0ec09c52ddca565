"""Reads series a window at a time, a few calls ahead. `rolltap export` and `rolltap.data` share this."""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rolltap._wire import errors, hooks
from rolltap._wire.channels import MIB
from rolltap._wire.hooks import Site
from rolltap._wire.tensors import Array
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

    def part(self, start: int, end: int | None = None) -> "Rows":
        return Rows(self.request_id, self.start + start, self.token_ids[start:end], self.values[start:end])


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


def refuse_attention(site: Site) -> errors.RolltapError:
    why = "is attention, whose rows differ in length and cannot be read in windows"
    return errors.unsupported("hook", f"{site.hook!r} {why}: name other hooks, and read it with TelemetryClient.read")


def read_layout(store: TelemetryClient, request_id: str, site: Site, position: int, wait: float) -> Layout:
    if site.hook in hooks.ATTENTION:
        raise refuse_attention(site)
    row = patiently(partial(store.read, request_id, *site, start=position, end=position, wait=wait))
    if len(row):  # [heads, 0, 0], under a name of another producer's
        raise refuse_attention(site)
    return Layout(row.dtype, row.shape[1:])


def read_rows(
    store: TelemetryClient, site: Site, layout: Layout, request_id: str, window: range, token_ids: Array, wait: float
) -> Rows:
    """`token_ids` are those of the whole request."""
    values = patiently(partial(store.read, request_id, *site, start=window.start, end=window.stop, wait=wait))
    if (found := Layout(values.dtype, values.shape[1:])) != layout:
        problem = f"{label(site)} is {found} in request {request_id!r}, but {layout} in others"
        raise errors.invalid("requests", f"{problem}: select them separately")
    return Rows(request_id, window.start, token_ids[window.start : window.stop], values)


def patiently(call: Callable[[], R]) -> R:
    """Repeats a call for as long as the service asks for that, up to RETRY_SECONDS."""
    deadline = time.monotonic() + RETRY_SECONDS
    while True:
        try:
            return call()
        except errors.UnavailableError as failure:
            if failure.retry_after is None or time.monotonic() + failure.retry_after > deadline:
                raise
            time.sleep(failure.retry_after * random.uniform(1, 1.5))


def ahead(call: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """`map`, with CALLS_IN_FLIGHT calls under way. `Executor.map` would start them all, and hold every result."""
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
