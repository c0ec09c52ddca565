"""Python clients for the router and the telemetry service. They need no torch, transformers or ClickHouse."""

from rolltap._wire.chunks import WeightSpan
from rolltap._wire.errors import DeadlineError, InvalidRequestError, NotFoundError, RolltapError, UnavailableError
from rolltap.client._chat import Choice, Reply
from rolltap.client._client import AsyncClient, Client
from rolltap.client._options import Capture, ChatOptions, Options, ScoreOptions
from rolltap.client._rollout import Rollout, SamplingMask
from rolltap.client._telemetry import RequestRecord, TelemetryClient

__all__ = [
    "AsyncClient",
    "Capture",
    "ChatOptions",
    "Choice",
    "Client",
    "DeadlineError",
    "InvalidRequestError",
    "NotFoundError",
    "Options",
    "Reply",
    "RequestRecord",
    "Rollout",
    "RolltapError",
    "SamplingMask",
    "ScoreOptions",
    "TelemetryClient",
    "UnavailableError",
    "WeightSpan",
]
