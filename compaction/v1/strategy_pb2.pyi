from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Strategy(_message.Message):
    __slots__ = ("preset", "trigger", "target_tokens", "steps", "target_share")
    PRESET_FIELD_NUMBER: _ClassVar[int]
    TRIGGER_FIELD_NUMBER: _ClassVar[int]
    TARGET_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TARGET_SHARE_FIELD_NUMBER: _ClassVar[int]
    preset: str
    trigger: Trigger
    target_tokens: int
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    target_share: float
    def __init__(self, preset: _Optional[str] = ..., trigger: _Optional[_Union[Trigger, _Mapping]] = ..., target_tokens: _Optional[int] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., target_share: _Optional[float] = ...) -> None: ...

class Trigger(_message.Message):
    __slots__ = ("tokens", "every_calls", "user_message", "window_share", "images")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EVERY_CALLS_FIELD_NUMBER: _ClassVar[int]
    USER_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_SHARE_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    every_calls: int
    user_message: bool
    window_share: float
    images: int
    def __init__(self, tokens: _Optional[int] = ..., every_calls: _Optional[int] = ..., user_message: bool = ..., window_share: _Optional[float] = ..., images: _Optional[int] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("drop_reasoning", "drop_turns", "clear_tool_results", "summarize", "fold", "custom", "drop_images")
    DROP_REASONING_FIELD_NUMBER: _ClassVar[int]
    DROP_TURNS_FIELD_NUMBER: _ClassVar[int]
    CLEAR_TOOL_RESULTS_FIELD_NUMBER: _ClassVar[int]
    SUMMARIZE_FIELD_NUMBER: _ClassVar[int]
    FOLD_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_FIELD_NUMBER: _ClassVar[int]
    DROP_IMAGES_FIELD_NUMBER: _ClassVar[int]
    drop_reasoning: DropReasoning
    drop_turns: DropTurns
    clear_tool_results: ClearToolResults
    summarize: Summarize
    fold: Fold
    custom: CustomStep
    drop_images: DropImages
    def __init__(self, drop_reasoning: _Optional[_Union[DropReasoning, _Mapping]] = ..., drop_turns: _Optional[_Union[DropTurns, _Mapping]] = ..., clear_tool_results: _Optional[_Union[ClearToolResults, _Mapping]] = ..., summarize: _Optional[_Union[Summarize, _Mapping]] = ..., fold: _Optional[_Union[Fold, _Mapping]] = ..., custom: _Optional[_Union[CustomStep, _Mapping]] = ..., drop_images: _Optional[_Union[DropImages, _Mapping]] = ...) -> None: ...

class DropReasoning(_message.Message):
    __slots__ = ("keep", "keep_first")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIRST_FIELD_NUMBER: _ClassVar[int]
    keep: int
    keep_first: int
    def __init__(self, keep: _Optional[int] = ..., keep_first: _Optional[int] = ...) -> None: ...

class DropTurns(_message.Message):
    __slots__ = ("keep",)
    KEEP_FIELD_NUMBER: _ClassVar[int]
    keep: int
    def __init__(self, keep: _Optional[int] = ...) -> None: ...

class ClearToolResults(_message.Message):
    __slots__ = ("keep", "exclude_tools", "clear_inputs", "placeholder", "user_messages")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_TOOLS_FIELD_NUMBER: _ClassVar[int]
    CLEAR_INPUTS_FIELD_NUMBER: _ClassVar[int]
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    USER_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    keep: int
    exclude_tools: _containers.RepeatedScalarFieldContainer[str]
    clear_inputs: bool
    placeholder: str
    user_messages: bool
    def __init__(self, keep: _Optional[int] = ..., exclude_tools: _Optional[_Iterable[str]] = ..., clear_inputs: bool = ..., placeholder: _Optional[str] = ..., user_messages: bool = ...) -> None: ...

class DropImages(_message.Message):
    __slots__ = ("keep", "placeholder")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    keep: int
    placeholder: str
    def __init__(self, keep: _Optional[int] = ..., placeholder: _Optional[str] = ...) -> None: ...

class Summarize(_message.Message):
    __slots__ = ("keep", "max_tokens", "instructions", "train", "max_summaries")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTIONS_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    MAX_SUMMARIES_FIELD_NUMBER: _ClassVar[int]
    keep: int
    max_tokens: int
    instructions: str
    train: bool
    max_summaries: int
    def __init__(self, keep: _Optional[int] = ..., max_tokens: _Optional[int] = ..., instructions: _Optional[str] = ..., train: bool = ..., max_summaries: _Optional[int] = ...) -> None: ...

class Fold(_message.Message):
    __slots__ = ("start_tool", "end_tool")
    START_TOOL_FIELD_NUMBER: _ClassVar[int]
    END_TOOL_FIELD_NUMBER: _ClassVar[int]
    start_tool: str
    end_tool: str
    def __init__(self, start_tool: _Optional[str] = ..., end_tool: _Optional[str] = ...) -> None: ...

class CustomStep(_message.Message):
    __slots__ = ("name", "options_json")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_JSON_FIELD_NUMBER: _ClassVar[int]
    name: str
    options_json: str
    def __init__(self, name: _Optional[str] = ..., options_json: _Optional[str] = ...) -> None: ...
