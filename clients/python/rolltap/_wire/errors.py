"""The exception tree, the error table, and an error's form on the wire."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from rolltap.v1 import errors_pb2

DOMAIN = "rolltap"
STATUS_TRAILER = "grpc-status-details-bin"

# Limits in bytes of UTF-8, which keep the trailers under 4 KiB. An error's message is sent twice, once percent-encoded
# at up to three times its size.
_MESSAGE_BYTES = 600
_DETAIL_BYTES = 160

_Code = grpc.StatusCode

# Every reason in errors.proto, with its status code.
CODES: Mapping[str, grpc.StatusCode] = {
    "INVALID_FIELD": _Code.INVALID_ARGUMENT,
    "UNKNOWN_FIELD": _Code.INVALID_ARGUMENT,
    "UNSUPPORTED_FIELD": _Code.INVALID_ARGUMENT,
    "NOT_FOUND": _Code.NOT_FOUND,
    "MISSING_ROWS": _Code.NOT_FOUND,
    "CORRUPT_ROWS": _Code.DATA_LOSS,
    "NO_WORKER": _Code.UNAVAILABLE,
    "WORKER_LOST": _Code.UNAVAILABLE,
    "BAD_WORKER_REPLY": _Code.INTERNAL,
    "OVERLOADED": _Code.RESOURCE_EXHAUSTED,
    "SLOW_READER": _Code.RESOURCE_EXHAUSTED,
    "STORE_UNAVAILABLE": _Code.UNAVAILABLE,
    "DEADLINE_EXCEEDED": _Code.DEADLINE_EXCEEDED,
    "INTERNAL": _Code.INTERNAL,
    "TURN_CUT_OFF": _Code.FAILED_PRECONDITION,
    "HISTORY_DIVERGED": _Code.FAILED_PRECONDITION,
    "SESSION_FULL": _Code.FAILED_PRECONDITION,
    "DUPLICATE_CALL": _Code.ABORTED,
    "UPDATE_UNDER_WAY": _Code.FAILED_PRECONDITION,
    "WORKER_FAILED": _Code.INTERNAL,
    "OTHER_WEIGHTS": _Code.FAILED_PRECONDITION,
    "STOPPING": _Code.UNAVAILABLE,
    "QUERY_LIMIT": _Code.INVALID_ARGUMENT,
    "UNAUTHENTICATED": _Code.UNAUTHENTICATED,
    "PERMISSION_DENIED": _Code.PERMISSION_DENIED,
    "ROLLOUT_ABORTED": _Code.UNAVAILABLE,
    "OTHER_TOKENIZER": _Code.FAILED_PRECONDITION,
    "WEIGHT_CHECK_FAILED": _Code.FAILED_PRECONDITION,
    "PAUSE_INTERRUPTED": _Code.FAILED_PRECONDITION,
}


class RolltapError(Exception):
    """A call failed. Picklable, so it crosses Ray and multiprocessing whole.

    Attributes:
        code: The gRPC status code.
        reason: A stable name from errors.proto. If the error came from gRPC itself, the code's name.
        field: The path of the request field at fault, if there is one.
        retry_after: Seconds after which the same call may succeed, if the server said so.
        metadata: Details that depend on the reason.
    """

    def __init__(
        self,
        message: str,
        code: grpc.StatusCode = _Code.UNKNOWN,
        reason: str = "UNKNOWN",
        field: str | None = None,
        retry_after: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason
        self.field = field
        self.retry_after = retry_after
        self.metadata = dict(metadata or {})


class InvalidRequestError(RolltapError):
    """The request was refused before any work began. Sending it again will not help."""


class NotFoundError(RolltapError):
    """What the call names is not there, or not all of it."""


class ConflictError(RolltapError):
    """The request does not fit the session or the fleet as it stands."""


class UnavailableError(RolltapError):
    """The service is down or full. The same call may succeed later."""


class DeadlineError(RolltapError):
    """The call's timeout passed."""


class UnauthenticatedError(RolltapError):
    """The call had no token, or not one of the service's."""


class PermissionDeniedError(RolltapError):
    """The call needs the admin token."""


ACCESS_ERRORS = (UnauthenticatedError, PermissionDeniedError)

_CLASSES: Mapping[grpc.StatusCode, type[RolltapError]] = {
    _Code.INVALID_ARGUMENT: InvalidRequestError,
    _Code.NOT_FOUND: NotFoundError,
    _Code.FAILED_PRECONDITION: ConflictError,
    _Code.ABORTED: UnavailableError,
    _Code.UNAVAILABLE: UnavailableError,
    _Code.RESOURCE_EXHAUSTED: UnavailableError,
    _Code.DEADLINE_EXCEEDED: DeadlineError,
    _Code.UNAUTHENTICATED: UnauthenticatedError,
    _Code.PERMISSION_DENIED: PermissionDeniedError,
}


