from compaction.v1 import call_pb2 as _call_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CallRecord(_message.Message):
    __slots__ = ("call", "history", "opening", "goes_on", "written", "raw", "progress")
    CALL_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    GOES_ON_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    call: _call_pb2.Call
    history: History
    opening: str
    goes_on: bool
    written: Written
    raw: bool
    progress: Progress
    def __init__(self, call: _Optional[_Union[_call_pb2.Call, _Mapping]] = ..., history: _Optional[_Union[History, _Mapping]] = ..., opening: _Optional[str] = ..., goes_on: bool = ..., written: _Optional[_Union[Written, _Mapping]] = ..., raw: bool = ..., progress: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("entries", "tools_json")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    tools_json: str
    def __init__(self, entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., tools_json: _Optional[str] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("message", "token_ids", "opening", "cut", "task", "written", "edited", "summary")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    EDITED_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    message: _call_pb2.Message
    token_ids: bytes
    opening: str
    cut: bool
    task: bool
    written: Written
    edited: bool
    summary: bool
    def __init__(self, message: _Optional[_Union[_call_pb2.Message, _Mapping]] = ..., token_ids: _Optional[bytes] = ..., opening: _Optional[str] = ..., cut: bool = ..., task: bool = ..., written: _Optional[_Union[Written, _Mapping]] = ..., edited: bool = ..., summary: bool = ...) -> None: ...

class Written(_message.Message):
    __slots__ = ("pieces", "attempts")
    PIECES_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedScalarFieldContainer[str]
    attempts: _containers.RepeatedCompositeFieldContainer[_call_pb2.ToolCall]
    def __init__(self, pieces: _Optional[_Iterable[str]] = ..., attempts: _Optional[_Iterable[_Union[_call_pb2.ToolCall, _Mapping]]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("calls_since_pass", "tokens_after_pass", "summaries", "transcript_messages", "transcript_hash", "image_bytes")
    CALLS_SINCE_PASS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_AFTER_PASS_FIELD_NUMBER: _ClassVar[int]
    SUMMARIES_FIELD_NUMBER: _ClassVar[int]
    TRANSCRIPT_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    TRANSCRIPT_HASH_FIELD_NUMBER: _ClassVar[int]
    IMAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    calls_since_pass: int
    tokens_after_pass: int
    summaries: int
    transcript_messages: int
    transcript_hash: bytes
    image_bytes: int
    def __init__(self, calls_since_pass: _Optional[int] = ..., tokens_after_pass: _Optional[int] = ..., summaries: _Optional[int] = ..., transcript_messages: _Optional[int] = ..., transcript_hash: _Optional[bytes] = ..., image_bytes: _Optional[int] = ...) -> None: ...

class Cursor(_message.Message):
    __slots__ = ("position", "nonce", "run", "deletions", "groups", "rank", "world_size")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    DELETIONS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    position: int
    nonce: bytes
    run: str
    deletions: int
    groups: bool
    rank: int
    world_size: int
    def __init__(self, position: _Optional[int] = ..., nonce: _Optional[bytes] = ..., run: _Optional[str] = ..., deletions: _Optional[int] = ..., groups: bool = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ...) -> None: ...

class EngineState(_message.Message):
    __slots__ = ("weight_version", "updating", "epoch", "added_urls", "removed_urls")
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ADDED_URLS_FIELD_NUMBER: _ClassVar[int]
    REMOVED_URLS_FIELD_NUMBER: _ClassVar[int]
    weight_version: str
    updating: bool
    epoch: str
    added_urls: _containers.RepeatedScalarFieldContainer[str]
    removed_urls: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, weight_version: _Optional[str] = ..., updating: bool = ..., epoch: _Optional[str] = ..., added_urls: _Optional[_Iterable[str]] = ..., removed_urls: _Optional[_Iterable[str]] = ...) -> None: ...
