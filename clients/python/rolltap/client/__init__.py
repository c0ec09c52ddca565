"""Python clients for the router and the telemetry service. They need no torch, transformers or ClickHouse."""

from rolltap._wire.errors import (
    ConflictError,
    DeadlineError,
    InvalidRequestError,
    NotFoundError,
    PermissionDeniedError,
    RolltapError,
    UnauthenticatedError,
    UnavailableError,
)
from rolltap._wire.stamps import WeightSpan
from rolltap._wire.tls import Tls
from rolltap.client._adapters import AdapterStatus, AdapterWeights
from rolltap.client._batch import Batch, pad_samples
from rolltap.client._broadcast import Broadcast
from rolltap.client._capture import Capture
from rolltap.client._chat import Choice, Reply
from rolltap.client._client import AsyncClient, Client
from rolltap.client._edits import Ablate, Steer
from rolltap.client._fleet import ModelStatus, UpdateResults, WorkerResult, WorkerStatus
from rolltap.client._listing import RequestSummary
from rolltap.client._options import ChatOptions, Options, ScoreOptions, SessionOptions
from rolltap.client._readouts import Readout
from rolltap.client._records import ReadoutSummary, RequestRecord
from rolltap.client._rollout import Rollout, SamplingMask
from rolltap.client._samples import Sample, Turn
from rolltap.client._session import AsyncSession, Session, SessionInfo
from rolltap.client._sql import QueryResult
from rolltap.client._telemetry import TelemetryClient
from rolltap.client._weights import WeightCheck

__all__ = [
    "Ablate",
    "AdapterStatus",
    "AdapterWeights",
    "AsyncClient",
    "AsyncSession",
    "Batch",
    "Broadcast",
    "Capture",
    "ChatOptions",
    "Choice",
    "Client",
    "ConflictError",
    "DeadlineError",
    "InvalidRequestError",
    "ModelStatus",
    "NotFoundError",
    "Options",
    "PermissionDeniedError",
    "QueryResult",
    "Readout",
    "ReadoutSummary",
    "Reply",
    "RequestRecord",
    "RequestSummary",
    "Rollout",
    "RolltapError",
    "Sample",
    "SamplingMask",
    "ScoreOptions",
    "Session",
    "SessionInfo",
    "SessionOptions",
    "Steer",
    "TelemetryClient",
    "Tls",
    "Turn",
    "UnauthenticatedError",
    "UnavailableError",
    "UpdateResults",
    "WeightCheck",
    "WeightSpan",
    "WorkerResult",
    "WorkerStatus",
    "pad_samples",
]
