"""One service's Prometheus metrics, and the port that serves them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rolltap._wire.sender import Sender
from rolltap.serving.monitoring.durations import Durations
from rolltap.serving.monitoring.families import merge_families
from rolltap.serving.monitoring.sibling_metrics import SiblingMetrics
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.serving.process.startup import check_port, join_address


class Metrics:
    """Registers one service's metrics. Names get the prefix `rolltap_SERVICE_`, and counters the suffix `_total`.

    A hot path should add to a plain integer, and register a `read` function that returns it at each scrape. Those
    functions run on the scrape's thread, so they must copy a collection before they loop over it.
    """

    def __init__(self, service: str, *, whole: bool = True) -> None:
        self.registry = CollectorRegistry()
        self._service = service
        self._prefix = f"rolltap_{service}_"
        self._parts = _Parts()
        if whole:
            ProcessCollector(registry=self.registry)
            self.registry.register(self._parts)

    @contextmanager
    def part(self, **labels: str) -> Iterator["Metrics"]:
        """Yields metrics whose series all get these labels, and go when the block ends. Parts may share names."""
        part = Metrics(self._service, whole=False)
        self._parts.labels[part.registry] = labels
        try:
            yield part
        finally:
            del self._parts.labels[part.registry]

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(self._prefix + name, meaning, labels, registry=self.registry)

    def seconds(self, name: str, meaning: str, *labels: str) -> Durations:
        self.registry.register(durations := Durations(f"{self._prefix}{name}_seconds", meaning, labels))
        return durations

    def read_counter(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self.registry.register(_Read(CounterMetricFamily, self._prefix + name, meaning, (), lambda: {(): read()}))

    def read_gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self.registry.register(_Read(GaugeMetricFamily, self._prefix + name, meaning, (), lambda: {(): read()}))

    def read_gauges(self, name: str, meaning: str, label: str, read: Callable[[], Mapping[str, float]]) -> None:
        def series() -> dict[tuple[str, ...], float]:
            return {(key,): value for key, value in read().items()}

        self.registry.register(_Read(GaugeMetricFamily, self._prefix + name, meaning, (label,), series))

    def read_sender(self, sender: Sender) -> None:
        def lag() -> float:
            oldest = sender.oldest_unacknowledged
            return 0 if oldest is None else time.monotonic() - oldest

        self.read_gauge("unstored_bytes", "Telemetry that is not acknowledged.", lambda: sender.unacknowledged_bytes)
        self.read_gauge("unstored_seconds", "The age of the oldest unacknowledged telemetry.", lag)

    def read_budget(self, budget: MemoryBudget) -> None:
        self.read_gauge(
            "memory_usage_ratio", "The share of the memory budget in use.", lambda: budget.used / budget.limit
        )
        self.read_gauge("memory_waiting_calls", "Calls that wait for memory.", lambda: budget.waiting)
        self.read_counter("memory_refusals", "Calls refused or dropped for lack of memory.", lambda: budget.refusals)

    @asynccontextmanager
    async def listen(self, host: str, port: int, others: Mapping[int, str] | None = None) -> AsyncIterator[str]:
        """Serves the metrics and yields the address. A thread serves them, so a busy event loop delays no scrape.

        `others` has the addresses of the service's other processes, whose metrics are then served too.
        """
        registry = self.registry
        if others is not None:
            (registry := CollectorRegistry()).register(SiblingMetrics(self.registry, others))
        check_port(host, port, "--metrics-port")
        server, _ = start_http_server(port, host, registry)
        try:
            yield join_address(host, server.server_port)
        finally:
            await asyncio.to_thread(server.shutdown)
            server.server_close()


class _Parts(Collector):
    def __init__(self) -> None:
        self.labels: dict[CollectorRegistry, Mapping[str, str]] = {}

    def collect(self) -> Iterator[Metric]:
        return merge_families((registry.collect(), labels) for registry, labels in self.labels.copy().items())


@dataclass(frozen=True, eq=False)
class _Read(Collector):
    kind: type[CounterMetricFamily] | type[GaugeMetricFamily]
    name: str
    meaning: str
    labels: Sequence[str]
    read: Callable[[], Mapping[tuple[str, ...], float]]

    def collect(self) -> Iterator[Metric]:
        family = self.kind(self.name, self.meaning, labels=self.labels)
        for labels, value in self.read().items():
            family.add_metric(labels, value)
        yield family
