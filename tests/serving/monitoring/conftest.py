import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from rolltap.cli.children import Child
from rolltap.client import Client
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.router.conftest import canned, connect, stack  # noqa: F401
from tests.serving.monitoring.harness import Collector
from tests.support.canned import router
from tests.support.services import in_process
from tests.support.templates import template_path


@pytest.fixture(scope="package")
def collector():
    with pytest.MonkeyPatch.context() as patch, in_process(Collector().listening()) as collector:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        yield collector


@pytest.fixture(scope="package")
def services(tiny_llama, collector, tmp_path_factory):
    """A router, a worker and a telemetry process, with the addresses of their metrics."""
    folder, watched = tmp_path_factory.mktemp("watched"), MonitoringConfig(0, otlp_endpoint=collector.url)
    log = folder / "telemetry.log"
    with ExitStack() as running:
        flags = ["--port", 0, "--data-dir", folder, "--metrics-port", 0, "--log-format", "json"]
        child = Child(
            "telemetry", [*flags, "--otlp-endpoint", collector.url], stderr=running.enter_context(log.open("w"))
        )
        running.callback(child.stop)
        telemetry = child.wait_until_ready()
        announced = json.loads(log.read_text().splitlines()[0])["message"]
        config = WorkerConfig(tiny_llama, port=0, device="cpu", kv_cache_mb=1, telemetry=telemetry, monitoring=watched)
        worker = running.enter_context(in_process(serve(config)))
        settings = {"telemetry": telemetry, "http_port": 0, "chat_template": template_path("qwen3")}
        address = running.enter_context(router(f"grpc://{worker.address}", monitoring=watched, **settings))
        yield SimpleNamespace(
            client=running.enter_context(Client(address)),
            router=address,
            telemetry=telemetry,
            telemetry_log=log,
            router_metrics=address.metrics,
            worker_metrics=worker.metrics_address,
            telemetry_metrics=announced.split("/")[2],
        )
