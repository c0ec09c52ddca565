from rolltap.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SamplingMaskMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SAMPLING_MASK_MODE_UNSPECIFIED: _ClassVar[SamplingMaskMode]
    SAMPLING_MASK_MODE_NONE: _ClassVar[SamplingMaskMode]
    SAMPLING_MASK_MODE_SELECTED: _ClassVar[SamplingMaskMode]
    SAMPLING_MASK_MODE_SUPPORT: _ClassVar[SamplingMaskMode]

class CapturedTokens(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CAPTURED_TOKENS_UNSPECIFIED: _ClassVar[CapturedTokens]
    CAPTURED_TOKENS_PROMPT: _ClassVar[CapturedTokens]
    CAPTURED_TOKENS_OUTPUT: _ClassVar[CapturedTokens]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_STOP: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]
    FINISH_REASON_ABORT: _ClassVar[FinishReason]
SAMPLING_MASK_MODE_UNSPECIFIED: SamplingMaskMode
SAMPLING_MASK_MODE_NONE: SamplingMaskMode
SAMPLING_MASK_MODE_SELECTED: SamplingMaskMode
SAMPLING_MASK_MODE_SUPPORT: SamplingMaskMode
CAPTURED_TOKENS_UNSPECIFIED: CapturedTokens
CAPTURED_TOKENS_PROMPT: CapturedTokens
CAPTURED_TOKENS_OUTPUT: CapturedTokens
FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_STOP: FinishReason
FINISH_REASON_LENGTH: FinishReason
FINISH_REASON_ABORT: FinishReason

class GenerateRequest(_message.Message):
    __slots__ = ("prompts", "n", "sampling", "outputs", "capture", "stream", "engine_options", "idempotency_key", "weight_version", "model", "seeds", "cache_salt", "constraint", "labels", "edits")
    class EngineOptionsEntry(_message.Message):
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
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    ENGINE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINT_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    n: int
    sampling: Sampling
    outputs: Outputs
    capture: Capture
    stream: bool
    engine_options: _containers.ScalarMap[str, str]
    idempotency_key: str
    weight_version: str
    model: str
    seeds: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: str
    constraint: Constraint
    labels: _containers.ScalarMap[str, str]
    edits: _containers.RepeatedCompositeFieldContainer[Edit]
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., n: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., outputs: _Optional[_Union[Outputs, _Mapping]] = ..., capture: _Optional[_Union[Capture, _Mapping]] = ..., stream: bool = ..., engine_options: _Optional[_Mapping[str, str]] = ..., idempotency_key: _Optional[str] = ..., weight_version: _Optional[str] = ..., model: _Optional[str] = ..., seeds: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., constraint: _Optional[_Union[Constraint, _Mapping]] = ..., labels: _Optional[_Mapping[str, str]] = ..., edits: _Optional[_Iterable[_Union[Edit, _Mapping]]] = ...) -> None: ...

class Constraint(_message.Message):
    __slots__ = ("json_schema", "regex", "choices")
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    REGEX_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    json_schema: str
    regex: str
    choices: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, json_schema: _Optional[str] = ..., regex: _Optional[str] = ..., choices: _Optional[_Iterable[str]] = ...) -> None: ...

