from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ErrorReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ERROR_REASON_UNSPECIFIED: _ClassVar[ErrorReason]
    ERROR_REASON_INVALID_FIELD: _ClassVar[ErrorReason]
    ERROR_REASON_UNKNOWN_FIELD: _ClassVar[ErrorReason]
    ERROR_REASON_UNSUPPORTED_FIELD: _ClassVar[ErrorReason]
    ERROR_REASON_NOT_FOUND: _ClassVar[ErrorReason]
    ERROR_REASON_MISSING_ROWS: _ClassVar[ErrorReason]
    ERROR_REASON_CORRUPT_ROWS: _ClassVar[ErrorReason]
    ERROR_REASON_NO_WORKER: _ClassVar[ErrorReason]
    ERROR_REASON_WORKER_LOST: _ClassVar[ErrorReason]
    ERROR_REASON_BAD_WORKER_REPLY: _ClassVar[ErrorReason]
    ERROR_REASON_OVERLOADED: _ClassVar[ErrorReason]
    ERROR_REASON_SLOW_READER: _ClassVar[ErrorReason]
    ERROR_REASON_STORE_UNAVAILABLE: _ClassVar[ErrorReason]
    ERROR_REASON_DEADLINE_EXCEEDED: _ClassVar[ErrorReason]
    ERROR_REASON_INTERNAL: _ClassVar[ErrorReason]
    ERROR_REASON_TURN_CUT_OFF: _ClassVar[ErrorReason]
    ERROR_REASON_HISTORY_DIVERGED: _ClassVar[ErrorReason]
    ERROR_REASON_SESSION_FULL: _ClassVar[ErrorReason]
    ERROR_REASON_DUPLICATE_CALL: _ClassVar[ErrorReason]
    ERROR_REASON_UPDATE_UNDER_WAY: _ClassVar[ErrorReason]
    ERROR_REASON_WORKER_FAILED: _ClassVar[ErrorReason]
    ERROR_REASON_OTHER_WEIGHTS: _ClassVar[ErrorReason]
    ERROR_REASON_QUERY_LIMIT: _ClassVar[ErrorReason]
    ERROR_REASON_STOPPING: _ClassVar[ErrorReason]
    ERROR_REASON_UNAUTHENTICATED: _ClassVar[ErrorReason]
    ERROR_REASON_PERMISSION_DENIED: _ClassVar[ErrorReason]
    ERROR_REASON_ROLLOUT_ABORTED: _ClassVar[ErrorReason]
    ERROR_REASON_OTHER_TOKENIZER: _ClassVar[ErrorReason]
    ERROR_REASON_WEIGHT_CHECK_FAILED: _ClassVar[ErrorReason]
    ERROR_REASON_PAUSE_INTERRUPTED: _ClassVar[ErrorReason]
ERROR_REASON_UNSPECIFIED: ErrorReason
ERROR_REASON_INVALID_FIELD: ErrorReason
ERROR_REASON_UNKNOWN_FIELD: ErrorReason
ERROR_REASON_UNSUPPORTED_FIELD: ErrorReason
ERROR_REASON_NOT_FOUND: ErrorReason
ERROR_REASON_MISSING_ROWS: ErrorReason
ERROR_REASON_CORRUPT_ROWS: ErrorReason
ERROR_REASON_NO_WORKER: ErrorReason
ERROR_REASON_WORKER_LOST: ErrorReason
ERROR_REASON_BAD_WORKER_REPLY: ErrorReason
ERROR_REASON_OVERLOADED: ErrorReason
ERROR_REASON_SLOW_READER: ErrorReason
ERROR_REASON_STORE_UNAVAILABLE: ErrorReason
ERROR_REASON_DEADLINE_EXCEEDED: ErrorReason
ERROR_REASON_INTERNAL: ErrorReason
ERROR_REASON_TURN_CUT_OFF: ErrorReason
ERROR_REASON_HISTORY_DIVERGED: ErrorReason
ERROR_REASON_SESSION_FULL: ErrorReason
ERROR_REASON_DUPLICATE_CALL: ErrorReason
ERROR_REASON_UPDATE_UNDER_WAY: ErrorReason
ERROR_REASON_WORKER_FAILED: ErrorReason
ERROR_REASON_OTHER_WEIGHTS: ErrorReason
ERROR_REASON_QUERY_LIMIT: ErrorReason
ERROR_REASON_STOPPING: ErrorReason
ERROR_REASON_UNAUTHENTICATED: ErrorReason
ERROR_REASON_PERMISSION_DENIED: ErrorReason
ERROR_REASON_ROLLOUT_ABORTED: ErrorReason
ERROR_REASON_OTHER_TOKENIZER: ErrorReason
ERROR_REASON_WEIGHT_CHECK_FAILED: ErrorReason
ERROR_REASON_PAUSE_INTERRUPTED: ErrorReason

class Error(_message.Message):
    __slots__ = ("reason", "message", "field")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    reason: ErrorReason
    message: str
    field: str
    def __init__(self, reason: _Optional[_Union[ErrorReason, str]] = ..., message: _Optional[str] = ..., field: _Optional[str] = ...) -> None: ...
