"""The dashboard and the docs name only what running services expose."""

import json
import re
from pathlib import Path

import promql_parser
import pytest

from rolltap.client import Capture, TelemetryClient
from rolltap.serving.monitoring.config import MonitoringConfig
from tests.serving.monitoring.harness import Scrape, fetch
from tests.support.services import eventually
from tests.web.visitor import visiting

ROOT = Path(__file__).parents[3]
PANELS = json.loads((ROOT / "deploy/grafana/rolltap.json").read_text())["panels"]
TARGETS = [target for panel in PANELS for target in panel.get("targets", ())]
FROM_PROMETHEUS = {"job", "instance"}


@pytest.fixture(scope="module")
def families(services):
    """After one of each kind of call, since a labelled series appears with its first use."""
    [rollout] = services.client.generate([[7, 8]], max_tokens=2, capture=Capture(hooks=["resid_post"], layers=[0]))
    with TelemetryClient(services.telemetry) as store:
        store.read(rollout.request_id, "resid_post", layer=0, wait=60)
    eventually(lambda: Scrape(services.telemetry_metrics)("telemetry_grpc_calls_total", method="Write"))
    fetch(services.router.http, "/v1/models")
    with visiting(services.telemetry, monitoring=MonitoringConfig(0)) as ui:
        ui.page("/")
        scrapes = [Scrape(ui.server.metrics_address)]
    scrapes += map(Scrape, (services.router_metrics, services.worker_metrics, services.telemetry_metrics))
    found = [family for scrape in scrapes for family in scrape.families if family.name.startswith("rolltap_")]
    return [family for family in found if not family.name.endswith("_created") or family.type == "counter"]


def labels_of(node, families, in_rate=False):
    """The labels of an expression's result. Fails on a name that would match nothing."""
    match node:
        case promql_parser.VectorSelector():
            found = [(family.type, each) for family in families for each in family.samples if each.name == node.name]
            assert found, f"no metric {node.name}"
            assert in_rate == (found[0][0] != "gauge"), f"{node.name} is a {found[0][0]}"
            for matcher in node.matchers.matchers:
                if matcher.name not in FROM_PROMETHEUS:
                    assert matcher.value in {each.labels.get(matcher.name) for _, each in found}
            return {*found[0][1].labels, *FROM_PROMETHEUS}
        case promql_parser.MatrixSelector():
            return labels_of(node.vector_selector, families, in_rate=True)
        case promql_parser.AggregateExpr():
            kept = set(node.modifier.labels if node.modifier else ())
            assert kept <= labels_of(node.expr, families)
            return kept
        case promql_parser.BinaryExpr():
            labels = labels_of(node.lhs, families)
            assert labels == labels_of(node.rhs, families)
            return labels
        case promql_parser.Call():
            labels = labels_of(node.args[-1], families)
            assert node.func.name != "histogram_quantile" or "le" in labels
            return labels - {"le"} if node.func.name == "histogram_quantile" else labels
    pytest.fail(f"cannot check {node}")


def test_every_query_and_legend_fits_the_metrics(families):
    assert TARGETS
    for target in TARGETS:
        labels = labels_of(promql_parser.parse(target["expr"].replace("$__rate_interval", "1m")), families)
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == labels, target


@pytest.mark.parametrize(
    "query",
    [
        "rolltap_router_queue_length",
        "sum by (status) (rolltap_router_workers)",
        'rolltap_router_workers{state="up"}',
        "rate(rolltap_router_queued_calls[1m])",
    ],
)
def test_the_check_finds_a_wrong_query(families, query):
    with pytest.raises(AssertionError):
        labels_of(promql_parser.parse(query), families)


def test_the_docs_list_every_metric_with_its_type_and_labels(families):
    page = (ROOT / "docs/operate/monitoring.md").read_text()
    rows = re.findall(r"^\| `(rolltap_\w+)` \| (\w+) \|([^|]*)\|", page, re.M)
    assert {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows} == {
        family.name + "_total" * (family.type == "counter"): (family.type, family.samples[0].labels.keys() - {"le"})
        for family in families
    }
