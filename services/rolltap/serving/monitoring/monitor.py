"""One service's metrics and tracer, and the interceptor that counts, traces and logs each gRPC call."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from prometheus_client import Counter

from rolltap._wire.errors import RolltapError
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.monitoring.durations import Durations
from rolltap.serving.monitoring.metrics import Metrics
from rolltap.serving.monitoring.traces import Tracer, call_span
from rolltap.serving.process.siblings import Siblings
from rolltap.serving.process.startup import StartupError
from rolltap.serving.rpc.handlers import Context

log = logging.getLogger(__name__)

# The codes that OpenTelemetry counts as the server's fault.
_FAULTS = ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")
_SMALL_BYTES = 1024


class Monitor(grpc.aio.ServerInterceptor):
    def __init__(self, metrics: Metrics, tracer: Tracer) -> None:
        self.metrics = metrics
        self.tracer = tracer
        self.metrics_address: str | None = None
        self.private_metrics_address: str | None = None  # where the service's first process reads this one's metrics

    # These two are made at the first call, so that the UI, which takes no gRPC calls, does not list them.
    @cached_property
    def _calls(self) -> Counter:
        return self.metrics.counter("grpc_calls", "gRPC calls that have ended.", "method", "code")

    @cached_property
    def _seconds(self) -> Durations:
        return self.metrics.seconds("grpc_call", "The duration of gRPC calls.", "method")

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        # Only methods that exist become labels. Health and reflection are left out.
        if handler is None or not details.method.startswith("/rolltap."):
            return handler
        shape = "_".join(
            "stream" if each else "unary" for each in (handler.request_streaming, handler.response_streaming)
        )

        async def watched(request: Any, context: Context) -> Any:
            return await self.watch(details.method[1:], getattr(handler, shape), request, context)

        return handler._replace(**{shape: watched})

    async def watch(self, name: str, run: Callable[..., Awaitable[Any]], request: Any, context: Context) -> Any:
        service, _, method = name.partition("/")
        headers = {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
        span = self.tracer.serve(name, headers, {"rpc.system": "grpc", "rpc.service": service, "rpc.method": method})
        call_span.set(span)  # each call has a task of its own
        began, code, stopping = time.monotonic(), grpc.StatusCode.UNKNOWN, False
        try:
            reply = await run(request, context)
            code = context.code() or grpc.StatusCode.OK
            return reply
        except (Exception, asyncio.CancelledError) as failure:
            code = context.code() or (code if isinstance(failure, Exception) else grpc.StatusCode.CANCELLED)
            cause = failure.__context__  # what the method raised, if this is gRPC's abort
            stopping = isinstance(cause, RolltapError) and cause.reason == "STOPPING"
            raise
        finally:
            self._calls.labels(method, code.name).inc()
            self._seconds.labels(method).observe(time.monotonic() - began)
            span.end({"rpc.grpc.status_code": code.value[0]}, code.name if code.name in _FAULTS else None)
            if code.name not in ("OK", "CANCELLED"):
                fields = {"method": method, "code": code.name, "trace_id": span.trace_id}
                fields["request_id"] = _request_id(name, request)
                level = logging.WARNING if code.name in _FAULTS and not stopping else logging.INFO
                log.log(level, "%s ended with %s", method, code.name, extra=fields)


def _request_id(rpc: str, request: object) -> str:
    """The request id in a small request, or "" if it has none."""
    if not isinstance(request, bytes) or len(request) > _SMALL_BYTES:
        return ""
    message = GetMessageClass(descriptor_pool.Default().FindMethodByName(rpc.replace("/", ".")).input_type)
    try:
        return getattr(message.FromString(request), "request_id", "")
    except DecodeError:
        return ""


@asynccontextmanager
async def monitoring(
    service: str, host: str, config: MonitoringConfig, siblings: Siblings | None = None
) -> AsyncIterator[Monitor]:
    """Starts a service's metrics and tracer. Enter it first, so that they outlast the rest of the service."""
    async with AsyncExitStack() as stack:
        monitor = Monitor(Metrics(service), _tracer(service, config.otlp_endpoint))
        stack.push_async_callback(asyncio.to_thread, monitor.tracer.close)
        if config.metrics_port is not None and siblings and not siblings.is_first:
            monitor.private_metrics_address = await stack.enter_async_context(monitor.metrics.listen("127.0.0.1", 0))
        elif config.metrics_port is not None:
            listening = monitor.metrics.listen(host, config.metrics_port, siblings.metrics if siblings else None)
            monitor.metrics_address = await stack.enter_async_context(listening)
            log.info("metrics are at http://%s/metrics", monitor.metrics_address)
        yield monitor


def _tracer(service: str, endpoint: str | None) -> Tracer:
    if not endpoint:
        return Tracer()
    try:
        from rolltap.serving.monitoring.otlp import OtlpTracer
    except ImportError:
        raise StartupError(
            "--otlp-endpoint needs the 'traces' extra: run pip install '.[traces]' in a rolltap checkout"
        ) from None
    # Only the router starts traces. Otherwise each worker check and telemetry write would start its own.
    return OtlpTracer(service, endpoint, starts_traces=service == "router")
