"""Turns an exception into an HTTP status and an error body, in the shape that a route's clients expect."""

import logging
import math
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeAlias

import grpc
from aiohttp import web

from rolltap._wire.errors import RolltapError, error, is_context_full, to_status
from rolltap.router.fronts.http.bodies import Json, json_response

log = logging.getLogger(__name__)

# Builds the response body for an error and its HTTP status.
ErrorShape: TypeAlias = Callable[[RolltapError, int], Json]

_Code = grpc.StatusCode
_STATUS_BY_CODE = {
    _Code.INVALID_ARGUMENT: 400,
    _Code.UNAUTHENTICATED: 401,
    _Code.PERMISSION_DENIED: 403,
    _Code.NOT_FOUND: 404,
    _Code.FAILED_PRECONDITION: 409,
    _Code.ABORTED: 409,
    _Code.RESOURCE_EXHAUSTED: 429,
    _Code.UNAVAILABLE: 503,
    _Code.DEADLINE_EXCEEDED: 504,
}
_STATUS_BY_REASON = {
    "HISTORY_DIVERGED": 400,
    "FOREIGN_ORIGIN": 403,
    "TOO_LARGE": 413,
    "WORKER_LOST": 502,
    "BAD_WORKER_REPLY": 502,
}
# OpenAI's and Anthropic's SDKs repeat a request that got 409 unless a header forbids it. No repeat cures these.
_FINAL_CONFLICTS = frozenset({"TURN_CUT_OFF", "SESSION_FULL"})
_VLLM_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


def openai_error(failure: RolltapError, status: int) -> Json:
    code = "context_length_exceeded" if is_context_full(failure) else failure.reason
    return _typed_error(failure, status, param=failure.field, code=code)


def sglang_error(failure: RolltapError, status: int) -> Json:
    return _typed_error(failure, status, code=status)


def vllm_error(failure: RolltapError, status: int) -> Json:
    kind = _VLLM_TYPES.get(status) or HTTPStatus(status).phrase
    return {"error": {"message": _message(failure), "type": kind, "param": failure.field, "code": status}}


def plain_error(failure: RolltapError, status: int) -> Json:
    """`{"error": "..."}`, which the clients of Miles's session server and of sgl-router expect."""
    return {"error": _message(failure)}


def explain(raised: Exception) -> tuple[RolltapError, int]:
    """Returns the error to report and its HTTP status. An unexpected exception is logged and reported as INTERNAL."""
    if not isinstance(raised, RolltapError):
        log.error("an HTTP request failed", exc_info=raised)
        raised = error("INTERNAL", f"the request failed with {type(raised).__name__}; see the router's log")
    return raised, _STATUS_BY_REASON.get(raised.reason) or _STATUS_BY_CODE.get(raised.code, 500)


def error_response(failure: RolltapError, status: int, shape: ErrorShape) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if failure.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(failure.retry_after))
    if failure.reason in _FINAL_CONFLICTS:
        headers["X-Should-Retry"] = "false"
    return json_response(shape(failure, status), status, headers)


def _typed_error(failure: RolltapError, status: int, **details: object) -> Json:
    kind = "invalid_request_error" if status < 500 and status != 429 else "server_error"
    return {"error": {"message": _message(failure), "type": kind, **details}}


def _message(failure: RolltapError) -> str:
    """The error's message, truncated to the same length as over gRPC."""
    return str(to_status(failure).message)
