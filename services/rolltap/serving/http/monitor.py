"""Records each HTTP request in the metrics, the log and the trace."""

import asyncio
import logging
import time

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rolltap.serving.monitoring.monitor import Monitor
from rolltap.serving.monitoring.traces import call_span

log = logging.getLogger(__name__)

_CALLER_LEFT = 499  # nginx's status for a client that closed the connection


def watching(monitor: Monitor) -> Middleware:
    requests = monitor.metrics.counter("http_requests", "HTTP requests that have ended.", "method", "route", "code")
    seconds = monitor.metrics.seconds("http_request", "How long they took.", "method", "route")

    @web.middleware
    async def watch(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Both labels come from the matched route, so that a caller cannot create new label values.
        matched = request.match_info.route
        method, route = matched.method, matched.resource.canonical if matched.resource else "unmatched"
        if route.endswith("/health"):
            return await handler(request)
        attributes = {"http.request.method": method, "http.route": route}
        span = monitor.tracer.serve(f"{method} {route}", request.headers, attributes)
        call_span.set(span)
        began, code = time.monotonic(), 500
        try:
            response = await handler(request)
            code = response.status
            return response
        except asyncio.CancelledError:
            code = _CALLER_LEFT
            raise
        finally:
            requests.labels(method, route, code).inc()
            seconds.labels(method, route).observe(time.monotonic() - began)
            span.end({"http.response.status_code": code}, str(code) if code >= 500 else None)
            if code >= 400 and code != _CALLER_LEFT:
                fields = {"method": method, "route": route, "code": str(code), "trace_id": span.trace_id}
                level = logging.WARNING if code >= 500 else logging.INFO
                log.log(level, "%s %s ended with %d", method, route, code, extra=fields)

    return watch