def error(
    reason: str, message: str, *, field: str | None = None, retry_after: float | None = None, **metadata: object
) -> RolltapError:
    """Makes the exception for a reason in `CODES`."""
    code = CODES[reason]
    details = {key: str(value) for key, value in metadata.items()}
    return _CLASSES.get(code, RolltapError)(message, code, reason, field, retry_after, details)


def invalid(field: str, problem: str) -> RolltapError:
    return error("INVALID_FIELD", f"{field}: {problem}", field=field)


def unsupported(field: str, problem: str) -> RolltapError:
    return error("UNSUPPORTED_FIELD", f"{field}: {problem}", field=field)


def context_full(field: str, problem: str, context_length: int, tokens: int | None = None) -> RolltapError:
    """The error for input that the context cannot hold. `tokens` is None if it was refused before they were counted.

    Agents look for these words, which are OpenAI's, before they compact their history.
    """
    message = f"{field}: This model's maximum context length is {context_length} tokens, and {problem}"
    counted = {} if tokens is None else {"tokens": tokens}
    return error("INVALID_FIELD", message, field=field, retry_after=None, context_length=context_length, **counted)


def is_context_full(failure: RolltapError) -> bool:
    return "context_length" in failure.metadata


@contextmanager
def converting(field: str) -> Iterator[None]:
    """Turns an error that protobuf or json raises about a value into INVALID_FIELD for `field`."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, RecursionError) as failure:
        raise invalid(field, str(failure)) from None


def to_status(failure: RolltapError) -> status_pb2.Status:
    details = [
        error_details_pb2.ErrorInfo(
            domain=DOMAIN,
            reason=failure.reason,
            metadata={key: _clip(value, _DETAIL_BYTES) for key, value in failure.metadata.items()},
        )
    ]
    if failure.field is not None:
        violation = {"field": _clip(failure.field, _DETAIL_BYTES)}
        details.append(error_details_pb2.BadRequest(field_violations=[violation]))
    if failure.retry_after is not None:
        details.append(error_details_pb2.RetryInfo())
        details[-1].retry_delay.FromMilliseconds(round(failure.retry_after * 1000))
    status = status_pb2.Status(code=failure.code.value[0], message=_clip(str(failure), _MESSAGE_BYTES))
    for detail in details:
        status.details.add().Pack(detail)
    return status


def from_rpc(failure: Any, address: str) -> RolltapError:
    """Reads a `grpc.RpcError`, blocking or asyncio, from a call to `address`."""
    code, trailers = failure.code(), failure.trailing_metadata() or ()
    status = status_pb2.Status.FromString(next((value for key, value in trailers if key == STATUS_TRAILER), b""))
    return _read_details(status, code, failure.details(), f"{address}: {code.name}: ")


def from_status(data: bytes) -> RolltapError:
    """Reads a serialized google.rpc.Status."""
    status = status_pb2.Status.FromString(data)
    return _read_details(status, next(code for code in _Code if code.value[0] == status.code), status.message)


def _read_details(status: status_pb2.Status, code: grpc.StatusCode, message: str, prefix: str = "") -> RolltapError:
    """`prefix` goes before a message that is not rolltap's own."""
    info, bad, retry = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest(), error_details_pb2.RetryInfo()
    for detail in status.details:
        for kind in (info, bad, retry):
            detail.Unpack(kind)
    return _CLASSES.get(code, RolltapError)(
        message if info.reason else f"{prefix}{message}",
        code,
        info.reason or code.name,
        bad.field_violations[0].field if bad.field_violations else None,
        retry.retry_delay.ToMilliseconds() / 1000 if retry.HasField("retry_delay") else None,
        info.metadata,
    )


def to_message(failure: RolltapError) -> errors_pb2.Error:
    return errors_pb2.Error(
        reason=f"ERROR_REASON_{failure.reason}",
        message=_clip(str(failure), _MESSAGE_BYTES),
        field=_clip(failure.field or "", _DETAIL_BYTES),
    )


def from_message(message: errors_pb2.Error, **metadata: object) -> RolltapError:
    known = errors_pb2.ErrorReason.DESCRIPTOR.values_by_number.get(message.reason)
    reason = known.name.removeprefix("ERROR_REASON_") if known and message.reason else "INTERNAL"
    return error(reason, message.message, field=message.field or None, retry_after=None, **metadata)


def _clip(text: str, limit: int) -> str:
    data = text.encode(errors="replace")
    return data.decode() if len(data) <= limit else data[: limit - 3].decode(errors="ignore") + "..."
