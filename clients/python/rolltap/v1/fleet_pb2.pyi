from rolltap.v1 import errors_pb2 as _errors_pb2
from rolltap.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WorkerState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WORKER_STATE_UNSPECIFIED: _ClassVar[WorkerState]
    WORKER_STATE_SERVING: _ClassVar[WorkerState]
    WORKER_STATE_PAUSED: _ClassVar[WorkerState]
    WORKER_STATE_UPDATING: _ClassVar[WorkerState]
    WORKER_STATE_DRAINING: _ClassVar[WorkerState]
    WORKER_STATE_STALE: _ClassVar[WorkerState]
    WORKER_STATE_DOWN: _ClassVar[WorkerState]

class PauseMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PAUSE_MODE_UNSPECIFIED: _ClassVar[PauseMode]
    PAUSE_MODE_WAIT: _ClassVar[PauseMode]
    PAUSE_MODE_KEEP: _ClassVar[PauseMode]
    PAUSE_MODE_ABORT: _ClassVar[PauseMode]

class GroupKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GROUP_KIND_UNSPECIFIED: _ClassVar[GroupKind]
    GROUP_KIND_GLOO: _ClassVar[GroupKind]
    GROUP_KIND_NCCL: _ClassVar[GroupKind]
    GROUP_KIND_VLLM: _ClassVar[GroupKind]
WORKER_STATE_UNSPECIFIED: WorkerState
WORKER_STATE_SERVING: WorkerState
WORKER_STATE_PAUSED: WorkerState
WORKER_STATE_UPDATING: WorkerState
WORKER_STATE_DRAINING: WorkerState
WORKER_STATE_STALE: WorkerState
WORKER_STATE_DOWN: WorkerState
PAUSE_MODE_UNSPECIFIED: PauseMode
PAUSE_MODE_WAIT: PauseMode
PAUSE_MODE_KEEP: PauseMode
PAUSE_MODE_ABORT: PauseMode
GROUP_KIND_UNSPECIFIED: GroupKind
GROUP_KIND_GLOO: GroupKind
GROUP_KIND_NCCL: GroupKind
GROUP_KIND_VLLM: GroupKind

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelStatus]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelStatus, _Mapping]]] = ...) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ("name", "worker_model", "detail", "weight_version", "paused", "update_id", "update_order")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WORKER_MODEL_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ORDER_FIELD_NUMBER: _ClassVar[int]
    name: str
    worker_model: str
    detail: str
    weight_version: str
    paused: bool
    update_id: str
    update_order: int
    def __init__(self, name: _Optional[str] = ..., worker_model: _Optional[str] = ..., detail: _Optional[str] = ..., weight_version: _Optional[str] = ..., paused: bool = ..., update_id: _Optional[str] = ..., update_order: _Optional[int] = ...) -> None: ...

class RemoveModelRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class RemoveModelResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListWorkersRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "model")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    model: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class ListWorkersResponse(_message.Message):
    __slots__ = ("workers", "next_page_token", "weight_version", "paused", "update_id", "update_order", "asleep")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ORDER_FIELD_NUMBER: _ClassVar[int]
    ASLEEP_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    next_page_token: str
    weight_version: str
    paused: bool
    update_id: str
    update_order: int
    asleep: bool
    def __init__(self, workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., weight_version: _Optional[str] = ..., paused: bool = ..., update_id: _Optional[str] = ..., update_order: _Optional[int] = ..., asleep: bool = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("url", "engine", "state", "detail", "load", "capacity", "weight_version", "model", "update_id", "update_order")
    URL_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ORDER_FIELD_NUMBER: _ClassVar[int]
    url: str
    engine: str
    state: WorkerState
    detail: str
    load: int
    capacity: int
    weight_version: str
    model: str
    update_id: str
    update_order: int
    def __init__(self, url: _Optional[str] = ..., engine: _Optional[str] = ..., state: _Optional[_Union[WorkerState, str]] = ..., detail: _Optional[str] = ..., load: _Optional[int] = ..., capacity: _Optional[int] = ..., weight_version: _Optional[str] = ..., model: _Optional[str] = ..., update_id: _Optional[str] = ..., update_order: _Optional[int] = ...) -> None: ...

class AddWorkerRequest(_message.Message):
    __slots__ = ("url", "model")
    URL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    url: str
    model: str
    def __init__(self, url: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class AddWorkerResponse(_message.Message):
    __slots__ = ("worker",)
    WORKER_FIELD_NUMBER: _ClassVar[int]
    worker: WorkerStatus
    def __init__(self, worker: _Optional[_Union[WorkerStatus, _Mapping]] = ...) -> None: ...

class DrainWorkerRequest(_message.Message):
    __slots__ = ("url",)
    URL_FIELD_NUMBER: _ClassVar[int]
    url: str
    def __init__(self, url: _Optional[str] = ...) -> None: ...

class DrainWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RemoveWorkerRequest(_message.Message):
    __slots__ = ("url",)
    URL_FIELD_NUMBER: _ClassVar[int]
    url: str
    def __init__(self, url: _Optional[str] = ...) -> None: ...

class RemoveWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PauseRequest(_message.Message):
    __slots__ = ("mode", "model")
    MODE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    mode: PauseMode
    model: str
    def __init__(self, mode: _Optional[_Union[PauseMode, str]] = ..., model: _Optional[str] = ...) -> None: ...

class PauseResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[WorkerResult]
    def __init__(self, results: _Optional[_Iterable[_Union[WorkerResult, _Mapping]]] = ...) -> None: ...

class ResumeRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ResumeResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[WorkerResult]
    def __init__(self, results: _Optional[_Iterable[_Union[WorkerResult, _Mapping]]] = ...) -> None: ...

class FlushCacheRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class FlushCacheResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[WorkerResult]
    def __init__(self, results: _Optional[_Iterable[_Union[WorkerResult, _Mapping]]] = ...) -> None: ...

class SleepRequest(_message.Message):
    __slots__ = ("mode", "model")
    MODE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    mode: PauseMode
    model: str
    def __init__(self, mode: _Optional[_Union[PauseMode, str]] = ..., model: _Optional[str] = ...) -> None: ...

class SleepResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[WorkerResult]
    def __init__(self, results: _Optional[_Iterable[_Union[WorkerResult, _Mapping]]] = ...) -> None: ...

class WakeRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class WakeResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[WorkerResult]
    def __init__(self, results: _Optional[_Iterable[_Union[WorkerResult, _Mapping]]] = ...) -> None: ...

class UpdateWeightsRequest(_message.Message):
    __slots__ = ("part",)
    PART_FIELD_NUMBER: _ClassVar[int]
    part: WeightsPart
    def __init__(self, part: _Optional[_Union[WeightsPart, _Mapping]] = ...) -> None: ...

class UpdateWeightsResponse(_message.Message):
    __slots__ = ("results", "update_id", "update_order")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ORDER_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[WorkerResult]
    update_id: str
    update_order: int
    def __init__(self, results: _Optional[_Iterable[_Union[WorkerResult, _Mapping]]] = ..., update_id: _Optional[str] = ..., update_order: _Optional[int] = ...) -> None: ...

class ListAdaptersRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ListAdaptersResponse(_message.Message):
    __slots__ = ("adapters",)
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    adapters: _containers.RepeatedCompositeFieldContainer[AdapterStatus]
    def __init__(self, adapters: _Optional[_Iterable[_Union[AdapterStatus, _Mapping]]] = ...) -> None: ...

class AdapterStatus(_message.Message):
    __slots__ = ("name", "weight_version", "update_id", "update_order", "workers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ORDER_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    weight_version: str
    update_id: str
    update_order: int
    workers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., weight_version: _Optional[str] = ..., update_id: _Optional[str] = ..., update_order: _Optional[int] = ..., workers: _Optional[_Iterable[str]] = ...) -> None: ...

class RemoveAdapterRequest(_message.Message):
    __slots__ = ("adapter",)
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    adapter: str
    def __init__(self, adapter: _Optional[str] = ...) -> None: ...

class RemoveAdapterResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[WorkerResult]
    def __init__(self, results: _Optional[_Iterable[_Union[WorkerResult, _Mapping]]] = ...) -> None: ...

class WorkerResult(_message.Message):
    __slots__ = ("url", "error")
    URL_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    url: str
    error: _errors_pb2.Error
    def __init__(self, url: _Optional[str] = ..., error: _Optional[_Union[_errors_pb2.Error, _Mapping]] = ...) -> None: ...

class WeightsPart(_message.Message):
    __slots__ = ("source", "tensor", "data", "end", "broadcast", "amendment")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    BROADCAST_FIELD_NUMBER: _ClassVar[int]
    AMENDMENT_FIELD_NUMBER: _ClassVar[int]
    source: WeightsSource
    tensor: WeightsTensor
    data: bytes
    end: bool
    broadcast: WeightsBroadcast
    amendment: WeightsSource
    def __init__(self, source: _Optional[_Union[WeightsSource, _Mapping]] = ..., tensor: _Optional[_Union[WeightsTensor, _Mapping]] = ..., data: _Optional[bytes] = ..., end: bool = ..., broadcast: _Optional[_Union[WeightsBroadcast, _Mapping]] = ..., amendment: _Optional[_Union[WeightsSource, _Mapping]] = ...) -> None: ...

class WeightsSource(_message.Message):
    __slots__ = ("version", "folder", "check", "model", "adapter", "adapter_config", "group", "keep_buffers")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_CONFIG_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    KEEP_BUFFERS_FIELD_NUMBER: _ClassVar[int]
    version: str
    folder: str
    check: WeightCheck
    model: str
    adapter: str
    adapter_config: str
    group: WeightsGroup
    keep_buffers: bool
    def __init__(self, version: _Optional[str] = ..., folder: _Optional[str] = ..., check: _Optional[_Union[WeightCheck, _Mapping]] = ..., model: _Optional[str] = ..., adapter: _Optional[str] = ..., adapter_config: _Optional[str] = ..., group: _Optional[_Union[WeightsGroup, _Mapping]] = ..., keep_buffers: bool = ...) -> None: ...

class WeightsGroup(_message.Message):
    __slots__ = ("name", "kind", "host", "port", "nccl_id", "rank", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    NCCL_ID_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: GroupKind
    host: str
    port: int
    nccl_id: bytes
    rank: int
    size: int
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[GroupKind, str]] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., nccl_id: _Optional[bytes] = ..., rank: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class WeightsBroadcast(_message.Message):
    __slots__ = ("group", "tensors", "chunk_bytes", "alignment", "root")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_BYTES_FIELD_NUMBER: _ClassVar[int]
    ALIGNMENT_FIELD_NUMBER: _ClassVar[int]
    ROOT_FIELD_NUMBER: _ClassVar[int]
    group: str
    tensors: _containers.RepeatedCompositeFieldContainer[WeightsTensor]
    chunk_bytes: int
    alignment: int
    root: int
    def __init__(self, group: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[WeightsTensor, _Mapping]]] = ..., chunk_bytes: _Optional[int] = ..., alignment: _Optional[int] = ..., root: _Optional[int] = ...) -> None: ...

class WeightCheck(_message.Message):
    __slots__ = ("token_ids", "logprobs", "tolerance")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    token_ids: _tensor_pb2.Tensor
    logprobs: _tensor_pb2.Tensor
    tolerance: float
    def __init__(self, token_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., logprobs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., tolerance: _Optional[float] = ...) -> None: ...

class WeightsTensor(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: _tensor_pb2.DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
