from google.protobuf import timestamp_pb2 as _timestamp_pb2
from rolltap.v1 import chat_pb2 as _chat_pb2
from rolltap.v1 import generation_pb2 as _generation_pb2
from rolltap.v1 import telemetry_pb2 as _telemetry_pb2
from rolltap.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SessionSettings(_message.Message):
    __slots__ = ("evaluation", "sampling", "outputs", "capture", "engine_options", "metadata", "strict_matching", "extend_after_length", "weight_version", "model", "cache_salt", "lock_sampling", "keep_repeated_prompts", "labels", "edits")
    class EngineOptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    STRICT_MATCHING_FIELD_NUMBER: _ClassVar[int]
    EXTEND_AFTER_LENGTH_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    LOCK_SAMPLING_FIELD_NUMBER: _ClassVar[int]
    KEEP_REPEATED_PROMPTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    evaluation: bool
    sampling: _generation_pb2.Sampling
    outputs: _generation_pb2.Outputs
    capture: _generation_pb2.Capture
    engine_options: _containers.ScalarMap[str, str]
    metadata: _containers.ScalarMap[str, str]
    strict_matching: bool
    extend_after_length: bool
    weight_version: str
    model: str
    cache_salt: str
    lock_sampling: bool
    keep_repeated_prompts: bool
    labels: _containers.ScalarMap[str, str]
    edits: _containers.RepeatedCompositeFieldContainer[_generation_pb2.Edit]
    def __init__(self, evaluation: bool = ..., sampling: _Optional[_Union[_generation_pb2.Sampling, _Mapping]] = ..., outputs: _Optional[_Union[_generation_pb2.Outputs, _Mapping]] = ..., capture: _Optional[_Union[_generation_pb2.Capture, _Mapping]] = ..., engine_options: _Optional[_Mapping[str, str]] = ..., metadata: _Optional[_Mapping[str, str]] = ..., strict_matching: bool = ..., extend_after_length: bool = ..., weight_version: _Optional[str] = ..., model: _Optional[str] = ..., cache_salt: _Optional[str] = ..., lock_sampling: bool = ..., keep_repeated_prompts: bool = ..., labels: _Optional[_Mapping[str, str]] = ..., edits: _Optional[_Iterable[_Union[_generation_pb2.Edit, _Mapping]]] = ...) -> None: ...

