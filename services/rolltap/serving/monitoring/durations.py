"""A histogram for hot paths. prometheus_client's takes two locks and a Python loop for each observation."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

# From the time of one decode step to that of a long rollout.
_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, float("inf"))


class Series:
    """One thread at a time may observe."""

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * len(_BOUNDS)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds


class Durations(Collector):
    def __init__(self, name: str, meaning: str, labels: Sequence[str]) -> None:
        self._description = name, meaning
        self._labels = labels
        self._series: dict[tuple[str, ...], Series] = {}

    def labels(self, *values: str) -> Series:
        return self._series.get(values) or self._series.setdefault(values, Series())

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(*self._description, labels=self._labels)
        for values, series in self._series.copy().items():
            buckets = zip(map(floatToGoString, _BOUNDS), accumulate(series.counts[:]), strict=True)
            family.add_metric(values, list(buckets), series.total)
        yield family
