"""Spans, as the services see them. These classes do nothing; with --otlp-endpoint, those in otlp.py take over."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import TypeAlias

# Ids, names and counts. Never a user's text, nor an error's message, which may quote it.
Attributes: TypeAlias = Mapping[str, str | int | Sequence[str]]


class Span:
    trace_id = ""
    # W3C's `traceparent` and `tracestate`, for the next hop.
    headers: Mapping[str, str] = {}

    def child(self, name: str, attributes: Attributes, *, remote: bool = False) -> "Span":
        """`remote` if another service does the work."""
        return self

    def end(self, attributes: Attributes, error: str | None = None) -> None:
        """`error` is a code or a reason."""


NO_SPAN = Span()
# That of the gRPC or HTTP call that this task answers.
call_span: ContextVar[Span] = ContextVar("call_span", default=NO_SPAN)


class Tracer:
    def serve(self, name: str, headers: Mapping[str, str], attributes: Attributes) -> Span:
        """The span of work that a caller asked for with these headers."""
        return NO_SPAN

    def close(self) -> None:
        """Sends the spans that are left."""
