from compaction.v1 import call_pb2 as _call_pb2
from compaction.v1 import engines_pb2 as _engines_pb2
from compaction.v1 import inspect_pb2 as _inspect_pb2
from compaction.v1 import rollout_pb2 as _rollout_pb2
from compaction.v1 import strategy_pb2 as _strategy_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StartRolloutRequest(_message.Message):
    __slots__ = ("rollout_id", "run", "group_id", "group_size", "tools_json", "strategy", "sampling", "chat_template_kwargs_json", "request_id", "lora", "refuse_rewrites")
    ROLLOUT_ID_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_KWARGS_JSON_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    REFUSE_REWRITES_FIELD_NUMBER: _ClassVar[int]
    rollout_id: str
    run: str
    group_id: str
    group_size: int
    tools_json: str
    strategy: _strategy_pb2.Strategy
    sampling: _call_pb2.Sampling
    chat_template_kwargs_json: str
    request_id: str
    lora: str
    refuse_rewrites: bool
    def __init__(self, rollout_id: _Optional[str] = ..., run: _Optional[str] = ..., group_id: _Optional[str] = ..., group_size: _Optional[int] = ..., tools_json: _Optional[str] = ..., strategy: _Optional[_Union[_strategy_pb2.Strategy, _Mapping]] = ..., sampling: _Optional[_Union[_call_pb2.Sampling, _Mapping]] = ..., chat_template_kwargs_json: _Optional[str] = ..., request_id: _Optional[str] = ..., lora: _Optional[str] = ..., refuse_rewrites: bool = ...) -> None: ...

class StartRolloutResponse(_message.Message):
    __slots__ = ("settings", "http")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    HTTP_FIELD_NUMBER: _ClassVar[int]
    settings: _rollout_pb2.RolloutSettings
    http: _rollout_pb2.HttpAccess
    def __init__(self, settings: _Optional[_Union[_rollout_pb2.RolloutSettings, _Mapping]] = ..., http: _Optional[_Union[_rollout_pb2.HttpAccess, _Mapping]] = ...) -> None: ...

class CompactAndGenerateRequest(_message.Message):
    __slots__ = ("rollout_id", "call_id", "parent_call_id", "messages", "token_ids", "replace_history", "compact", "max_tokens", "conversation_name", "tools_json", "lost_call_ids", "summary", "clock", "stop")
    ROLLOUT_ID_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_CALL_ID_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    REPLACE_HISTORY_FIELD_NUMBER: _ClassVar[int]
    COMPACT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_NAME_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    LOST_CALL_IDS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    rollout_id: str
    call_id: str
    parent_call_id: str
    messages: _containers.RepeatedCompositeFieldContainer[_call_pb2.Message]
    token_ids: bytes
    replace_history: bool
    compact: _strategy_pb2.Strategy
    max_tokens: int
    conversation_name: str
    tools_json: str
    lost_call_ids: _containers.RepeatedScalarFieldContainer[str]
    summary: str
    clock: float
    stop: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, rollout_id: _Optional[str] = ..., call_id: _Optional[str] = ..., parent_call_id: _Optional[str] = ..., messages: _Optional[_Iterable[_Union[_call_pb2.Message, _Mapping]]] = ..., token_ids: _Optional[bytes] = ..., replace_history: bool = ..., compact: _Optional[_Union[_strategy_pb2.Strategy, _Mapping]] = ..., max_tokens: _Optional[int] = ..., conversation_name: _Optional[str] = ..., tools_json: _Optional[str] = ..., lost_call_ids: _Optional[_Iterable[str]] = ..., summary: _Optional[str] = ..., clock: _Optional[float] = ..., stop: _Optional[_Iterable[str]] = ...) -> None: ...

class CompactAndGenerateResponse(_message.Message):
    __slots__ = ("reply", "boundary", "usage")
    REPLY_FIELD_NUMBER: _ClassVar[int]
    BOUNDARY_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    reply: _call_pb2.Reply
    boundary: _call_pb2.Boundary
    usage: _call_pb2.Usage
    def __init__(self, reply: _Optional[_Union[_call_pb2.Reply, _Mapping]] = ..., boundary: _Optional[_Union[_call_pb2.Boundary, _Mapping]] = ..., usage: _Optional[_Union[_call_pb2.Usage, _Mapping]] = ...) -> None: ...

class FinishRolloutRequest(_message.Message):
    __slots__ = ("rollout_id", "outcome", "clock")
    ROLLOUT_ID_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    rollout_id: str
    outcome: _rollout_pb2.Outcome
    clock: float
    def __init__(self, rollout_id: _Optional[str] = ..., outcome: _Optional[_Union[_rollout_pb2.Outcome, _Mapping]] = ..., clock: _Optional[float] = ...) -> None: ...

class FinishRolloutResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTracesRequest(_message.Message):
    __slots__ = ("run", "cursor", "follow", "skip_deleted", "rollout_id", "groups", "rank", "world_size")
    RUN_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    SKIP_DELETED_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_ID_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    run: str
    cursor: str
    follow: bool
    skip_deleted: bool
    rollout_id: str
    groups: bool
    rank: int
    world_size: int
    def __init__(self, run: _Optional[str] = ..., cursor: _Optional[str] = ..., follow: bool = ..., skip_deleted: bool = ..., rollout_id: _Optional[str] = ..., groups: bool = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ...) -> None: ...

class ListTracesResponse(_message.Message):
    __slots__ = ("rollout", "trace", "trace_index", "trace_count", "cursor", "last", "rollout_trained_tokens")
    ROLLOUT_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    TRACE_INDEX_FIELD_NUMBER: _ClassVar[int]
    TRACE_COUNT_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_TRAINED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    rollout: _rollout_pb2.Rollout
    trace: _rollout_pb2.Trace
    trace_index: int
    trace_count: int
    cursor: str
    last: bool
    rollout_trained_tokens: int
    def __init__(self, rollout: _Optional[_Union[_rollout_pb2.Rollout, _Mapping]] = ..., trace: _Optional[_Union[_rollout_pb2.Trace, _Mapping]] = ..., trace_index: _Optional[int] = ..., trace_count: _Optional[int] = ..., cursor: _Optional[str] = ..., last: bool = ..., rollout_trained_tokens: _Optional[int] = ...) -> None: ...
