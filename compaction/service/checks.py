"""Refuses bad requests before anything is looked up, generated or stored."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from compaction import v1 as pb
from compaction.core.copies import copied
from compaction.core.errors import InvalidRequestError, RewriteRefusedError
from compaction.core.limits import Limits
from compaction.core.tokens import WIDTH
from compaction.core.traces import what_changed
from compaction.core.tree import HTTP_SUFFIX, SUMMARY_SUFFIX

_STOPS = 64
_ROLES = ("system", "developer", "user", "assistant", "tool")
_CLIENT_STATUSES = (
    pb.ROLLOUT_STATUS_COMPLETED,
    pb.ROLLOUT_STATUS_OVERLONG,
    pb.ROLLOUT_STATUS_FAILED,
)


def request_hash(request: Message) -> bytes:
    return hashlib.sha256(request.SerializeToString(deterministic=True)).digest()


def call_hash(request: pb.CompactAndGenerateRequest) -> bytes:
    """Without lost_call_ids, so that a resumed worker can repeat its predecessor's call."""
    if request.lost_call_ids:
        request = copied(request)
        request.ClearField("lost_call_ids")
    return request_hash(request)


def check_start(request: pb.StartRolloutRequest, limits: Limits) -> None:
    limits.check_id(request.rollout_id, "rollout_id", required=True)
    for name in ("run", "group_id", "request_id", "lora"):
        limits.check_id(getattr(request, name), name)
    limits.check("group_size", request.group_size, "Rollouts in the group")
    _require(request.group_id or not request.group_size, "group_size needs a group_id.")


def check_call(request: pb.CompactAndGenerateRequest, limits: Limits) -> None:
    limits.check_id(request.rollout_id, "rollout_id", required=True)
    limits.check_id(request.call_id, "call_id", required=True)
    limits.check_id(request.parent_call_id, "parent_call_id")
    limits.check_id(request.conversation_name, "conversation_name")
    limits.check("rollout_calls", len(request.lost_call_ids), "Ids in lost_call_ids")
    for call_id in request.lost_call_ids:
        limits.check_id(call_id, "lost_call_ids")
    limits.check("trace_tokens", len(request.token_ids) // WIDTH, "Ids in token_ids")
    for suffix in (SUMMARY_SUFFIX, HTTP_SUFFIX):
        _require(suffix not in request.call_id, f"call_id cannot hold {suffix!r}.")
    _check_combination(request)
    check_contents(request, limits)


def check_contents(request: pb.CompactAndGenerateRequest, limits: Limits, first: int = 0) -> None:
    """`first` is the index that the client knows the first message by."""
    limits.check("call_messages", len(request.messages), "New messages in the call")
    _require(len(request.stop) <= _STOPS, f"A call takes at most {_STOPS} stop strings.")
    for stop in request.stop:
        limits.check_id(stop, "a stop string", required=True)
    for index, message in enumerate(request.messages, first):
        check_message(message, f"messages[{index}]", limits)


def _check_combination(request: pb.CompactAndGenerateRequest) -> None:
    whole = request.replace_history or not request.parent_call_id
    given = bool(request.messages) + bool(request.token_ids)
    _require(given < 2, "A call takes messages or token_ids, not both.")
    _require(given or not whole, "A first call, or one that replaces the history, needs messages.")
    _require(
        request.replace_history + request.HasField("compact") + request.HasField("summary") < 2,
        "A call takes at most one of replace_history, compact and summary.",
    )
    if request.HasField("summary"):
        _require(request.summary.strip(), "The summary is empty.")
        _require(request.parent_call_id, "A first call has nothing to summarize.")
    _require(
        not (request.conversation_name and request.parent_call_id),
        "Only a conversation's first call names it.",
    )
    _require(
        not request.HasField("tools_json") or (whole and request.messages),
        "Tools can change only with a first call's messages, or when the history is replaced.",
    )
    _require(request.max_tokens or not request.HasField("max_tokens"), "max_tokens is 0.")


def check_message(message: pb.Message, where: str, limits: Limits) -> None:
    role = message.role
    if role not in _ROLES:
        raise InvalidRequestError(f"{where}.role is {role[:64]!r}. Roles: {', '.join(_ROLES)}.")
    if role != "assistant" and (message.reasoning or message.tool_calls):
        raise InvalidRequestError(f"{where}: a {role} message has no reasoning or tool calls.")
    if role != "tool" and message.tool_call_id:
        raise InvalidRequestError(f"{where}: a {role} message has no tool_call_id.")
    if message.images:
        _check_images(message, where, limits)
    for index, call in enumerate(message.tool_calls):
        _require(call.name, f"{where}.tool_calls[{index}] has no name.")
        limits.load_json(call.arguments_json, dict, f"{where}.tool_calls[{index}].arguments")


def _check_images(message: pb.Message, where: str, limits: Limits) -> None:
    _require(message.role in ("user", "tool"), f"{where}: a {message.role} message has no images.")
    offsets = [*(image.offset for image in message.images), len(message.content)]
    _require(offsets == sorted(offsets), f"{where}: images must lie in the content, in order.")
    for image in message.images:
        _require(bool(image.data) != bool(image.digest), f"{where}: an image needs its data.")
        limits.check("image_bytes", len(image.data), f"Bytes in an image of {where}")


def load_tools(text: str, limits: Limits) -> list[Any]:
    tools: list[Any] = limits.load_json(text, list, "tools")
    limits.check("tools", len(tools), "Tools")
    names = set()
    for index, tool in enumerate(tools):
        match tool:
            case {"function": {"name": str(name)}} if name:
                _require(name not in names, f"Two tools are named {name!r}.")
                names.add(name)
            case _:
                raise InvalidRequestError(
                    f'tools[{index}] is not {{"type": "function", "function": {{"name": ...}}}}.'
                )
    return tools


def check_token_ids(ids: Sequence[int], vocab_size: int, what: str) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        index = next(n for n, token_id in enumerate(ids) if not 0 <= token_id < vocab_size)
        raise InvalidRequestError(
            f"{what}[{index}] is {ids[index]}, outside the vocabulary of {vocab_size}."
        )


def check_rewrite(boundary: pb.Boundary | None, settings: pb.RolloutSettings) -> None:
    if settings.refuse_rewrites and boundary and boundary.kind == pb.BOUNDARY_KIND_REWRITE:
        raise RewriteRefusedError(
            f"The request changes {what_changed(boundary)}, and the rollout has refuse_rewrites. "
            "Only add to the history, and echo each reply."
        )


def check_outcome(outcome: pb.Outcome, limits: Limits) -> None:
    _require(outcome.status in _CLIENT_STATUSES, "status must be completed, overlong or failed.")
    rewards = [outcome.reward, *outcome.call_rewards.values()]
    _require(all(map(math.isfinite, rewards)), "A reward must be finite.")
    limits.check("metadata_bytes", len(outcome.metadata_json.encode()), "Bytes of metadata")
    limits.load_json(outcome.metadata_json, dict, "metadata")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidRequestError(problem)
