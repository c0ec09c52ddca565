"""The tracing interface. These classes do nothing; with --otlp-endpoint, their subclasses in otlp.py are used."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import TypeAlias

# Attributes hold ids, names and counts. They never hold a user's text, or an error's message, which may quote it.
Attributes: TypeAlias = Mapping[str, str | int | Sequence[str]]


class Span:
    trace_id = ""
    # W3C's `traceparent` and `tracestate`, for the next hop.
    headers: Mapping[str, str] = {}

    def child(self, name: str, attributes: Attributes, *, remote: bool = False) -> "Span":
        """Starts a child span. Set `remote` if another service does the work."""
        return self

    def end(self, attributes: Attributes, error: str | None = None) -> None:
        """Ends the span. `error` is a status code's name or an error's reason."""


NO_SPAN = Span()
# The span of the gRPC or HTTP call that the current task answers.
call_span: ContextVar[Span] = ContextVar("call_span", default=NO_SPAN)


class Tracer:
    def serve(self, name: str, headers: Mapping[str, str], attributes: Attributes) -> Span:
        """Starts the span of an incoming call, in the trace that its headers name."""
        return NO_SPAN

    def close(self) -> None:
        """Sends the spans that are left."""
