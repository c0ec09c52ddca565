"""Serves the metrics of all a service's processes on one port, each with the label `process`."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from rolltap.serving.monitoring.families import merge_families

log = logging.getLogger(__name__)

_SCRAPE_SECONDS = 2


class SiblingMetrics(Collector):
    def __init__(self, own: CollectorRegistry, addresses: Mapping[int, str]) -> None:
        self._own = own
        self._addresses = addresses

    def collect(self) -> Iterator[Metric]:
        others = [(_scrape(address), {"process": str(index)}) for index, address in dict(self._addresses).items()]
        return merge_families([(self._own.collect(), {"process": "0"}), *others])


def _scrape(address: str) -> Iterable[Metric]:
    try:
        with closing(HTTPConnection(address, timeout=_SCRAPE_SECONDS)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
    except (OSError, HTTPException) as failure:
        log.warning("cannot read the metrics of the process at %s: %s", address, failure)
        return ()
    # The text format turns each counter's time of creation into a family, which would clash with the first process's.
    return [family for family in families if not (family.type == "gauge" and family.name.endswith("_created"))]
