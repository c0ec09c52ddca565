from google.protobuf import timestamp_pb2 as _timestamp_pb2
from rolltap.v1 import chat_pb2 as _chat_pb2
from rolltap.v1 import generation_pb2 as _generation_pb2
from rolltap.v1 import query_pb2 as _query_pb2
from rolltap.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Attention(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ATTENTION_UNSPECIFIED: _ClassVar[Attention]
    ATTENTION_PATTERN: _ClassVar[Attention]
    ATTENTION_SCORES: _ClassVar[Attention]
ATTENTION_UNSPECIFIED: Attention
ATTENTION_PATTERN: Attention
ATTENTION_SCORES: Attention

class WriteRequest(_message.Message):
    __slots__ = ("batches", "records", "drops", "links", "stored_turns", "session_scores")
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    DROPS_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    STORED_TURNS_FIELD_NUMBER: _ClassVar[int]
    SESSION_SCORES_FIELD_NUMBER: _ClassVar[int]
    batches: _containers.RepeatedCompositeFieldContainer[ActivationBatch]
    records: _containers.RepeatedCompositeFieldContainer[RequestRecord]
    drops: _containers.RepeatedCompositeFieldContainer[Segment]
    links: _containers.RepeatedCompositeFieldContainer[Link]
    stored_turns: _containers.RepeatedCompositeFieldContainer[Origin]
    session_scores: _containers.RepeatedCompositeFieldContainer[SessionScore]
    def __init__(self, batches: _Optional[_Iterable[_Union[ActivationBatch, _Mapping]]] = ..., records: _Optional[_Iterable[_Union[RequestRecord, _Mapping]]] = ..., drops: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., links: _Optional[_Iterable[_Union[Link, _Mapping]]] = ..., stored_turns: _Optional[_Iterable[_Union[Origin, _Mapping]]] = ..., session_scores: _Optional[_Iterable[_Union[SessionScore, _Mapping]]] = ...) -> None: ...

class WriteResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WriteScoresRequest(_message.Message):
    __slots__ = ("request_ids", "scores", "idempotency_key", "wait_seconds")
    class ScoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    scores: _containers.MessageMap[str, _tensor_pb2.Tensor]
    idempotency_key: str
    wait_seconds: float
    def __init__(self, request_ids: _Optional[_Iterable[str]] = ..., scores: _Optional[_Mapping[str, _tensor_pb2.Tensor]] = ..., idempotency_key: _Optional[str] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class WriteScoresResponse(_message.Message):
    __slots__ = ("unrecorded",)
    UNRECORDED_FIELD_NUMBER: _ClassVar[int]
    unrecorded: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, unrecorded: _Optional[_Iterable[int]] = ...) -> None: ...

class SessionScore(_message.Message):
    __slots__ = ("session_id", "request_id", "name", "value", "time")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    request_id: str
    name: str
    value: float
    time: _timestamp_pb2.Timestamp
    def __init__(self, session_id: _Optional[str] = ..., request_id: _Optional[str] = ..., name: _Optional[str] = ..., value: _Optional[float] = ..., time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class Origin(_message.Message):
    __slots__ = ("session_id", "call_id", "call_time")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    CALL_TIME_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    call_id: str
    call_time: _timestamp_pb2.Timestamp
    def __init__(self, session_id: _Optional[str] = ..., call_id: _Optional[str] = ..., call_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class Link(_message.Message):
    __slots__ = ("session_id", "request_id", "start", "previous_request_id", "request_time", "running")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_TIME_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    request_id: str
    start: int
    previous_request_id: str
    request_time: _timestamp_pb2.Timestamp
    running: Origin
    def __init__(self, session_id: _Optional[str] = ..., request_id: _Optional[str] = ..., start: _Optional[int] = ..., previous_request_id: _Optional[str] = ..., request_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., running: _Optional[_Union[Origin, _Mapping]] = ...) -> None: ...

class ActivationBatch(_message.Message):
    __slots__ = ("model", "shard_rank", "shard_count", "segments", "tensors", "padded")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SHARD_RANK_FIELD_NUMBER: _ClassVar[int]
    SHARD_COUNT_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    PADDED_FIELD_NUMBER: _ClassVar[int]
    model: str
    shard_rank: int
    shard_count: int
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    tensors: _containers.RepeatedCompositeFieldContainer[HookTensor]
    padded: bool
    def __init__(self, model: _Optional[str] = ..., shard_rank: _Optional[int] = ..., shard_count: _Optional[int] = ..., segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[HookTensor, _Mapping]]] = ..., padded: bool = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("request_id", "attempt", "request_time", "start", "end", "recomputed", "left_padding", "key_start", "key_padding", "weight_version", "origin", "update_id", "update_order")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_TIME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_FIELD_NUMBER: _ClassVar[int]
    LEFT_PADDING_FIELD_NUMBER: _ClassVar[int]
    KEY_START_FIELD_NUMBER: _ClassVar[int]
    KEY_PADDING_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ORDER_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    attempt: int
    request_time: _timestamp_pb2.Timestamp
    start: int
    end: int
    recomputed: bool
    left_padding: int
    key_start: int
    key_padding: int
    weight_version: str
    origin: Origin
    update_id: str
    update_order: int
    def __init__(self, request_id: _Optional[str] = ..., attempt: _Optional[int] = ..., request_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., recomputed: bool = ..., left_padding: _Optional[int] = ..., key_start: _Optional[int] = ..., key_padding: _Optional[int] = ..., weight_version: _Optional[str] = ..., origin: _Optional[_Union[Origin, _Mapping]] = ..., update_id: _Optional[str] = ..., update_order: _Optional[int] = ...) -> None: ...

class HookTensor(_message.Message):
    __slots__ = ("hook", "layer", "tensor", "shard_axis", "checksum", "attention")
    HOOK_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    SHARD_AXIS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    hook: str
    layer: int
    tensor: _tensor_pb2.Tensor
    shard_axis: int
    checksum: int
    attention: Attention
    def __init__(self, hook: _Optional[str] = ..., layer: _Optional[int] = ..., tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., shard_axis: _Optional[int] = ..., checksum: _Optional[int] = ..., attention: _Optional[_Union[Attention, str]] = ...) -> None: ...

class RequestRecord(_message.Message):
    __slots__ = ("request_id", "model", "request_time", "token_ids", "prompt_length", "logprobs", "sampling", "sample_index", "finish_reason", "weight_versions", "workers", "series", "session_id", "turn", "attempt_ends", "dropped", "parent_request_id", "model_settings", "other_inputs", "end_time", "scored", "origin", "adapter", "constrained", "labels", "group_id", "text", "token_text", "token_text_sizes", "messages", "edits", "readouts", "scores")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ScoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_TIME_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_INDEX_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    SERIES_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_ENDS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    PARENT_REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    OTHER_INPUTS_FIELD_NUMBER: _ClassVar[int]
    END_TIME_FIELD_NUMBER: _ClassVar[int]
    SCORED_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINED_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TEXT_SIZES_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    READOUTS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    model: str
    request_time: _timestamp_pb2.Timestamp
    token_ids: _tensor_pb2.Tensor
    prompt_length: int
    logprobs: _tensor_pb2.Tensor
    sampling: _generation_pb2.Sampling
    sample_index: int
    finish_reason: _generation_pb2.FinishReason
    weight_versions: _containers.RepeatedCompositeFieldContainer[WeightSpan]
    workers: _containers.RepeatedScalarFieldContainer[str]
    series: _containers.RepeatedCompositeFieldContainer[Series]
    session_id: str
    turn: int
    attempt_ends: _containers.RepeatedScalarFieldContainer[int]
    dropped: _containers.RepeatedCompositeFieldContainer[PositionRange]
    parent_request_id: str
    model_settings: str
    other_inputs: _containers.RepeatedScalarFieldContainer[str]
    end_time: _timestamp_pb2.Timestamp
    scored: bool
    origin: Origin
    adapter: str
    constrained: _containers.RepeatedCompositeFieldContainer[PositionRange]
    labels: _containers.ScalarMap[str, str]
    group_id: str
    text: str
    token_text: bytes
    token_text_sizes: _tensor_pb2.Tensor
    messages: _containers.RepeatedCompositeFieldContainer[_chat_pb2.Message]
    edits: _containers.RepeatedCompositeFieldContainer[_generation_pb2.Edit]
    readouts: _containers.RepeatedCompositeFieldContainer[ReadoutSummary]
    scores: _containers.ScalarMap[str, float]
    def __init__(self, request_id: _Optional[str] = ..., model: _Optional[str] = ..., request_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., prompt_length: _Optional[int] = ..., logprobs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., sampling: _Optional[_Union[_generation_pb2.Sampling, _Mapping]] = ..., sample_index: _Optional[int] = ..., finish_reason: _Optional[_Union[_generation_pb2.FinishReason, str]] = ..., weight_versions: _Optional[_Iterable[_Union[WeightSpan, _Mapping]]] = ..., workers: _Optional[_Iterable[str]] = ..., series: _Optional[_Iterable[_Union[Series, _Mapping]]] = ..., session_id: _Optional[str] = ..., turn: _Optional[int] = ..., attempt_ends: _Optional[_Iterable[int]] = ..., dropped: _Optional[_Iterable[_Union[PositionRange, _Mapping]]] = ..., parent_request_id: _Optional[str] = ..., model_settings: _Optional[str] = ..., other_inputs: _Optional[_Iterable[str]] = ..., end_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., scored: bool = ..., origin: _Optional[_Union[Origin, _Mapping]] = ..., adapter: _Optional[str] = ..., constrained: _Optional[_Iterable[_Union[PositionRange, _Mapping]]] = ..., labels: _Optional[_Mapping[str, str]] = ..., group_id: _Optional[str] = ..., text: _Optional[str] = ..., token_text: _Optional[bytes] = ..., token_text_sizes: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., messages: _Optional[_Iterable[_Union[_chat_pb2.Message, _Mapping]]] = ..., edits: _Optional[_Iterable[_Union[_generation_pb2.Edit, _Mapping]]] = ..., readouts: _Optional[_Iterable[_Union[ReadoutSummary, _Mapping]]] = ..., scores: _Optional[_Mapping[str, float]] = ...) -> None: ...

class ReadoutSummary(_message.Message):
    __slots__ = ("readout", "means", "maxima")
    READOUT_FIELD_NUMBER: _ClassVar[int]
    MEANS_FIELD_NUMBER: _ClassVar[int]
    MAXIMA_FIELD_NUMBER: _ClassVar[int]
    readout: _generation_pb2.Readout
    means: _containers.RepeatedScalarFieldContainer[float]
    maxima: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, readout: _Optional[_Union[_generation_pb2.Readout, _Mapping]] = ..., means: _Optional[_Iterable[float]] = ..., maxima: _Optional[_Iterable[float]] = ...) -> None: ...

class WeightSpan(_message.Message):
    __slots__ = ("version", "start", "end", "update_id", "update_order")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ORDER_FIELD_NUMBER: _ClassVar[int]
    version: str
    start: int
    end: int
    update_id: str
    update_order: int
    def __init__(self, version: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., update_id: _Optional[str] = ..., update_order: _Optional[int] = ...) -> None: ...

class Series(_message.Message):
    __slots__ = ("hook", "layers", "start", "end", "shared")
    HOOK_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    hook: str
    layers: _containers.RepeatedScalarFieldContainer[int]
    start: int
    end: int
    shared: _containers.RepeatedCompositeFieldContainer[SharedRows]
    def __init__(self, hook: _Optional[str] = ..., layers: _Optional[_Iterable[int]] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., shared: _Optional[_Iterable[_Union[SharedRows, _Mapping]]] = ...) -> None: ...

class SharedRows(_message.Message):
    __slots__ = ("request_id", "start", "end")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    start: int
    end: int
    def __init__(self, request_id: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("request_id", "hook", "layer", "start", "end", "wait_seconds")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    HOOK_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    hook: str
    layer: int
    start: int
    end: int
    wait_seconds: float
    def __init__(self, request_id: _Optional[str] = ..., hook: _Optional[str] = ..., layer: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("dtype", "shape", "start", "data", "recomputed", "attention", "weight_versions")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    start: int
    data: bytes
    recomputed: _containers.RepeatedCompositeFieldContainer[PositionRange]
    attention: Attention
    weight_versions: _containers.RepeatedCompositeFieldContainer[WeightSpan]
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., start: _Optional[int] = ..., data: _Optional[bytes] = ..., recomputed: _Optional[_Iterable[_Union[PositionRange, _Mapping]]] = ..., attention: _Optional[_Union[Attention, str]] = ..., weight_versions: _Optional[_Iterable[_Union[WeightSpan, _Mapping]]] = ...) -> None: ...

class PositionRange(_message.Message):
    __slots__ = ("start", "end")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class GetRequestRequest(_message.Message):
    __slots__ = ("request_id", "wait_seconds")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    wait_seconds: float
    def __init__(self, request_id: _Optional[str] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class GetRequestResponse(_message.Message):
    __slots__ = ("record", "rest")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    REST_FIELD_NUMBER: _ClassVar[int]
    record: RequestRecord
    rest: bytes
    def __init__(self, record: _Optional[_Union[RequestRecord, _Mapping]] = ..., rest: _Optional[bytes] = ...) -> None: ...

class ListRequestsRequest(_message.Message):
    __slots__ = ("model", "session_id", "since", "until", "weight_version", "hook", "page_size", "page_token", "include_scored", "labels")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    HOOK_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_SCORED_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    model: str
    session_id: str
    since: _timestamp_pb2.Timestamp
    until: _timestamp_pb2.Timestamp
    weight_version: str
    hook: str
    page_size: int
    page_token: str
    include_scored: bool
    labels: _containers.ScalarMap[str, str]
    def __init__(self, model: _Optional[str] = ..., session_id: _Optional[str] = ..., since: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., weight_version: _Optional[str] = ..., hook: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., include_scored: bool = ..., labels: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ListRequestsResponse(_message.Message):
    __slots__ = ("requests", "next_page_token")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RequestSummary]
    next_page_token: str
    def __init__(self, requests: _Optional[_Iterable[_Union[RequestSummary, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class RequestSummary(_message.Message):
    __slots__ = ("request_id", "model", "request_time", "session_id", "turn", "parent_request_id", "prompt_length", "output_length", "finish_reason", "weight_versions", "series", "scored", "adapter", "labels", "group_id", "scores")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ScoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_TIME_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    PARENT_REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    SERIES_FIELD_NUMBER: _ClassVar[int]
    SCORED_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    model: str
    request_time: _timestamp_pb2.Timestamp
    session_id: str
    turn: int
    parent_request_id: str
    prompt_length: int
    output_length: int
    finish_reason: _generation_pb2.FinishReason
    weight_versions: _containers.RepeatedCompositeFieldContainer[WeightSpan]
    series: _containers.RepeatedCompositeFieldContainer[Series]
    scored: bool
    adapter: str
    labels: _containers.ScalarMap[str, str]
    group_id: str
    scores: _containers.ScalarMap[str, float]
    def __init__(self, request_id: _Optional[str] = ..., model: _Optional[str] = ..., request_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., session_id: _Optional[str] = ..., turn: _Optional[int] = ..., parent_request_id: _Optional[str] = ..., prompt_length: _Optional[int] = ..., output_length: _Optional[int] = ..., finish_reason: _Optional[_Union[_generation_pb2.FinishReason, str]] = ..., weight_versions: _Optional[_Iterable[_Union[WeightSpan, _Mapping]]] = ..., series: _Optional[_Iterable[_Union[Series, _Mapping]]] = ..., scored: bool = ..., adapter: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., group_id: _Optional[str] = ..., scores: _Optional[_Mapping[str, float]] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("request_ids", "session_id")
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    session_id: str
    def __init__(self, request_ids: _Optional[_Iterable[str]] = ..., session_id: _Optional[str] = ...) -> None: ...

class DeleteResponse(_message.Message):
    __slots__ = ("deleted_records",)
    DELETED_RECORDS_FIELD_NUMBER: _ClassVar[int]
    deleted_records: int
    def __init__(self, deleted_records: _Optional[int] = ...) -> None: ...

class CheckSharingRequest(_message.Message):
    __slots__ = ("request_ids", "session_id", "request_time")
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_TIME_FIELD_NUMBER: _ClassVar[int]
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    session_id: str
    request_time: _timestamp_pb2.Timestamp
    def __init__(self, request_ids: _Optional[_Iterable[str]] = ..., session_id: _Optional[str] = ..., request_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class CheckSharingResponse(_message.Message):
    __slots__ = ("shareable",)
    SHAREABLE_FIELD_NUMBER: _ClassVar[int]
    shareable: bool
    def __init__(self, shareable: bool = ...) -> None: ...
