from compaction.v1 import call_pb2 as _call_pb2
from compaction.v1 import strategy_pb2 as _strategy_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ServerConfig(_message.Message):
    __slots__ = ("model", "engines", "vllm_args", "engine_wait_seconds", "store", "host", "port", "chat_template", "chat_template_kwargs_json", "reply_format", "strategy", "sampling", "limits", "reuse_prefix_cache", "http_port", "http_url", "refuse_rewrites", "metrics_port", "token", "tls_certificate", "tls_key", "drain_seconds", "log_format", "image_options_json")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    VLLM_ARGS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_KWARGS_JSON_FIELD_NUMBER: _ClassVar[int]
    REPLY_FORMAT_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    REUSE_PREFIX_CACHE_FIELD_NUMBER: _ClassVar[int]
    HTTP_PORT_FIELD_NUMBER: _ClassVar[int]
    HTTP_URL_FIELD_NUMBER: _ClassVar[int]
    REFUSE_REWRITES_FIELD_NUMBER: _ClassVar[int]
    METRICS_PORT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TLS_CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    TLS_KEY_FIELD_NUMBER: _ClassVar[int]
    DRAIN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOG_FORMAT_FIELD_NUMBER: _ClassVar[int]
    IMAGE_OPTIONS_JSON_FIELD_NUMBER: _ClassVar[int]
    model: str
    engines: _containers.RepeatedScalarFieldContainer[str]
    vllm_args: _containers.RepeatedScalarFieldContainer[str]
    engine_wait_seconds: float
    store: str
    host: str
    port: int
    chat_template: str
    chat_template_kwargs_json: str
    reply_format: ReplyFormat
    strategy: _strategy_pb2.Strategy
    sampling: _call_pb2.Sampling
    limits: Limits
    reuse_prefix_cache: bool
    http_port: int
    http_url: str
    refuse_rewrites: bool
    metrics_port: int
    token: str
    tls_certificate: str
    tls_key: str
    drain_seconds: float
    log_format: str
    image_options_json: str
    def __init__(self, model: _Optional[str] = ..., engines: _Optional[_Iterable[str]] = ..., vllm_args: _Optional[_Iterable[str]] = ..., engine_wait_seconds: _Optional[float] = ..., store: _Optional[str] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., chat_template: _Optional[str] = ..., chat_template_kwargs_json: _Optional[str] = ..., reply_format: _Optional[_Union[ReplyFormat, _Mapping]] = ..., strategy: _Optional[_Union[_strategy_pb2.Strategy, _Mapping]] = ..., sampling: _Optional[_Union[_call_pb2.Sampling, _Mapping]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., reuse_prefix_cache: bool = ..., http_port: _Optional[int] = ..., http_url: _Optional[str] = ..., refuse_rewrites: bool = ..., metrics_port: _Optional[int] = ..., token: _Optional[str] = ..., tls_certificate: _Optional[str] = ..., tls_key: _Optional[str] = ..., drain_seconds: _Optional[float] = ..., log_format: _Optional[str] = ..., image_options_json: _Optional[str] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("trace_tokens", "message_bytes", "rollout_calls", "call_messages", "tools", "json_depth", "group_size", "id_bytes", "metadata_bytes", "cache_bytes", "generation_seconds", "idle_seconds", "calls_in_flight", "tokens_in_flight", "calls_waiting", "image_bytes", "image_pixels", "bytes_waiting")
    TRACE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_CALLS_FIELD_NUMBER: _ClassVar[int]
    CALL_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    JSON_DEPTH_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    ID_BYTES_FIELD_NUMBER: _ClassVar[int]
    METADATA_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    GENERATION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CALLS_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    CALLS_WAITING_FIELD_NUMBER: _ClassVar[int]
    IMAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_PIXELS_FIELD_NUMBER: _ClassVar[int]
    BYTES_WAITING_FIELD_NUMBER: _ClassVar[int]
    trace_tokens: int
    message_bytes: int
    rollout_calls: int
    call_messages: int
    tools: int
    json_depth: int
    group_size: int
    id_bytes: int
    metadata_bytes: int
    cache_bytes: int
    generation_seconds: float
    idle_seconds: float
    calls_in_flight: int
    tokens_in_flight: int
    calls_waiting: int
    image_bytes: int
    image_pixels: int
    bytes_waiting: int
    def __init__(self, trace_tokens: _Optional[int] = ..., message_bytes: _Optional[int] = ..., rollout_calls: _Optional[int] = ..., call_messages: _Optional[int] = ..., tools: _Optional[int] = ..., json_depth: _Optional[int] = ..., group_size: _Optional[int] = ..., id_bytes: _Optional[int] = ..., metadata_bytes: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., generation_seconds: _Optional[float] = ..., idle_seconds: _Optional[float] = ..., calls_in_flight: _Optional[int] = ..., tokens_in_flight: _Optional[int] = ..., calls_waiting: _Optional[int] = ..., image_bytes: _Optional[int] = ..., image_pixels: _Optional[int] = ..., bytes_waiting: _Optional[int] = ...) -> None: ...

class ReplyFormat(_message.Message):
    __slots__ = ("reasoning", "tool_calls")
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    reasoning: ReasoningFormat
    tool_calls: ToolCallFormat
    def __init__(self, reasoning: _Optional[_Union[ReasoningFormat, _Mapping]] = ..., tool_calls: _Optional[_Union[ToolCallFormat, _Mapping]] = ...) -> None: ...

class ReasoningFormat(_message.Message):
    __slots__ = ("name", "open", "close", "ignore")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FIELD_NUMBER: _ClassVar[int]
    name: str
    open: str
    close: str
    ignore: str
    def __init__(self, name: _Optional[str] = ..., open: _Optional[str] = ..., close: _Optional[str] = ..., ignore: _Optional[str] = ...) -> None: ...

class ToolCallFormat(_message.Message):
    __slots__ = ("name", "open", "close", "head", "syntax", "parameter_open", "parameter_close", "ignore", "written")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    SYNTAX_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_OPEN_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_CLOSE_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    name: str
    open: str
    close: str
    head: str
    syntax: str
    parameter_open: str
    parameter_close: str
    ignore: str
    written: str
    def __init__(self, name: _Optional[str] = ..., open: _Optional[str] = ..., close: _Optional[str] = ..., head: _Optional[str] = ..., syntax: _Optional[str] = ..., parameter_open: _Optional[str] = ..., parameter_close: _Optional[str] = ..., ignore: _Optional[str] = ..., written: _Optional[str] = ...) -> None: ...
