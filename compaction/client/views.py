"""What the SDK returns: thin, read-only views of the protobuf messages."""

from collections.abc import Callable, MutableSequence
from functools import cache, cached_property
from typing import Any, Generic, TypeVar, overload

import numpy as np
import numpy.typing as npt
from google.protobuf.message import Message

from compaction import messages
from compaction import v1 as pb
from compaction.core.errors import InvalidRequestError

T = TypeVar("T")
Ids = npt.NDArray[np.int32]
Logprobs = npt.NDArray[np.float32]
Reader = Callable[[Message], Any]


class Field(Generic[T]):
    """Shows the field of the same name: an enum as a lower-case word, and an unset one as None."""

    def __init__(self, holder: str = "proto") -> None:
        self._holder = holder

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, view: None, owner: type) -> "Field[T]": ...
    @overload
    def __get__(self, view: object, owner: type) -> T: ...
    def __get__(self, view: object, owner: type) -> Any:
        if view is None:
            return self
        message = getattr(view, self._holder)
        return readers(message.__class__)[self._name](message)


@cache
def readers(kind: Any) -> dict[str, Reader]:
    """What shows each field of a kind of message. Asking its descriptor on every read is slow."""
    return {field.name: _reader(kind(), field) for field in kind.DESCRIPTOR.fields}


def _reader(empty: Message, field: Any) -> Reader:
    name, show = field.name, _shown_as(getattr(empty, field.name), field)
    if field.has_presence:
        return lambda message: show(getattr(message, name)) if message.HasField(name) else None
    return lambda message: show(getattr(message, name))


def _shown_as(unset: object, field: Any) -> Callable[[Any], Any]:
    if field.enum_type:
        values = field.enum_type.values
        prefix = values[0].name.removesuffix("UNSPECIFIED")
        return {one.number: one.name.removeprefix(prefix).lower() for one in values}.__getitem__
    if isinstance(unset, pb.Boundary):
        return Boundary
    return list if isinstance(unset, MutableSequence) else lambda value: value


class View:
    _shown: tuple[str, ...] = ()

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)
        return f"{type(self).__name__}({shown})"


class Boundary(View):
    _shown = ("kind", "trigger", "tokens_before", "tokens_after")
    kind = Field[str]()
    trigger = Field[str]()
    steps = Field[list[pb.AppliedStep]]()
    tokens_before = Field[int]()
    tokens_after = Field[int]()
    first_changed_message = Field[int | None]()
    tools_changed = Field[bool]()

    def __init__(self, proto: pb.Boundary) -> None:
        self.proto = proto

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Boundary) and self.proto == other.proto


class Reply(View):
    _shown = ("call_id", "content", "tool_calls", "finish_reason", "boundary")
    content = Field[str]("_message")
    reasoning = Field[str]("_message")
    text = Field[str]("_reply")
    finish_reason = Field[str]("_reply")
    malformed_tool_calls = Field[list[pb.MalformedToolCall]]("_reply")
    boundary = Field[Boundary | None]()
    usage = Field[pb.Usage]()

    def __init__(
        self, rollout_id: str, call_id: str, proto: pb.CompactAndGenerateResponse | pb.Call
    ) -> None:
        self.rollout_id, self.call_id, self.proto = rollout_id, call_id, proto

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI-shaped message."""
        return messages.to_dict(self._message)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return messages.tool_calls(self._message)

    @cached_property
    def token_ids(self) -> Ids:
        return to_ids(self._reply.token_ids)

    @cached_property
    def logprobs(self) -> Logprobs:
        return np.frombuffer(self._reply.logprobs, "<f4").astype(np.float32)

    @property
    def _reply(self) -> pb.Reply:
        return self.proto.reply

    @property
    def _message(self) -> pb.Message:
        return self.proto.reply.message


class Generation(View):
    call_id = Field[str]()
    purpose = Field[str]()
    sampling = Field[pb.Sampling]()
    logprob_mode = Field[str]()
    weight_versions = Field[list[pb.WeightVersion]]()


class Call(Generation):
    _shown = ("call_id", "parent_call_id", "reply")
    parent_call_id = Field[str]()
    excluded = Field[bool]()
    conversation_id = Field[str]()
    conversation_name = Field[str]()
    overridden = Field[list[str]]()

    # The exact prompt. Only get_call fetches it.
    prompt_token_ids: Ids | None = None

    def __init__(self, rollout_id: str, proto: pb.Call) -> None:
        self.proto, self.reply = proto, Reply(rollout_id, proto.call_id, proto)

    @classmethod
    def with_prompt(cls, found: pb.GetRolloutResponse) -> "Call":
        if not found.calls:
            raise InvalidRequestError("call_id is required.")
        call = cls(found.rollout.rollout_id, found.calls[0])
        call.prompt_token_ids = to_ids(found.prompt_token_ids)
        return call

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [messages.to_dict(message) for message in self.proto.messages]


def to_ids(packed: bytes) -> Ids:
    # A copy, because torch.from_numpy wants an array that it may write to.
    return np.frombuffer(packed, "<i4").astype(np.int32)