class Session(_message.Message):
    __slots__ = ("id", "settings", "create_time")
    ID_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    CREATE_TIME_FIELD_NUMBER: _ClassVar[int]
    id: str
    settings: SessionSettings
    create_time: _timestamp_pb2.Timestamp
    def __init__(self, id: _Optional[str] = ..., settings: _Optional[_Union[SessionSettings, _Mapping]] = ..., create_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class CreateSessionRequest(_message.Message):
    __slots__ = ("settings", "idempotency_key")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    settings: SessionSettings
    idempotency_key: str
    def __init__(self, settings: _Optional[_Union[SessionSettings, _Mapping]] = ..., idempotency_key: _Optional[str] = ...) -> None: ...

class CreateSessionResponse(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: Session
    def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ...) -> None: ...

class GetSessionRequest(_message.Message):
    __slots__ = ("session_id",)
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    def __init__(self, session_id: _Optional[str] = ...) -> None: ...

class GetSessionResponse(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: Session
    def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ...) -> None: ...

class ListSessionsRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "metadata")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    metadata: _containers.ScalarMap[str, str]
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., metadata: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ListSessionsResponse(_message.Message):
    __slots__ = ("sessions", "next_page_token")
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    sessions: _containers.RepeatedCompositeFieldContainer[Session]
    next_page_token: str
    def __init__(self, sessions: _Optional[_Iterable[_Union[Session, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeleteSessionRequest(_message.Message):
    __slots__ = ("session_id", "idempotency_key")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    idempotency_key: str
    def __init__(self, session_id: _Optional[str] = ..., idempotency_key: _Optional[str] = ...) -> None: ...

class DeleteSessionResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DeleteSessionsRequest(_message.Message):
    __slots__ = ("session_ids", "idempotency_key")
    SESSION_IDS_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    session_ids: _containers.RepeatedScalarFieldContainer[str]
    idempotency_key: str
    def __init__(self, session_ids: _Optional[_Iterable[str]] = ..., idempotency_key: _Optional[str] = ...) -> None: ...

class DeleteSessionsResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    def __init__(self, deleted: _Optional[int] = ...) -> None: ...

class TakeTurnRequest(_message.Message):
    __slots__ = ("session_id", "chat", "idempotency_key")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    chat: _chat_pb2.ChatRequest
    idempotency_key: str
    def __init__(self, session_id: _Optional[str] = ..., chat: _Optional[_Union[_chat_pb2.ChatRequest, _Mapping]] = ..., idempotency_key: _Optional[str] = ...) -> None: ...

class TakeTurnResponse(_message.Message):
    __slots__ = ("chunks",)
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    chunks: _containers.RepeatedCompositeFieldContainer[_chat_pb2.ChatChunk]
    def __init__(self, chunks: _Optional[_Iterable[_Union[_chat_pb2.ChatChunk, _Mapping]]] = ...) -> None: ...

class ListTurnsRequest(_message.Message):
    __slots__ = ("session_id", "page_size", "page_token")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    page_size: int
    page_token: str
    def __init__(self, session_id: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListTurnsResponse(_message.Message):
    __slots__ = ("turns", "next_page_token")
    TURNS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    turns: _containers.RepeatedCompositeFieldContainer[Turn]
    next_page_token: str
    def __init__(self, turns: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("request_id", "parent_request_id", "start", "end", "finish_reason", "reward", "metadata")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    parent_request_id: str
    start: int
    end: int
    finish_reason: _generation_pb2.FinishReason
    reward: float
    metadata: _containers.ScalarMap[str, str]
    def __init__(self, request_id: _Optional[str] = ..., parent_request_id: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., finish_reason: _Optional[_Union[_generation_pb2.FinishReason, str]] = ..., reward: _Optional[float] = ..., metadata: _Optional[_Mapping[str, str]] = ...) -> None: ...

class AnnotateRequest(_message.Message):
    __slots__ = ("session_id", "request_id", "reward", "metadata", "idempotency_key")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    request_id: str
    reward: float
    metadata: _containers.ScalarMap[str, str]
    idempotency_key: str
    def __init__(self, session_id: _Optional[str] = ..., request_id: _Optional[str] = ..., reward: _Optional[float] = ..., metadata: _Optional[_Mapping[str, str]] = ..., idempotency_key: _Optional[str] = ...) -> None: ...

class AnnotateResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetSamplesRequest(_message.Message):
    __slots__ = ("session_id", "max_seq_len", "include_retried", "session_ids")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQ_LEN_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_RETRIED_FIELD_NUMBER: _ClassVar[int]
    SESSION_IDS_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    max_seq_len: int
    include_retried: bool
    session_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, session_id: _Optional[str] = ..., max_seq_len: _Optional[int] = ..., include_retried: bool = ..., session_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class GetSamplesResponse(_message.Message):
    __slots__ = ("info", "token_ids", "loss_mask", "logprobs", "top_token_ids", "top_logprobs", "mask_sizes", "mask_token_ids", "mask_selected_logprobs", "mask_support_logprobs", "routed_experts", "indexer_topk", "constrained", "readouts")
    class ReadoutsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
    INFO_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOSS_MASK_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MASK_SIZES_FIELD_NUMBER: _ClassVar[int]
    MASK_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MASK_SELECTED_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MASK_SUPPORT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    INDEXER_TOPK_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINED_FIELD_NUMBER: _ClassVar[int]
    READOUTS_FIELD_NUMBER: _ClassVar[int]
    info: SampleInfo
    token_ids: _tensor_pb2.Tensor
    loss_mask: _tensor_pb2.Tensor
    logprobs: _tensor_pb2.Tensor
    top_token_ids: _tensor_pb2.Tensor
    top_logprobs: _tensor_pb2.Tensor
    mask_sizes: _tensor_pb2.Tensor
    mask_token_ids: _tensor_pb2.Tensor
    mask_selected_logprobs: _tensor_pb2.Tensor
    mask_support_logprobs: _tensor_pb2.Tensor
    routed_experts: _tensor_pb2.Tensor
    indexer_topk: _tensor_pb2.Tensor
    constrained: _tensor_pb2.Tensor
    readouts: _containers.MessageMap[str, _tensor_pb2.Tensor]
    def __init__(self, info: _Optional[_Union[SampleInfo, _Mapping]] = ..., token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., loss_mask: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., logprobs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., top_token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., top_logprobs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mask_sizes: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mask_token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mask_selected_logprobs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mask_support_logprobs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., routed_experts: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., indexer_topk: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., constrained: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., readouts: _Optional[_Mapping[str, _tensor_pb2.Tensor]] = ...) -> None: ...

class SampleInfo(_message.Message):
    __slots__ = ("turns", "weight_versions", "reward", "metadata", "truncated", "captured_request_ids", "aborted", "session_id", "session_reward")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TURNS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    CAPTURED_REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    ABORTED_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    SESSION_REWARD_FIELD_NUMBER: _ClassVar[int]
    turns: _containers.RepeatedCompositeFieldContainer[Turn]
    weight_versions: _containers.RepeatedCompositeFieldContainer[_telemetry_pb2.WeightSpan]
    reward: float
    metadata: _containers.ScalarMap[str, str]
    truncated: bool
    captured_request_ids: _containers.RepeatedScalarFieldContainer[str]
    aborted: bool
    session_id: str
    session_reward: float
    def __init__(self, turns: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ..., weight_versions: _Optional[_Iterable[_Union[_telemetry_pb2.WeightSpan, _Mapping]]] = ..., reward: _Optional[float] = ..., metadata: _Optional[_Mapping[str, str]] = ..., truncated: bool = ..., captured_request_ids: _Optional[_Iterable[str]] = ..., aborted: bool = ..., session_id: _Optional[str] = ..., session_reward: _Optional[float] = ...) -> None: ...
