"""Merges Prometheus metric families from several sources."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client.core import Metric


def merge_families(sources: Iterable[tuple[Iterable[Metric], Mapping[str, str]]]) -> Iterator[Metric]:
    """Each source comes with the labels to add to its series. Families of one name become one family."""
    merged: dict[str, Metric] = {}
    for families, labels in sources:
        for own in families:
            family = merged.setdefault(own.name, Metric(own.name, own.documentation, own.type))
            family.samples += (sample._replace(labels={**sample.labels, **labels}) for sample in own.samples)
    return iter(merged.values())
