"""The metrics of the telemetry service's writes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rolltap.serving.monitoring.metrics import Metrics
from rolltap.v1.telemetry_pb2 import WriteRequest


class IngestMetrics:
    """Counts acknowledged writes, so a write that is resent and stored twice counts twice."""

    def __init__(self, metrics: Metrics) -> None:
        self._bytes = metrics.counter("ingested_bytes", "Bytes of the writes that were committed.")
        self._records = metrics.counter("ingested_records", "Request records that were committed.")
        self._dropped = metrics.counter("dropped_positions", "Positions whose activations a sender dropped.")
        self._waiting: dict[object, tuple[float, int]] = {}  # each write's arrival and size
        metrics.read_gauge("queued_bytes", "Bytes of the writes that wait for their commit.", self._queued_bytes)
        metrics.read_gauge("ingest_lag_seconds", "The age of the oldest uncommitted write.", self._lag)

    @contextmanager
    def committing(self, request: WriteRequest, size: int) -> Iterator[None]:
        key = object()
        self._waiting[key] = time.monotonic(), size
        try:
            yield
        finally:
            del self._waiting[key]
        self._bytes.inc(size)
        self._records.inc(len(request.records))
        self._dropped.inc(sum(drop.end - drop.start for drop in request.drops))

    def _queued_bytes(self) -> int:
        return sum(size for _, size in list(self._waiting.values()))

    def _lag(self) -> float:
        waiting = list(self._waiting.values())
        return time.monotonic() - min(waiting)[0] if waiting else 0