class AbortRequest(_message.Message):
    __slots__ = ("request_ids", "all", "idempotency_key", "model")
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    all: bool
    idempotency_key: str
    model: str
    def __init__(self, request_ids: _Optional[_Iterable[str]] = ..., all: bool = ..., idempotency_key: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class AbortResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("items", "temperature", "outputs", "capture", "idempotency_key", "weight_version", "model", "cache_salt", "labels", "edits")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[ScoreItem]
    temperature: float
    outputs: Outputs
    capture: Capture
    idempotency_key: str
    weight_version: str
    model: str
    cache_salt: str
    labels: _containers.ScalarMap[str, str]
    edits: _containers.RepeatedCompositeFieldContainer[Edit]
    def __init__(self, items: _Optional[_Iterable[_Union[ScoreItem, _Mapping]]] = ..., temperature: _Optional[float] = ..., outputs: _Optional[_Union[Outputs, _Mapping]] = ..., capture: _Optional[_Union[Capture, _Mapping]] = ..., idempotency_key: _Optional[str] = ..., weight_version: _Optional[str] = ..., model: _Optional[str] = ..., cache_salt: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., edits: _Optional[_Iterable[_Union[Edit, _Mapping]]] = ...) -> None: ...

class ScoreItem(_message.Message):
    __slots__ = ("prompt", "completion", "chosen_token_ids")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    completion: Prompt
    chosen_token_ids: _tensor_pb2.Tensor
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., completion: _Optional[_Union[Prompt, _Mapping]] = ..., chosen_token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class ScoreResponse(_message.Message):
    __slots__ = ("chunks",)
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    chunks: _containers.RepeatedCompositeFieldContainer[RolloutChunk]
    def __init__(self, chunks: _Optional[_Iterable[_Union[RolloutChunk, _Mapping]]] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("text", "token_ids")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    text: str
    token_ids: TokenIds
    def __init__(self, text: _Optional[str] = ..., token_ids: _Optional[_Union[TokenIds, _Mapping]] = ...) -> None: ...

class TokenIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop_token_ids", "ignore_eos", "stop", "repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias", "min_tokens")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    ignore_eos: bool
    stop: _containers.RepeatedScalarFieldContainer[str]
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    min_tokens: int
    def __init__(self, max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., ignore_eos: bool = ..., stop: _Optional[_Iterable[str]] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., min_tokens: _Optional[int] = ...) -> None: ...

class Outputs(_message.Message):
    __slots__ = ("top_logprobs", "sampling_mask", "routed_experts", "indexer_topk", "routed_experts_start", "chosen_token_ids", "ranks", "readouts")
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_MASK_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    INDEXER_TOPK_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_START_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    READOUTS_FIELD_NUMBER: _ClassVar[int]
    top_logprobs: int
    sampling_mask: SamplingMaskMode
    routed_experts: bool
    indexer_topk: bool
    routed_experts_start: int
    chosen_token_ids: _tensor_pb2.Tensor
    ranks: bool
    readouts: _containers.RepeatedCompositeFieldContainer[Readout]
    def __init__(self, top_logprobs: _Optional[int] = ..., sampling_mask: _Optional[_Union[SamplingMaskMode, str]] = ..., routed_experts: bool = ..., indexer_topk: bool = ..., routed_experts_start: _Optional[int] = ..., chosen_token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., ranks: bool = ..., readouts: _Optional[_Iterable[_Union[Readout, _Mapping]]] = ...) -> None: ...

class Readout(_message.Message):
    __slots__ = ("name", "probe")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    name: str
    probe: Probe
    def __init__(self, name: _Optional[str] = ..., probe: _Optional[_Union[Probe, _Mapping]] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ("hook", "layer", "weight", "bias")
    HOOK_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    hook: str
    layer: int
    weight: SharedTensor
    bias: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, hook: _Optional[str] = ..., layer: _Optional[int] = ..., weight: _Optional[_Union[SharedTensor, _Mapping]] = ..., bias: _Optional[_Iterable[float]] = ...) -> None: ...

class Edit(_message.Message):
    __slots__ = ("hook", "layers", "steer", "ablate", "tokens", "start", "end")
    HOOK_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    STEER_FIELD_NUMBER: _ClassVar[int]
    ABLATE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    hook: str
    layers: _containers.RepeatedScalarFieldContainer[int]
    steer: Steer
    ablate: Ablate
    tokens: CapturedTokens
    start: int
    end: int
    def __init__(self, hook: _Optional[str] = ..., layers: _Optional[_Iterable[int]] = ..., steer: _Optional[_Union[Steer, _Mapping]] = ..., ablate: _Optional[_Union[Ablate, _Mapping]] = ..., tokens: _Optional[_Union[CapturedTokens, str]] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class Steer(_message.Message):
    __slots__ = ("vector", "scale")
    VECTOR_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    vector: SharedTensor
    scale: float
    def __init__(self, vector: _Optional[_Union[SharedTensor, _Mapping]] = ..., scale: _Optional[float] = ...) -> None: ...

class Ablate(_message.Message):
    __slots__ = ("direction",)
    DIRECTION_FIELD_NUMBER: _ClassVar[int]
    direction: SharedTensor
    def __init__(self, direction: _Optional[_Union[SharedTensor, _Mapping]] = ...) -> None: ...

class SharedTensor(_message.Message):
    __slots__ = ("tensor", "digest")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.Tensor
    digest: bytes
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Capture(_message.Message):
    __slots__ = ("hooks", "layers", "tokens", "start", "end", "fraction", "dtype", "allow_recompute")
    HOOKS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    FRACTION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    hooks: _containers.RepeatedScalarFieldContainer[str]
    layers: _containers.RepeatedScalarFieldContainer[int]
    tokens: CapturedTokens
    start: int
    end: int
    fraction: float
    dtype: _tensor_pb2.DataType
    allow_recompute: bool
    def __init__(self, hooks: _Optional[_Iterable[str]] = ..., layers: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Union[CapturedTokens, str]] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., fraction: _Optional[float] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., allow_recompute: bool = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("chunks",)
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    chunks: _containers.RepeatedCompositeFieldContainer[RolloutChunk]
    def __init__(self, chunks: _Optional[_Iterable[_Union[RolloutChunk, _Mapping]]] = ...) -> None: ...

class RolloutChunk(_message.Message):
    __slots__ = ("index", "request_id", "captured", "text", "finish_reason", "weight_version", "update_id", "update_order", "cached_tokens", "prompt_token_ids", "token_ids", "logprobs", "top_token_ids", "top_logprobs", "chosen_logprobs", "ranks", "constrained", "readouts", "mask_sizes", "mask_token_ids", "mask_selected_logprobs", "mask_support_logprobs", "routed_experts", "indexer_topk")
    class ReadoutsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
    INDEX_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CAPTURED_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ORDER_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINED_FIELD_NUMBER: _ClassVar[int]
    READOUTS_FIELD_NUMBER: _ClassVar[int]
    MASK_SIZES_FIELD_NUMBER: _ClassVar[int]
    MASK_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MASK_SELECTED_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MASK_SUPPORT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    INDEXER_TOPK_FIELD_NUMBER: _ClassVar[int]
    index: int
    request_id: str
    captured: bool
    text: str
    finish_reason: FinishReason
    weight_version: str
    update_id: str
    update_order: int
    cached_tokens: int
    prompt_token_ids: _tensor_pb2.Tensor
    token_ids: _tensor_pb2.Tensor
    logprobs: _tensor_pb2.Tensor
    top_token_ids: _tensor_pb2.Tensor
    top_logprobs: _tensor_pb2.Tensor
    chosen_logprobs: _tensor_pb2.Tensor
    ranks: _tensor_pb2.Tensor
    constrained: _tensor_pb2.Tensor
    readouts: _containers.MessageMap[str, _tensor_pb2.Tensor]
    mask_sizes: _tensor_pb2.Tensor
    mask_token_ids: _tensor_pb2.Tensor
    mask_selected_logprobs: _tensor_pb2.Tensor
    mask_support_logprobs: _tensor_pb2.Tensor
    routed_experts: _tensor_pb2.Tensor
    indexer_topk: _tensor_pb2.Tensor
    def __init__(self, index: _Optional[int] = ..., request_id: _Optional[str] = ..., captured: bool = ..., text: _Optional[str] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., weight_version: _Optional[str] = ..., update_id: _Optional[str] = ..., update_order: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., prompt_token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., logprobs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., top_token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., top_logprobs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., chosen_logprobs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., ranks: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., constrained: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., readouts: _Optional[_Mapping[str, _tensor_pb2.Tensor]] = ..., mask_sizes: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mask_token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mask_selected_logprobs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mask_support_logprobs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., routed_experts: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., indexer_topk: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
