"""Builds requests from the SDK's arguments."""

import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar

import numpy as np
import numpy.typing as npt
from google.protobuf.message import Message

from compaction import messages as dicts
from compaction import v1 as pb
from compaction.core.errors import InvalidRequestError
from compaction.documents import StrategyLike, to_sampling, to_strategy

M = TypeVar("M", bound=Message)
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

PAGE_SIZE = 1000


class StartOptions(TypedDict, total=False):
    run: str | None
    group_id: str | None
    group_size: int | None
    tools: Tools | None
    strategy: StrategyLike | None
    sampling: Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None
    lora: str | None
    refuse_rewrites: bool | None


class GenerateOptions(TypedDict, total=False):
    token_ids: npt.ArrayLike | None
    replace_history: bool
    compact: StrategyLike | bool | None
    summary: str | None
    tools: Tools | None
    max_tokens: int | None
    stop: Sequence[str] | None
    call_id: str | None


class FinishOptions(TypedDict, total=False):
    status: Literal["completed", "overlong", "failed"]
    metadata: Mapping[str, Any] | None
    call_rewards: Mapping[str, float] | None
    exclude: Iterable[str] | None


def build(kind: type[M], **fields: Any) -> M:
    try:
        return kind(**fields)
    except (TypeError, ValueError) as error:
        if len(fields) > 1:  # protobuf does not say which field it refused.
            for name, value in fields.items():
                build(kind, **{name: value})
        raise InvalidRequestError(f"{', '.join(fields)} is not valid: {error}.") from None


def start(rollout_id: str | None, options: StartOptions) -> pb.StartRolloutRequest:
    _require_known(options, StartOptions)
    strategy, sampling = options.get("strategy"), options.get("sampling")
    return build(
        pb.StartRolloutRequest,
        rollout_id=uuid.uuid4().hex if rollout_id is None else rollout_id,
        request_id=uuid.uuid4().hex,
        run=options.get("run"),
        group_id=options.get("group_id"),
        group_size=options.get("group_size"),
        lora=options.get("lora"),
        refuse_rewrites=options.get("refuse_rewrites"),
        tools_json=_json(options.get("tools") or None, "tools"),
        strategy=None if strategy is None else to_strategy(strategy),
        sampling=None if sampling is None else to_sampling(sampling),
        chat_template_kwargs_json=_json(
            options.get("chat_template_kwargs"), "chat_template_kwargs"
        ),
    )


def generate(
    messages: Messages, options: GenerateOptions, **place: str
) -> pb.CompactAndGenerateRequest:
    _require_known(options, GenerateOptions)
    if not isinstance(messages, list | tuple):
        raise InvalidRequestError(f"messages must be a list, not {type(messages).__name__}.")
    return build(
        pb.CompactAndGenerateRequest,
        **place,
        call_id=options.get("call_id"),
        messages=[dicts.to_proto(message, f"messages[{n}]") for n, message in enumerate(messages)],
        token_ids=_token_ids(options.get("token_ids")),
        replace_history=options.get("replace_history"),
        compact=_compact(options.get("compact")),
        tools_json=_json(options.get("tools"), "tools"),
        summary=options.get("summary"),
        max_tokens=options.get("max_tokens"),
        stop=_listed(options.get("stop") or ()),
    )


def finish(
    rollout_id: str, reward: float | None, received: Iterable[str] | None, options: FinishOptions
) -> pb.FinishRolloutRequest:
    _require_known(options, FinishOptions)
    outcome = build(
        pb.Outcome,
        reward=reward,
        status=f"ROLLOUT_STATUS_{options.get('status', 'completed')}".upper(),
        metadata_json=_json(options.get("metadata"), "metadata"),
        call_rewards=options.get("call_rewards"),
        excluded_call_ids=sorted(_ids(options.get("exclude") or (), "exclude")),
        received=None if received is None else pb.CallIds(call_ids=sorted(received)),
    )
    return pb.FinishRolloutRequest(rollout_id=rollout_id, outcome=outcome)


def delete(
    run: str | None, rollout_ids: Iterable[str] | None, finished_before: float | None
) -> pb.DeleteRolloutsRequest:
    ids = None if rollout_ids is None else _ids(rollout_ids, "rollout_ids")
    # On the wire, empty means "any": the caller who meant "none" would lose a whole run.
    if ids == [] or run == "":
        raise InvalidRequestError("run or rollout_ids is empty. Leave it out to match any.")
    return build(
        pb.DeleteRolloutsRequest, run=run, rollout_ids=ids, finished_before=finished_before
    )


def weight_version(version: int | str) -> pb.UpdateEnginesRequest:
    if not isinstance(version, int | np.integer | str):
        raise InvalidRequestError(f"A weight version is an integer or a string, not {version!r}.")
    return build(pb.UpdateEnginesRequest, weight_version=str(version))


def engines(field: str, urls: str | Iterable[str]) -> pb.UpdateEnginesRequest:
    return build(pb.UpdateEnginesRequest, **{field: _listed(urls)})


def _listed(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _require_known(options: Mapping[str, object], kind: type) -> None:
    for name in options.keys() - kind.__annotations__.keys():
        raise TypeError(f"Unexpected argument {name!r}. Known: {', '.join(kind.__annotations__)}.")


def _ids(ids: Iterable[str], name: str) -> list[str]:
    if isinstance(ids, str):
        raise InvalidRequestError(f"{name} must be a list of ids, not one string.")
    return list(ids)


def _json(value: object, name: str) -> str | None:
    try:
        return None if value is None else json.dumps(value, allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} cannot be written as JSON: {error}.") from None


def _plain(value: object) -> object:
    """Trainers hold NumPy numbers, and configs that are mappings but not dicts."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _compact(compact: StrategyLike | bool | None) -> pb.Strategy | None:
    if compact is None or isinstance(compact, bool):
        return pb.Strategy() if compact else None
    return to_strategy(compact)


def _token_ids(ids: npt.ArrayLike | None) -> bytes | None:
    if ids is None:
        return None
    try:
        given = np.asarray(ids)
    except ValueError:
        given = np.asarray(None)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise InvalidRequestError("token_ids must be a flat sequence of integers.")
    packed = given.astype("<i4")
    if (packed != given).any():
        raise InvalidRequestError("token_ids holds an id outside the vocabulary.")
    return packed.tobytes()
