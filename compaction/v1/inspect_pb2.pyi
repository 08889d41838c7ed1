from compaction.v1 import call_pb2 as _call_pb2
from compaction.v1 import rollout_pb2 as _rollout_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetRolloutRequest(_message.Message):
    __slots__ = ("rollout_id", "page_size", "page_token", "call_id")
    ROLLOUT_ID_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    rollout_id: str
    page_size: int
    page_token: str
    call_id: str
    def __init__(self, rollout_id: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., call_id: _Optional[str] = ...) -> None: ...

class GetRolloutResponse(_message.Message):
    __slots__ = ("rollout", "settings", "heads", "calls", "next_page_token", "prompt_token_ids", "pending_call_ids", "http")
    ROLLOUT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PENDING_CALL_IDS_FIELD_NUMBER: _ClassVar[int]
    HTTP_FIELD_NUMBER: _ClassVar[int]
    rollout: _rollout_pb2.Rollout
    settings: _rollout_pb2.RolloutSettings
    heads: _containers.RepeatedCompositeFieldContainer[_rollout_pb2.Head]
    calls: _containers.RepeatedCompositeFieldContainer[_call_pb2.Call]
    next_page_token: str
    prompt_token_ids: bytes
    pending_call_ids: _containers.RepeatedScalarFieldContainer[str]
    http: _rollout_pb2.HttpAccess
    def __init__(self, rollout: _Optional[_Union[_rollout_pb2.Rollout, _Mapping]] = ..., settings: _Optional[_Union[_rollout_pb2.RolloutSettings, _Mapping]] = ..., heads: _Optional[_Iterable[_Union[_rollout_pb2.Head, _Mapping]]] = ..., calls: _Optional[_Iterable[_Union[_call_pb2.Call, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., prompt_token_ids: _Optional[bytes] = ..., pending_call_ids: _Optional[_Iterable[str]] = ..., http: _Optional[_Union[_rollout_pb2.HttpAccess, _Mapping]] = ...) -> None: ...

class ListRolloutsRequest(_message.Message):
    __slots__ = ("run", "page_size", "page_token")
    RUN_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    run: str
    page_size: int
    page_token: str
    def __init__(self, run: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListRolloutsResponse(_message.Message):
    __slots__ = ("rollouts", "next_page_token")
    ROLLOUTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    rollouts: _containers.RepeatedCompositeFieldContainer[_rollout_pb2.Rollout]
    next_page_token: str
    def __init__(self, rollouts: _Optional[_Iterable[_Union[_rollout_pb2.Rollout, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeleteRolloutsRequest(_message.Message):
    __slots__ = ("run", "rollout_ids", "finished_before")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_BEFORE_FIELD_NUMBER: _ClassVar[int]
    run: str
    rollout_ids: _containers.RepeatedScalarFieldContainer[str]
    finished_before: float
    def __init__(self, run: _Optional[str] = ..., rollout_ids: _Optional[_Iterable[str]] = ..., finished_before: _Optional[float] = ...) -> None: ...

class DeleteRolloutsResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    def __init__(self, deleted: _Optional[int] = ...) -> None: ...
