from google.protobuf import timestamp_pb2 as _timestamp_pb2
from rolltap.v1 import fleet_pb2 as _fleet_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StoredFleet(_message.Message):
    __slots__ = ("added", "removed", "draining", "weight_version", "paused", "updating_until", "aborts", "unresumed", "model", "challenged", "update", "pending", "catching_up", "reset_id", "launch_versions", "lease_id", "lease_beat", "pauses", "sleepers", "other_models", "adapters")
    ADDED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    UPDATING_UNTIL_FIELD_NUMBER: _ClassVar[int]
    ABORTS_FIELD_NUMBER: _ClassVar[int]
    UNRESUMED_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CHALLENGED_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    CATCHING_UP_FIELD_NUMBER: _ClassVar[int]
    RESET_ID_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_BEAT_FIELD_NUMBER: _ClassVar[int]
    PAUSES_FIELD_NUMBER: _ClassVar[int]
    SLEEPERS_FIELD_NUMBER: _ClassVar[int]
    OTHER_MODELS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    added: _containers.RepeatedScalarFieldContainer[str]
    removed: _containers.RepeatedScalarFieldContainer[str]
    draining: _containers.RepeatedScalarFieldContainer[str]
    weight_version: str
    paused: bool
    updating_until: _timestamp_pb2.Timestamp
    aborts: _containers.RepeatedCompositeFieldContainer[StoredAbort]
    unresumed: _containers.RepeatedScalarFieldContainer[str]
    model: StoredModel
    challenged: bool
    update: StoredUpdate
    pending: StoredUpdate
    catching_up: bool
    reset_id: str
    launch_versions: _containers.RepeatedScalarFieldContainer[str]
    lease_id: str
    lease_beat: int
    pauses: _containers.RepeatedCompositeFieldContainer[StoredPause]
    sleepers: _containers.RepeatedScalarFieldContainer[str]
    other_models: _containers.RepeatedCompositeFieldContainer[StoredOtherModel]
    adapters: _containers.RepeatedCompositeFieldContainer[StoredAdapter]
    def __init__(self, added: _Optional[_Iterable[str]] = ..., removed: _Optional[_Iterable[str]] = ..., draining: _Optional[_Iterable[str]] = ..., weight_version: _Optional[str] = ..., paused: bool = ..., updating_until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., aborts: _Optional[_Iterable[_Union[StoredAbort, _Mapping]]] = ..., unresumed: _Optional[_Iterable[str]] = ..., model: _Optional[_Union[StoredModel, _Mapping]] = ..., challenged: bool = ..., update: _Optional[_Union[StoredUpdate, _Mapping]] = ..., pending: _Optional[_Union[StoredUpdate, _Mapping]] = ..., catching_up: bool = ..., reset_id: _Optional[str] = ..., launch_versions: _Optional[_Iterable[str]] = ..., lease_id: _Optional[str] = ..., lease_beat: _Optional[int] = ..., pauses: _Optional[_Iterable[_Union[StoredPause, _Mapping]]] = ..., sleepers: _Optional[_Iterable[str]] = ..., other_models: _Optional[_Iterable[_Union[StoredOtherModel, _Mapping]]] = ..., adapters: _Optional[_Iterable[_Union[StoredAdapter, _Mapping]]] = ...) -> None: ...

class StoredOtherModel(_message.Message):
    __slots__ = ("name", "id", "added")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDED_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    added: bool
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., added: bool = ...) -> None: ...

class StoredPause(_message.Message):
    __slots__ = ("id", "mode", "time", "caller", "done", "beat", "sleep")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    BEAT_FIELD_NUMBER: _ClassVar[int]
    SLEEP_FIELD_NUMBER: _ClassVar[int]
    id: str
    mode: _fleet_pb2.PauseMode
    time: _timestamp_pb2.Timestamp
    caller: str
    done: bool
    beat: int
    sleep: bool
    def __init__(self, id: _Optional[str] = ..., mode: _Optional[_Union[_fleet_pb2.PauseMode, str]] = ..., time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., caller: _Optional[str] = ..., done: bool = ..., beat: _Optional[int] = ..., sleep: bool = ...) -> None: ...

class StoredUpdate(_message.Message):
    __slots__ = ("source", "folder_fingerprints")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    source: _fleet_pb2.WeightsSource
    folder_fingerprints: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, source: _Optional[_Union[_fleet_pb2.WeightsSource, _Mapping]] = ..., folder_fingerprints: _Optional[_Iterable[bytes]] = ...) -> None: ...

class StoredAdapter(_message.Message):
    __slots__ = ("update", "removed", "base_version")
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    BASE_VERSION_FIELD_NUMBER: _ClassVar[int]
    update: StoredUpdate
    removed: bool
    base_version: str
    def __init__(self, update: _Optional[_Union[StoredUpdate, _Mapping]] = ..., removed: bool = ..., base_version: _Optional[str] = ...) -> None: ...

class StoredModel(_message.Message):
    __slots__ = ("worker_name", "flag", "tokenizer_digest")
    WORKER_NAME_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    worker_name: str
    flag: str
    tokenizer_digest: bytes
    def __init__(self, worker_name: _Optional[str] = ..., flag: _Optional[str] = ..., tokenizer_digest: _Optional[bytes] = ...) -> None: ...

class StoredAbort(_message.Message):
    __slots__ = ("key", "request_ids", "time")
    KEY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    key: str
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    time: _timestamp_pb2.Timestamp
    def __init__(self, key: _Optional[str] = ..., request_ids: _Optional[_Iterable[str]] = ..., time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...
