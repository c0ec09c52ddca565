from google.protobuf import timestamp_pb2 as _timestamp_pb2
from rolltap.v1 import errors_pb2 as _errors_pb2
from rolltap.v1 import fleet_pb2 as _fleet_pb2
from rolltap.v1 import generation_pb2 as _generation_pb2
from rolltap.v1 import telemetry_pb2 as _telemetry_pb2
from rolltap.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class UpdateStep(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UPDATE_STEP_UNSPECIFIED: _ClassVar[UpdateStep]
    UPDATE_STEP_CHECK: _ClassVar[UpdateStep]
    UPDATE_STEP_COMMIT: _ClassVar[UpdateStep]
UPDATE_STEP_UNSPECIFIED: UpdateStep
UPDATE_STEP_CHECK: UpdateStep
UPDATE_STEP_COMMIT: UpdateStep

class PauseWorkerRequest(_message.Message):
    __slots__ = ("mode",)
    MODE_FIELD_NUMBER: _ClassVar[int]
    mode: _fleet_pb2.PauseMode
    def __init__(self, mode: _Optional[_Union[_fleet_pb2.PauseMode, str]] = ...) -> None: ...

class PauseWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeWorkerRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushWorkerRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SleepWorkerRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SleepWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WakeWorkerRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WakeWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class UpdateWorkerRequest(_message.Message):
    __slots__ = ("part",)
    PART_FIELD_NUMBER: _ClassVar[int]
    part: _fleet_pb2.WeightsPart
    def __init__(self, part: _Optional[_Union[_fleet_pb2.WeightsPart, _Mapping]] = ...) -> None: ...

class UpdateWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StageUpdateRequest(_message.Message):
    __slots__ = ("part", "catch_up", "step")
    PART_FIELD_NUMBER: _ClassVar[int]
    CATCH_UP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    part: _fleet_pb2.WeightsPart
    catch_up: CatchUp
    step: UpdateStep
    def __init__(self, part: _Optional[_Union[_fleet_pb2.WeightsPart, _Mapping]] = ..., catch_up: _Optional[_Union[CatchUp, _Mapping]] = ..., step: _Optional[_Union[UpdateStep, str]] = ...) -> None: ...

class CatchUp(_message.Message):
    __slots__ = ("replaces", "folder_fingerprints")
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    replaces: str
    folder_fingerprints: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, replaces: _Optional[str] = ..., folder_fingerprints: _Optional[_Iterable[bytes]] = ...) -> None: ...

class StageUpdateResponse(_message.Message):
    __slots__ = ("error", "folder_fingerprint", "received")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    error: _errors_pb2.Error
    folder_fingerprint: bytes
    received: bool
    def __init__(self, error: _Optional[_Union[_errors_pb2.Error, _Mapping]] = ..., folder_fingerprint: _Optional[bytes] = ..., received: bool = ...) -> None: ...

class ReadWeightsRequest(_message.Message):
    __slots__ = ("weight_version", "adapter")
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    weight_version: str
    adapter: str
    def __init__(self, weight_version: _Optional[str] = ..., adapter: _Optional[str] = ...) -> None: ...

class ReadWeightsResponse(_message.Message):
    __slots__ = ("part",)
    PART_FIELD_NUMBER: _ClassVar[int]
    part: _fleet_pb2.WeightsPart
    def __init__(self, part: _Optional[_Union[_fleet_pb2.WeightsPart, _Mapping]] = ...) -> None: ...

class JoinGroupRequest(_message.Message):
    __slots__ = ("group",)
    GROUP_FIELD_NUMBER: _ClassVar[int]
    group: _fleet_pb2.WeightsGroup
    def __init__(self, group: _Optional[_Union[_fleet_pb2.WeightsGroup, _Mapping]] = ...) -> None: ...

class JoinGroupResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LeaveGroupRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class LeaveGroupResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RemoveWorkerAdapterRequest(_message.Message):
    __slots__ = ("adapter", "weight_version")
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    adapter: str
    weight_version: str
    def __init__(self, adapter: _Optional[str] = ..., weight_version: _Optional[str] = ...) -> None: ...

class RemoveWorkerAdapterResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("model", "capabilities", "weight_version", "paused", "unstored_seconds", "stopping", "updating", "launch_digest", "asleep", "sleep_refusal", "adapters", "dtype")
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    UNSTORED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ASLEEP_FIELD_NUMBER: _ClassVar[int]
    SLEEP_REFUSAL_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    model: ModelInfo
    capabilities: Capabilities
    weight_version: str
    paused: bool
    unstored_seconds: float
    stopping: bool
    updating: bool
    launch_digest: bytes
    asleep: bool
    sleep_refusal: str
    adapters: _containers.ScalarMap[str, str]
    dtype: str
    def __init__(self, model: _Optional[_Union[ModelInfo, _Mapping]] = ..., capabilities: _Optional[_Union[Capabilities, _Mapping]] = ..., weight_version: _Optional[str] = ..., paused: bool = ..., unstored_seconds: _Optional[float] = ..., stopping: bool = ..., updating: bool = ..., launch_digest: _Optional[bytes] = ..., asleep: bool = ..., sleep_refusal: _Optional[str] = ..., adapters: _Optional[_Mapping[str, str]] = ..., dtype: _Optional[str] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "vocab_size", "context_length", "layer_count", "eos_token_ids", "settings", "path")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    LAYER_COUNT_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    name: str
    vocab_size: int
    context_length: int
    layer_count: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    settings: str
    path: str
    def __init__(self, name: _Optional[str] = ..., vocab_size: _Optional[int] = ..., context_length: _Optional[int] = ..., layer_count: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., settings: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class Capabilities(_message.Message):
    __slots__ = ("max_running", "max_top_logprobs", "hooks", "sampling_mask", "experts_per_token", "indexer_topk", "score", "engine_options", "fields", "max_adapters", "max_adapter_rank", "grammar", "probe_hooks", "edit_hooks")
    MAX_RUNNING_FIELD_NUMBER: _ClassVar[int]
    MAX_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    HOOKS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_MASK_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    INDEXER_TOPK_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    MAX_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    MAX_ADAPTER_RANK_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    PROBE_HOOKS_FIELD_NUMBER: _ClassVar[int]
    EDIT_HOOKS_FIELD_NUMBER: _ClassVar[int]
    max_running: int
    max_top_logprobs: int
    hooks: _containers.RepeatedCompositeFieldContainer[Hook]
    sampling_mask: bool
    experts_per_token: int
    indexer_topk: int
    score: bool
    engine_options: bool
    fields: _containers.RepeatedScalarFieldContainer[str]
    max_adapters: int
    max_adapter_rank: int
    grammar: bool
    probe_hooks: _containers.RepeatedCompositeFieldContainer[Hook]
    edit_hooks: _containers.RepeatedCompositeFieldContainer[Hook]
    def __init__(self, max_running: _Optional[int] = ..., max_top_logprobs: _Optional[int] = ..., hooks: _Optional[_Iterable[_Union[Hook, _Mapping]]] = ..., sampling_mask: bool = ..., experts_per_token: _Optional[int] = ..., indexer_topk: _Optional[int] = ..., score: bool = ..., engine_options: bool = ..., fields: _Optional[_Iterable[str]] = ..., max_adapters: _Optional[int] = ..., max_adapter_rank: _Optional[int] = ..., grammar: bool = ..., probe_hooks: _Optional[_Iterable[_Union[Hook, _Mapping]]] = ..., edit_hooks: _Optional[_Iterable[_Union[Hook, _Mapping]]] = ...) -> None: ...

class Hook(_message.Message):
    __slots__ = ("name", "layers", "width")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    name: str
    layers: _containers.RepeatedScalarFieldContainer[int]
    width: int
    def __init__(self, name: _Optional[str] = ..., layers: _Optional[_Iterable[int]] = ..., width: _Optional[int] = ...) -> None: ...

class ServeRequest(_message.Message):
    __slots__ = ("submissions", "cancel_keys", "abort_keys", "keep_tensors", "drop_tensors", "check")
    SUBMISSIONS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_KEYS_FIELD_NUMBER: _ClassVar[int]
    ABORT_KEYS_FIELD_NUMBER: _ClassVar[int]
    KEEP_TENSORS_FIELD_NUMBER: _ClassVar[int]
    DROP_TENSORS_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    submissions: _containers.RepeatedCompositeFieldContainer[Submission]
    cancel_keys: _containers.RepeatedScalarFieldContainer[int]
    abort_keys: _containers.RepeatedScalarFieldContainer[int]
    keep_tensors: _containers.RepeatedCompositeFieldContainer[_generation_pb2.SharedTensor]
    drop_tensors: _containers.RepeatedScalarFieldContainer[bytes]
    check: int
    def __init__(self, submissions: _Optional[_Iterable[_Union[Submission, _Mapping]]] = ..., cancel_keys: _Optional[_Iterable[int]] = ..., abort_keys: _Optional[_Iterable[int]] = ..., keep_tensors: _Optional[_Iterable[_Union[_generation_pb2.SharedTensor, _Mapping]]] = ..., drop_tensors: _Optional[_Iterable[bytes]] = ..., check: _Optional[int] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("prompt_token_ids", "rollouts", "sampling", "outputs", "capture", "stream", "engine_options", "cache_salt", "timeout_seconds", "request_time", "attempt", "scored_token_ids", "capture_start", "resumed_tokens", "recomputed_end", "weight_version", "trace_context", "origin", "adapter", "grammar", "edits")
    class EngineOptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class TraceContextEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ROLLOUTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    ENGINE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_TIME_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SCORED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_START_FIELD_NUMBER: _ClassVar[int]
    RESUMED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_END_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    TRACE_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    prompt_token_ids: _tensor_pb2.Tensor
    rollouts: _containers.RepeatedCompositeFieldContainer[SubmittedRollout]
    sampling: _generation_pb2.Sampling
    outputs: _generation_pb2.Outputs
    capture: _generation_pb2.Capture
    stream: bool
    engine_options: _containers.ScalarMap[str, str]
    cache_salt: str
    timeout_seconds: float
    request_time: _timestamp_pb2.Timestamp
    attempt: int
    scored_token_ids: _tensor_pb2.Tensor
    capture_start: int
    resumed_tokens: int
    recomputed_end: int
    weight_version: str
    trace_context: _containers.ScalarMap[str, str]
    origin: _telemetry_pb2.Origin
    adapter: str
    grammar: Grammar
    edits: _containers.RepeatedCompositeFieldContainer[_generation_pb2.Edit]
    def __init__(self, prompt_token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., rollouts: _Optional[_Iterable[_Union[SubmittedRollout, _Mapping]]] = ..., sampling: _Optional[_Union[_generation_pb2.Sampling, _Mapping]] = ..., outputs: _Optional[_Union[_generation_pb2.Outputs, _Mapping]] = ..., capture: _Optional[_Union[_generation_pb2.Capture, _Mapping]] = ..., stream: bool = ..., engine_options: _Optional[_Mapping[str, str]] = ..., cache_salt: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., request_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., attempt: _Optional[int] = ..., scored_token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., capture_start: _Optional[int] = ..., resumed_tokens: _Optional[int] = ..., recomputed_end: _Optional[int] = ..., weight_version: _Optional[str] = ..., trace_context: _Optional[_Mapping[str, str]] = ..., origin: _Optional[_Union[_telemetry_pb2.Origin, _Mapping]] = ..., adapter: _Optional[str] = ..., grammar: _Optional[_Union[Grammar, _Mapping]] = ..., edits: _Optional[_Iterable[_Union[_generation_pb2.Edit, _Mapping]]] = ...) -> None: ...

class Grammar(_message.Message):
    __slots__ = ("phases",)
    PHASES_FIELD_NUMBER: _ClassVar[int]
    phases: _containers.RepeatedCompositeFieldContainer[GrammarPhase]
    def __init__(self, phases: _Optional[_Iterable[_Union[GrammarPhase, _Mapping]]] = ...) -> None: ...

class GrammarPhase(_message.Message):
    __slots__ = ("lark", "exits")
    LARK_FIELD_NUMBER: _ClassVar[int]
    EXITS_FIELD_NUMBER: _ClassVar[int]
    lark: str
    exits: _containers.RepeatedCompositeFieldContainer[GrammarExit]
    def __init__(self, lark: _Optional[str] = ..., exits: _Optional[_Iterable[_Union[GrammarExit, _Mapping]]] = ...) -> None: ...

class GrammarExit(_message.Message):
    __slots__ = ("text", "leading", "phase")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LEADING_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    text: str
    leading: bool
    phase: int
    def __init__(self, text: _Optional[str] = ..., leading: bool = ..., phase: _Optional[int] = ...) -> None: ...

class SubmittedRollout(_message.Message):
    __slots__ = ("key", "request_id", "sample_index")
    KEY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_INDEX_FIELD_NUMBER: _ClassVar[int]
    key: int
    request_id: str
    sample_index: int
    def __init__(self, key: _Optional[int] = ..., request_id: _Optional[str] = ..., sample_index: _Optional[int] = ...) -> None: ...

class ServeResponse(_message.Message):
    __slots__ = ("payload", "chunks", "failures", "check")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    chunks: _containers.RepeatedCompositeFieldContainer[WorkerChunk]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    check: CheckAnswer
    def __init__(self, payload: _Optional[bytes] = ..., chunks: _Optional[_Iterable[_Union[WorkerChunk, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., check: _Optional[_Union[CheckAnswer, _Mapping]] = ...) -> None: ...

class CheckAnswer(_message.Message):
    __slots__ = ("number", "description")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    number: int
    description: DescribeResponse
    def __init__(self, number: _Optional[int] = ..., description: _Optional[_Union[DescribeResponse, _Mapping]] = ...) -> None: ...

class WorkerChunk(_message.Message):
    __slots__ = ("key", "finish_reason", "weight_version", "cached_tokens", "arrays", "more_keys", "shared_arrays")
    KEY_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    MORE_KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARED_ARRAYS_FIELD_NUMBER: _ClassVar[int]
    key: int
    finish_reason: _generation_pb2.FinishReason
    weight_version: str
    cached_tokens: int
    arrays: _containers.RepeatedCompositeFieldContainer[ArrayLayout]
    more_keys: _containers.RepeatedScalarFieldContainer[int]
    shared_arrays: bool
    def __init__(self, key: _Optional[int] = ..., finish_reason: _Optional[_Union[_generation_pb2.FinishReason, str]] = ..., weight_version: _Optional[str] = ..., cached_tokens: _Optional[int] = ..., arrays: _Optional[_Iterable[_Union[ArrayLayout, _Mapping]]] = ..., more_keys: _Optional[_Iterable[int]] = ..., shared_arrays: bool = ...) -> None: ...

class ArrayLayout(_message.Message):
    __slots__ = ("name", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("keys", "error")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    error: _errors_pb2.Error
    def __init__(self, keys: _Optional[_Iterable[int]] = ..., error: _Optional[_Union[_errors_pb2.Error, _Mapping]] = ...) -> None: ...
