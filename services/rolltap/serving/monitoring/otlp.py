"""Spans that go to an OTLP receiver. The only module that needs the `traces` extra."""

from collections.abc import Mapping
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from rolltap.serving.monitoring.traces import NO_SPAN, Attributes, Span, Tracer

_PATH = "/v1/traces"
# The timeout of one export, retries included, so that a receiver that is down cannot delay a service's stop.
_EXPORT_SECONDS = 2
_W3C = TraceContextTextMapPropagator()


class OtlpTracer(Tracer):
    """Exports spans through its own provider, and leaves the process's global provider unset."""

    def __init__(self, service: str, endpoint: str, *, starts_traces: bool) -> None:
        """With `starts_traces` false, a call gets a span only if its caller sent a trace context."""
        defaults = Resource.create({"service.name": f"rolltap-{service}", "service.version": version("rolltap")})
        exporter = OTLPSpanExporter(endpoint.rstrip("/").removesuffix(_PATH) + _PATH, timeout=_EXPORT_SECONDS)
        self._provider = TracerProvider(
            resource=defaults.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("rolltap")
        self._starts_traces = starts_traces

    def serve(self, name: str, headers: Mapping[str, str], attributes: Attributes) -> Span:
        parent = _W3C.extract(headers, Context())
        if not (self._starts_traces or trace.get_current_span(parent).get_span_context().is_valid):
            return NO_SPAN
        return _OtlpSpan(self._tracer, self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes))

    def close(self) -> None:
        self._provider.shutdown()


class _OtlpSpan(Span):
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span, Context())
        self.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        self.headers = {}
        _W3C.inject(self.headers, self._context)

    def child(self, name: str, attributes: Attributes, *, remote: bool = False) -> Span:
        kind = trace.SpanKind.CLIENT if remote else trace.SpanKind.INTERNAL
        return _OtlpSpan(self._tracer, self._tracer.start_span(name, self._context, kind, attributes))

    def end(self, attributes: Attributes, error: str | None = None) -> None:
        self._span.set_attributes(attributes)
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()
