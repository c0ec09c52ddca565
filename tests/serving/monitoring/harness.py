"""What Prometheus, an OTLP collector and an HTTP client would do."""

import http.client
import json
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.services import eventually


def fetch(address, path, body=None, headers=None, method=None):
    with closing(http.client.HTTPConnection(address)) as connection:
        data = None if body is None else json.dumps(body)
        connection.request(method or ("POST" if data else "GET"), path, data, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


class Scrape:
    def __init__(self, address):
        self.address = address
        status, self.text = fetch(address, "/metrics")
        assert status == 200
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series of rolltap_NAME that have these labels."""
        named = (sample for sample in self.samples if sample.name == f"rolltap_{name}")
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def growth(self, name, **labels):
        return Scrape(self.address)(name, **labels) - self(name, **labels)


class Collector:
    def __init__(self):
        self.spans, self.bodies = [], []

    @asynccontextmanager
    async def listening(self):
        app = web.Application()
        app.router.add_post("/v1/traces", self._export)
        runner = web.AppRunner(app, shutdown_timeout=0.05)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    def trace(self, trace_id, count):
        """Waits for that many spans, and gives them in the order that they began."""
        eventually(lambda: sum(span.trace == trace_id for span in self.spans) >= count)
        return sorted((span for span in self.spans if span.trace == trace_id), key=lambda span: span.start)

    async def _export(self, request):
        self.bodies.append(body := await request.read())
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.spans += [
                SimpleNamespace(
                    service=_attributes(resource.resource)["service.name"],
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    start=span.start_time_unix_nano,
                    failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    attributes=_attributes(span),
                )
                for scope in resource.scope_spans
                for span in scope.spans
            ]
        return web.Response(content_type="application/x-protobuf")


def _attributes(holder):
    return {pair.key: _value(pair.value) for pair in holder.attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return [*map(_value, value.array_value.values)] if kind == "array_value" else getattr(value, kind)
