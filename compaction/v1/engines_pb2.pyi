from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class UpdateEnginesRequest(_message.Message):
    __slots__ = ("updating", "weight_version", "add_urls", "remove_urls")
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    ADD_URLS_FIELD_NUMBER: _ClassVar[int]
    REMOVE_URLS_FIELD_NUMBER: _ClassVar[int]
    updating: bool
    weight_version: str
    add_urls: _containers.RepeatedScalarFieldContainer[str]
    remove_urls: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, updating: bool = ..., weight_version: _Optional[str] = ..., add_urls: _Optional[_Iterable[str]] = ..., remove_urls: _Optional[_Iterable[str]] = ...) -> None: ...

class UpdateEnginesResponse(_message.Message):
    __slots__ = ("urls", "weight_version", "updating")
    URLS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    urls: _containers.RepeatedScalarFieldContainer[str]
    weight_version: str
    updating: bool
    def __init__(self, urls: _Optional[_Iterable[str]] = ..., weight_version: _Optional[str] = ..., updating: bool = ...) -> None: ...
