from compaction.v1 import call_pb2 as _call_pb2
from compaction.v1 import strategy_pb2 as _strategy_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RolloutStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLLOUT_STATUS_UNSPECIFIED: _ClassVar[RolloutStatus]
    ROLLOUT_STATUS_OPEN: _ClassVar[RolloutStatus]
    ROLLOUT_STATUS_COMPLETED: _ClassVar[RolloutStatus]
    ROLLOUT_STATUS_OVERLONG: _ClassVar[RolloutStatus]
    ROLLOUT_STATUS_FAILED: _ClassVar[RolloutStatus]
    ROLLOUT_STATUS_ABANDONED: _ClassVar[RolloutStatus]
ROLLOUT_STATUS_UNSPECIFIED: RolloutStatus
ROLLOUT_STATUS_OPEN: RolloutStatus
ROLLOUT_STATUS_COMPLETED: RolloutStatus
ROLLOUT_STATUS_OVERLONG: RolloutStatus
ROLLOUT_STATUS_FAILED: RolloutStatus
ROLLOUT_STATUS_ABANDONED: RolloutStatus

class Rollout(_message.Message):
    __slots__ = ("rollout_id", "run", "group_id", "group_size", "status", "reward", "metadata_json", "call_count", "started_at", "finished_at")
    ROLLOUT_ID_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    CALL_COUNT_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    FINISHED_AT_FIELD_NUMBER: _ClassVar[int]
    rollout_id: str
    run: str
    group_id: str
    group_size: int
    status: RolloutStatus
    reward: float
    metadata_json: str
    call_count: int
    started_at: float
    finished_at: float
    def __init__(self, rollout_id: _Optional[str] = ..., run: _Optional[str] = ..., group_id: _Optional[str] = ..., group_size: _Optional[int] = ..., status: _Optional[_Union[RolloutStatus, str]] = ..., reward: _Optional[float] = ..., metadata_json: _Optional[str] = ..., call_count: _Optional[int] = ..., started_at: _Optional[float] = ..., finished_at: _Optional[float] = ...) -> None: ...

class RolloutSettings(_message.Message):
    __slots__ = ("model", "tokenizer_digest", "template_digest", "tools_json", "chat_template_kwargs_json", "strategy", "sampling", "clock", "summary_reserve", "lora", "refuse_rewrites", "image_options_json")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_KWARGS_JSON_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_RESERVE_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    REFUSE_REWRITES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_OPTIONS_JSON_FIELD_NUMBER: _ClassVar[int]
    model: str
    tokenizer_digest: str
    template_digest: str
    tools_json: str
    chat_template_kwargs_json: str
    strategy: _strategy_pb2.Strategy
    sampling: _call_pb2.Sampling
    clock: float
    summary_reserve: int
    lora: str
    refuse_rewrites: bool
    image_options_json: str
    def __init__(self, model: _Optional[str] = ..., tokenizer_digest: _Optional[str] = ..., template_digest: _Optional[str] = ..., tools_json: _Optional[str] = ..., chat_template_kwargs_json: _Optional[str] = ..., strategy: _Optional[_Union[_strategy_pb2.Strategy, _Mapping]] = ..., sampling: _Optional[_Union[_call_pb2.Sampling, _Mapping]] = ..., clock: _Optional[float] = ..., summary_reserve: _Optional[int] = ..., lora: _Optional[str] = ..., refuse_rewrites: bool = ..., image_options_json: _Optional[str] = ...) -> None: ...

class HttpAccess(_message.Message):
    __slots__ = ("api_key", "url", "port")
    API_KEY_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    api_key: str
    url: str
    port: int
    def __init__(self, api_key: _Optional[str] = ..., url: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("reward", "status", "metadata_json", "call_rewards", "excluded_call_ids", "received")
    class CallRewardsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    REWARD_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    CALL_REWARDS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_CALL_IDS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    reward: float
    status: RolloutStatus
    metadata_json: str
    call_rewards: _containers.ScalarMap[str, float]
    excluded_call_ids: _containers.RepeatedScalarFieldContainer[str]
    received: CallIds
    def __init__(self, reward: _Optional[float] = ..., status: _Optional[_Union[RolloutStatus, str]] = ..., metadata_json: _Optional[str] = ..., call_rewards: _Optional[_Mapping[str, float]] = ..., excluded_call_ids: _Optional[_Iterable[str]] = ..., received: _Optional[_Union[CallIds, _Mapping]] = ...) -> None: ...

class CallIds(_message.Message):
    __slots__ = ("call_ids",)
    CALL_IDS_FIELD_NUMBER: _ClassVar[int]
    call_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, call_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class Head(_message.Message):
    __slots__ = ("call_id", "conversation_id", "conversation_name")
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_ID_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_NAME_FIELD_NUMBER: _ClassVar[int]
    call_id: str
    conversation_id: str
    conversation_name: str
    def __init__(self, call_id: _Optional[str] = ..., conversation_id: _Optional[str] = ..., conversation_name: _Optional[str] = ...) -> None: ...

class Trace(_message.Message):
    __slots__ = ("token_ids", "spans", "boundary", "conversation_id", "conversation_name", "images", "routed_experts", "image_options_json")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    BOUNDARY_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_ID_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_NAME_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_OPTIONS_JSON_FIELD_NUMBER: _ClassVar[int]
    token_ids: bytes
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    boundary: _call_pb2.Boundary
    conversation_id: str
    conversation_name: str
    images: _containers.RepeatedCompositeFieldContainer[_call_pb2.PlacedImage]
    routed_experts: _containers.RepeatedScalarFieldContainer[bytes]
    image_options_json: str
    def __init__(self, token_ids: _Optional[bytes] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., boundary: _Optional[_Union[_call_pb2.Boundary, _Mapping]] = ..., conversation_id: _Optional[str] = ..., conversation_name: _Optional[str] = ..., images: _Optional[_Iterable[_Union[_call_pb2.PlacedImage, _Mapping]]] = ..., routed_experts: _Optional[_Iterable[bytes]] = ..., image_options_json: _Optional[str] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("start", "end", "logprobs", "excluded", "call_id", "purpose", "finish_reason", "sampling", "logprob_mode", "weight_versions", "reward")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_MODE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    logprobs: bytes
    excluded: bool
    call_id: str
    purpose: _call_pb2.Purpose
    finish_reason: _call_pb2.FinishReason
    sampling: _call_pb2.Sampling
    logprob_mode: _call_pb2.LogprobMode
    weight_versions: _containers.RepeatedCompositeFieldContainer[_call_pb2.WeightVersion]
    reward: float
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., logprobs: _Optional[bytes] = ..., excluded: bool = ..., call_id: _Optional[str] = ..., purpose: _Optional[_Union[_call_pb2.Purpose, str]] = ..., finish_reason: _Optional[_Union[_call_pb2.FinishReason, str]] = ..., sampling: _Optional[_Union[_call_pb2.Sampling, _Mapping]] = ..., logprob_mode: _Optional[_Union[_call_pb2.LogprobMode, str]] = ..., weight_versions: _Optional[_Iterable[_Union[_call_pb2.WeightVersion, _Mapping]]] = ..., reward: _Optional[float] = ...) -> None: ...
