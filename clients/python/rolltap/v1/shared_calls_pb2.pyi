from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ShareCallsRequest(_message.Message):
    __slots__ = ("starts", "cancels", "credits")
    STARTS_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    CREDITS_FIELD_NUMBER: _ClassVar[int]
    starts: _containers.RepeatedCompositeFieldContainer[CallStart]
    cancels: _containers.RepeatedScalarFieldContainer[int]
    credits: _containers.RepeatedCompositeFieldContainer[CallCredit]
    def __init__(self, starts: _Optional[_Iterable[_Union[CallStart, _Mapping]]] = ..., cancels: _Optional[_Iterable[int]] = ..., credits: _Optional[_Iterable[_Union[CallCredit, _Mapping]]] = ...) -> None: ...

class CallStart(_message.Message):
    __slots__ = ("id", "method", "request", "timeout_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    method: str
    request: bytes
    timeout_seconds: float
    def __init__(self, id: _Optional[int] = ..., method: _Optional[str] = ..., request: _Optional[bytes] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class CallCredit(_message.Message):
    __slots__ = ("id", "read_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    READ_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: int
    read_bytes: int
    def __init__(self, id: _Optional[int] = ..., read_bytes: _Optional[int] = ...) -> None: ...

class ShareCallsResponse(_message.Message):
    __slots__ = ("replies", "ends")
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[CallReply]
    ends: _containers.RepeatedCompositeFieldContainer[CallEnd]
    def __init__(self, replies: _Optional[_Iterable[_Union[CallReply, _Mapping]]] = ..., ends: _Optional[_Iterable[_Union[CallEnd, _Mapping]]] = ...) -> None: ...

class CallReply(_message.Message):
    __slots__ = ("id", "message")
    ID_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    id: int
    message: bytes
    def __init__(self, id: _Optional[int] = ..., message: _Optional[bytes] = ...) -> None: ...

class CallEnd(_message.Message):
    __slots__ = ("id", "status")
    ID_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    id: int
    status: bytes
    def __init__(self, id: _Optional[int] = ..., status: _Optional[bytes] = ...) -> None: ...
