from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LogprobMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LOGPROB_MODE_UNSPECIFIED: _ClassVar[LogprobMode]
    LOGPROB_MODE_PROCESSED: _ClassVar[LogprobMode]
    LOGPROB_MODE_RAW: _ClassVar[LogprobMode]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_STOP: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]

class Purpose(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PURPOSE_UNSPECIFIED: _ClassVar[Purpose]
    PURPOSE_ACTION: _ClassVar[Purpose]
    PURPOSE_SUMMARY: _ClassVar[Purpose]

class BoundaryKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BOUNDARY_KIND_UNSPECIFIED: _ClassVar[BoundaryKind]
    BOUNDARY_KIND_COMPACTION: _ClassVar[BoundaryKind]
    BOUNDARY_KIND_REWRITE: _ClassVar[BoundaryKind]
    BOUNDARY_KIND_BRANCH: _ClassVar[BoundaryKind]
LOGPROB_MODE_UNSPECIFIED: LogprobMode
LOGPROB_MODE_PROCESSED: LogprobMode
LOGPROB_MODE_RAW: LogprobMode
FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_STOP: FinishReason
FINISH_REASON_LENGTH: FinishReason
PURPOSE_UNSPECIFIED: Purpose
PURPOSE_ACTION: Purpose
PURPOSE_SUMMARY: Purpose
BOUNDARY_KIND_UNSPECIFIED: BoundaryKind
BOUNDARY_KIND_COMPACTION: BoundaryKind
BOUNDARY_KIND_REWRITE: BoundaryKind
BOUNDARY_KIND_BRANCH: BoundaryKind

class Message(_message.Message):
    __slots__ = ("role", "content", "reasoning", "tool_calls", "tool_call_id", "name", "markers", "images")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MARKERS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    reasoning: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    tool_call_id: str
    name: str
    markers: bool
    images: _containers.RepeatedCompositeFieldContainer[Image]
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ..., reasoning: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., tool_call_id: _Optional[str] = ..., name: _Optional[str] = ..., markers: bool = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("data", "offset", "digest")
    DATA_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    offset: int
    digest: bytes
    def __init__(self, data: _Optional[bytes] = ..., offset: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class PlacedImage(_message.Message):
    __slots__ = ("digest", "data", "start", "end")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    data: bytes
    start: int
    end: int
    def __init__(self, digest: _Optional[bytes] = ..., data: _Optional[bytes] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("id", "name", "arguments_json")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_JSON_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    arguments_json: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., arguments_json: _Optional[str] = ...) -> None: ...

class MalformedToolCall(_message.Message):
    __slots__ = ("text", "error")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    text: str
    error: str
    def __init__(self, text: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "max_tokens", "seed", "stop", "stop_token_ids", "raw_logprobs", "routed_experts")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    RAW_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    max_tokens: int
    seed: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    raw_logprobs: bool
    routed_experts: bool
    def __init__(self, temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., max_tokens: _Optional[int] = ..., seed: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., raw_logprobs: bool = ..., routed_experts: bool = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("message", "malformed_tool_calls", "text", "token_ids", "logprobs", "finish_reason")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    MALFORMED_TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    message: Message
    malformed_tool_calls: _containers.RepeatedCompositeFieldContainer[MalformedToolCall]
    text: str
    token_ids: bytes
    logprobs: bytes
    finish_reason: FinishReason
    def __init__(self, message: _Optional[_Union[Message, _Mapping]] = ..., malformed_tool_calls: _Optional[_Iterable[_Union[MalformedToolCall, _Mapping]]] = ..., text: _Optional[str] = ..., token_ids: _Optional[bytes] = ..., logprobs: _Optional[bytes] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("prompt_tokens", "sampled_tokens")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    sampled_tokens: int
    def __init__(self, prompt_tokens: _Optional[int] = ..., sampled_tokens: _Optional[int] = ...) -> None: ...

class WeightVersion(_message.Message):
    __slots__ = ("version", "start", "end")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    version: str
    start: int
    end: int
    def __init__(self, version: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class Boundary(_message.Message):
    __slots__ = ("kind", "trigger", "steps", "tokens_before", "tokens_after", "first_changed_message", "tools_changed")
    KIND_FIELD_NUMBER: _ClassVar[int]
    TRIGGER_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_AFTER_FIELD_NUMBER: _ClassVar[int]
    FIRST_CHANGED_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TOOLS_CHANGED_FIELD_NUMBER: _ClassVar[int]
    kind: BoundaryKind
    trigger: str
    steps: _containers.RepeatedCompositeFieldContainer[AppliedStep]
    tokens_before: int
    tokens_after: int
    first_changed_message: int
    tools_changed: bool
    def __init__(self, kind: _Optional[_Union[BoundaryKind, str]] = ..., trigger: _Optional[str] = ..., steps: _Optional[_Iterable[_Union[AppliedStep, _Mapping]]] = ..., tokens_before: _Optional[int] = ..., tokens_after: _Optional[int] = ..., first_changed_message: _Optional[int] = ..., tools_changed: bool = ...) -> None: ...

class AppliedStep(_message.Message):
    __slots__ = ("name", "messages", "tokens_before", "tokens_after", "removed")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_AFTER_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    name: str
    messages: int
    tokens_before: int
    tokens_after: int
    removed: _containers.RepeatedCompositeFieldContainer[Removed]
    def __init__(self, name: _Optional[str] = ..., messages: _Optional[int] = ..., tokens_before: _Optional[int] = ..., tokens_after: _Optional[int] = ..., removed: _Optional[_Iterable[_Union[Removed, _Mapping]]] = ...) -> None: ...

class Removed(_message.Message):
    __slots__ = ("role", "part", "characters", "preview")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    CHARACTERS_FIELD_NUMBER: _ClassVar[int]
    PREVIEW_FIELD_NUMBER: _ClassVar[int]
    role: str
    part: str
    characters: int
    preview: str
    def __init__(self, role: _Optional[str] = ..., part: _Optional[str] = ..., characters: _Optional[int] = ..., preview: _Optional[str] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("call_id", "parent_call_id", "conversation_id", "conversation_name", "messages", "added_token_ids", "usage", "reply", "boundary", "sampling", "logprob_mode", "weight_versions", "purpose", "replaces_history", "tools_json", "excluded", "routed_experts", "overridden", "images")
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_CALL_ID_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_ID_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_NAME_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    ADDED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    BOUNDARY_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_MODE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    REPLACES_HISTORY_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    OVERRIDDEN_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    call_id: str
    parent_call_id: str
    conversation_id: str
    conversation_name: str
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    added_token_ids: bytes
    usage: Usage
    reply: Reply
    boundary: Boundary
    sampling: Sampling
    logprob_mode: LogprobMode
    weight_versions: _containers.RepeatedCompositeFieldContainer[WeightVersion]
    purpose: Purpose
    replaces_history: bool
    tools_json: str
    excluded: bool
    routed_experts: _containers.RepeatedScalarFieldContainer[bytes]
    overridden: _containers.RepeatedScalarFieldContainer[str]
    images: _containers.RepeatedCompositeFieldContainer[PlacedImage]
    def __init__(self, call_id: _Optional[str] = ..., parent_call_id: _Optional[str] = ..., conversation_id: _Optional[str] = ..., conversation_name: _Optional[str] = ..., messages: _Optional[_Iterable[_Union[Message, _Mapping]]] = ..., added_token_ids: _Optional[bytes] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., boundary: _Optional[_Union[Boundary, _Mapping]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., logprob_mode: _Optional[_Union[LogprobMode, str]] = ..., weight_versions: _Optional[_Iterable[_Union[WeightVersion, _Mapping]]] = ..., purpose: _Optional[_Union[Purpose, str]] = ..., replaces_history: bool = ..., tools_json: _Optional[str] = ..., excluded: bool = ..., routed_experts: _Optional[_Iterable[bytes]] = ..., overridden: _Optional[_Iterable[str]] = ..., images: _Optional[_Iterable[_Union[PlacedImage, _Mapping]]] = ...) -> None: ...
