from rolltap.v1 import generation_pb2 as _generation_pb2
from rolltap.v1 import telemetry_pb2 as _telemetry_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SpoolBlock(_message.Message):
    __slots__ = ("entries", "finished")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[SpoolEntry]
    finished: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, entries: _Optional[_Iterable[_Union[SpoolEntry, _Mapping]]] = ..., finished: _Optional[_Iterable[int]] = ...) -> None: ...

class SpoolEntry(_message.Message):
    __slots__ = ("request_id", "write", "capture")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    write: bytes
    capture: SpooledCapture
    def __init__(self, request_id: _Optional[str] = ..., write: _Optional[bytes] = ..., capture: _Optional[_Union[SpooledCapture, _Mapping]] = ...) -> None: ...

class SpooledCapture(_message.Message):
    __slots__ = ("record", "series", "capture", "capture_start", "scorers", "listed", "trace_context")
    class TraceContextEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    RECORD_FIELD_NUMBER: _ClassVar[int]
    SERIES_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_START_FIELD_NUMBER: _ClassVar[int]
    SCORERS_FIELD_NUMBER: _ClassVar[int]
    LISTED_FIELD_NUMBER: _ClassVar[int]
    TRACE_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    record: _telemetry_pb2.RequestRecord
    series: _containers.RepeatedCompositeFieldContainer[_telemetry_pb2.Series]
    capture: _generation_pb2.Capture
    capture_start: int
    scorers: _containers.RepeatedScalarFieldContainer[str]
    listed: bool
    trace_context: _containers.ScalarMap[str, str]
    def __init__(self, record: _Optional[_Union[_telemetry_pb2.RequestRecord, _Mapping]] = ..., series: _Optional[_Iterable[_Union[_telemetry_pb2.Series, _Mapping]]] = ..., capture: _Optional[_Union[_generation_pb2.Capture, _Mapping]] = ..., capture_start: _Optional[int] = ..., scorers: _Optional[_Iterable[str]] = ..., listed: bool = ..., trace_context: _Optional[_Mapping[str, str]] = ...) -> None: ...
