from google.protobuf import timestamp_pb2 as _timestamp_pb2
from rolltap.v1 import chat_pb2 as _chat_pb2
from rolltap.v1 import generation_pb2 as _generation_pb2
from rolltap.v1 import session_pb2 as _session_pb2
from rolltap.v1 import telemetry_pb2 as _telemetry_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StoredSession(_message.Message):
    __slots__ = ("settings", "create_time", "request_digest", "open_mask_mode", "tokenizer_digest", "model")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    CREATE_TIME_FIELD_NUMBER: _ClassVar[int]
    REQUEST_DIGEST_FIELD_NUMBER: _ClassVar[int]
    OPEN_MASK_MODE_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    settings: _session_pb2.SessionSettings
    create_time: _timestamp_pb2.Timestamp
    request_digest: bytes
    open_mask_mode: bool
    tokenizer_digest: bytes
    model: str
    def __init__(self, settings: _Optional[_Union[_session_pb2.SessionSettings, _Mapping]] = ..., create_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., request_digest: _Optional[bytes] = ..., open_mask_mode: bool = ..., tokenizer_digest: _Optional[bytes] = ..., model: _Optional[str] = ...) -> None: ...

class StoredEntry(_message.Message):
    __slots__ = ("idempotency_key", "request_digest", "time", "exchange", "annotation", "unanswered", "arrays", "refused", "origin")
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    ANNOTATION_FIELD_NUMBER: _ClassVar[int]
    UNANSWERED_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    idempotency_key: str
    request_digest: bytes
    time: _timestamp_pb2.Timestamp
    exchange: StoredExchange
    annotation: _session_pb2.AnnotateRequest
    unanswered: StoredUnanswered
    arrays: bool
    refused: StoredUnanswered
    origin: _telemetry_pb2.Origin
    def __init__(self, idempotency_key: _Optional[str] = ..., request_digest: _Optional[bytes] = ..., time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., exchange: _Optional[_Union[StoredExchange, _Mapping]] = ..., annotation: _Optional[_Union[_session_pb2.AnnotateRequest, _Mapping]] = ..., unanswered: _Optional[_Union[StoredUnanswered, _Mapping]] = ..., arrays: bool = ..., refused: _Optional[_Union[StoredUnanswered, _Mapping]] = ..., origin: _Optional[_Union[_telemetry_pb2.Origin, _Mapping]] = ...) -> None: ...

class StoredUnanswered(_message.Message):
    __slots__ = ("parent_request_id", "entries_seen", "running")
    PARENT_REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_SEEN_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    parent_request_id: str
    entries_seen: int
    running: bool
    def __init__(self, parent_request_id: _Optional[str] = ..., entries_seen: _Optional[int] = ..., running: bool = ...) -> None: ...

class StoredExchange(_message.Message):
    __slots__ = ("parent_request_id", "entries_seen", "message_count", "head_digest", "prompt_token_ids", "temperature", "outputs", "capture", "capture_start", "turns", "recorded")
    PARENT_REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_SEEN_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_COUNT_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIGEST_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_START_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    RECORDED_FIELD_NUMBER: _ClassVar[int]
    parent_request_id: str
    entries_seen: int
    message_count: int
    head_digest: bytes
    prompt_token_ids: bytes
    temperature: float
    outputs: _generation_pb2.Outputs
    capture: _generation_pb2.Capture
    capture_start: int
    turns: _containers.RepeatedCompositeFieldContainer[StoredTurn]
    recorded: bool
    def __init__(self, parent_request_id: _Optional[str] = ..., entries_seen: _Optional[int] = ..., message_count: _Optional[int] = ..., head_digest: _Optional[bytes] = ..., prompt_token_ids: _Optional[bytes] = ..., temperature: _Optional[float] = ..., outputs: _Optional[_Union[_generation_pb2.Outputs, _Mapping]] = ..., capture: _Optional[_Union[_generation_pb2.Capture, _Mapping]] = ..., capture_start: _Optional[int] = ..., turns: _Optional[_Iterable[_Union[StoredTurn, _Mapping]]] = ..., recorded: bool = ...) -> None: ...

class StoredTurn(_message.Message):
    __slots__ = ("request_id", "token_ids", "finish_reason", "weight_versions", "cached_tokens", "loose_key", "exact_key", "reasoning_digest", "call_ids_digest", "open_marker", "call_key", "parsed_key", "edits_digest")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOOSE_KEY_FIELD_NUMBER: _ClassVar[int]
    EXACT_KEY_FIELD_NUMBER: _ClassVar[int]
    REASONING_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CALL_IDS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    OPEN_MARKER_FIELD_NUMBER: _ClassVar[int]
    CALL_KEY_FIELD_NUMBER: _ClassVar[int]
    PARSED_KEY_FIELD_NUMBER: _ClassVar[int]
    EDITS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    token_ids: bytes
    finish_reason: _generation_pb2.FinishReason
    weight_versions: _containers.RepeatedCompositeFieldContainer[_telemetry_pb2.WeightSpan]
    cached_tokens: int
    loose_key: bytes
    exact_key: bytes
    reasoning_digest: bytes
    call_ids_digest: bytes
    open_marker: str
    call_key: bytes
    parsed_key: bytes
    edits_digest: bytes
    def __init__(self, request_id: _Optional[str] = ..., token_ids: _Optional[bytes] = ..., finish_reason: _Optional[_Union[_generation_pb2.FinishReason, str]] = ..., weight_versions: _Optional[_Iterable[_Union[_telemetry_pb2.WeightSpan, _Mapping]]] = ..., cached_tokens: _Optional[int] = ..., loose_key: _Optional[bytes] = ..., exact_key: _Optional[bytes] = ..., reasoning_digest: _Optional[bytes] = ..., call_ids_digest: _Optional[bytes] = ..., open_marker: _Optional[str] = ..., call_key: _Optional[bytes] = ..., parsed_key: _Optional[bytes] = ..., edits_digest: _Optional[bytes] = ...) -> None: ...

class StoredText(_message.Message):
    __slots__ = ("messages", "text")
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[_chat_pb2.Message]
    text: str
    def __init__(self, messages: _Optional[_Iterable[_Union[_chat_pb2.Message, _Mapping]]] = ..., text: _Optional[str] = ...) -> None: ...
