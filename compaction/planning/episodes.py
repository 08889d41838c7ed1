"""Episodes to replay: a server's recorded rollouts, or chat transcripts."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from compaction import Client, messages
from compaction import v1 as pb
from compaction.chat.chat import Chat
from compaction.chat.imitation import imitate
from compaction.chat.model import ChatModel
from compaction.chat.pinned import require_pinned
from compaction.core.context import tools_of
from compaction.core.errors import CompactionError, InvalidRequestError, SettingsMismatchError
from compaction.core.limits import Limits
from compaction.core.tokens import unpack
from compaction.core.tree import HTTP_SUFFIX
from compaction.service.checks import check_message, load_tools

logger = logging.getLogger(__name__)


class Exchange(NamedTuple):
    request: pb.CompactAndGenerateRequest
    reply_ids: list[int]
    # What later messages call the reply's tool calls, if not what the service will.
    tool_call_ids: Sequence[str] = ()
    finish_reason: pb.FinishReason = pb.FINISH_REASON_STOP
    trained: bool = True


@dataclass
class Episode:
    start: pb.StartRolloutRequest
    exchanges: list[Exchange] = field(default_factory=list)


def recorded(
    client: Client, rollout_ids: Iterable[str], model: ChatModel, any_template: bool
) -> Iterator[Episode]:
    """Each rollout's actions. Its own summaries and compactions are left out."""
    for rollout_id in rollout_ids:
        settings = client.get_rollout(rollout_id).settings
        require_pinned(model.tokenizer, settings)
        if not any_template and settings.template_digest != model.template_digest:
            raise SettingsMismatchError(
                f"Rollout {rollout_id!r} was served with another template than the model's own. "
                "Give that one as --chat-template."
            )
        try:
            yield _recorded(client, rollout_id, settings)
        except InvalidRequestError as error:
            logger.warning("Skipping %r: %s", rollout_id, error)


def _recorded(client: Client, rollout_id: str, settings: pb.RolloutSettings) -> Episode:
    settings.sampling.ClearField("routed_experts")  # No model runs, so there are none.
    episode = Episode(
        pb.StartRolloutRequest(
            rollout_id=rollout_id,
            tools_json=settings.tools_json,
            chat_template_kwargs_json=settings.chat_template_kwargs_json,
            sampling=settings.sampling,
        )
    )
    traces = client.get_traces(rollout_id)
    spans = [span for trace in traces for span in trace.spans]
    files = {image.digest: image.data for trace in traces for image in trace.images}
    trained, behind_summary = {span.call_id for span in spans if not span.excluded}, {}
    for call in (view.proto for view in client.list_calls(rollout_id)):
        if call.purpose == pb.PURPOSE_SUMMARY:
            behind_summary[call.call_id] = call.parent_call_id
            continue
        request = _request(call, behind_summary.get(call.parent_call_id, call.parent_call_id))
        _attach(request, files)
        reply = (list(unpack(call.reply.token_ids)), (), call.reply.finish_reason)
        episode.exchanges.append(Exchange(request, *reply, call.call_id in trained))
    return episode


def _request(call: pb.Call, parent_call_id: str) -> pb.CompactAndGenerateRequest:
    if not (parent_call_id or call.messages):
        raise InvalidRequestError("it is made of token ids, which no strategy can compact.")
    return pb.CompactAndGenerateRequest(
        call_id=_replayable(call.call_id),
        parent_call_id=_replayable(parent_call_id),
        messages=call.messages,
        replace_history=call.replaces_history,
        tools_json=tools_of(call) if call.replaces_history or not parent_call_id else None,
    )


def _replayable(call_id: str) -> str:
    """No client may choose an id like those that the service gives to calls over HTTP."""
    return call_id.replace(HTTP_SUFFIX, "@http")


def _attach(request: pb.CompactAndGenerateRequest, files: dict[bytes, bytes]) -> None:
    for image in (image for message in request.messages for image in message.images):
        if image.digest not in files:
            raise InvalidRequestError("it has an image that is in none of its traces.")
        image.data, image.digest = files[image.digest], b""


def transcripts(path: str, model: ChatModel) -> Iterator[Episode]:
    """A line is a list of OpenAI-shaped messages, or an object with "messages" and "tools"."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        yield _transcript(f"line {number}", json.loads(line), model)
                except (ValueError, RecursionError, CompactionError) as error:
                    logger.warning("Skipping %s, line %d: %s", path, number, error)
    except (OSError, UnicodeError) as error:
        raise InvalidRequestError(f"Cannot read {path}: {error}") from None


def _transcript(name: str, row: object, model: ChatModel) -> Episode:
    fields = row if isinstance(row, dict) else {"messages": row}
    if not isinstance(items := fields.get("messages"), list):
        raise InvalidRequestError('it must be a list of messages, or an object with "messages".')
    tools, limits = fields.get("tools") or [], Limits(pb.Limits())
    tools_json = tools if isinstance(tools, str) else json.dumps(tools)  # Data sets hold both.
    chat = model.chat("", load_tools(tools_json, limits), 0)
    episode = Episode(pb.StartRolloutRequest(rollout_id=name, tools_json=tools_json))
    request = pb.CompactAndGenerateRequest(call_id="1")
    for index, item in enumerate(items):
        message = messages.to_proto(_known_keys(item), f"messages[{index}]")
        check_message(message, f"messages[{index}]", limits)
        if message.role != "assistant" or not (request.messages or episode.exchanges):
            request.messages.append(message)
            continue
        tool_call_ids = [call.id for call in message.tool_calls]
        episode.exchanges.append(Exchange(request, _reply_ids(chat, message), tool_call_ids))
        following = str(len(episode.exchanges) + 1)
        request = pb.CompactAndGenerateRequest(call_id=following, parent_call_id=request.call_id)
    if not episode.exchanges:
        raise InvalidRequestError("it has no assistant message to replay.")
    return episode


def _known_keys(item: object) -> object:
    """Data sets hang their own fields on messages."""
    if not isinstance(item, dict):
        return item
    known = {key: value for key, value in item.items() if key in messages.KEYS}
    return {"reasoning": item.get("thinking")} | known


def _reply_ids(chat: Chat, message: pb.Message) -> list[int]:
    """Transcripts often hold a reply as it was sampled, with its tags in the content."""
    thought, closed, content = message.content.partition("</think>")
    if closed and not message.reasoning:
        message.reasoning = thought.strip().removeprefix("<think>").strip()
        message.content = content.lstrip("\n")
    message.markers = True
    return imitate(chat, message) or [min(chat.stop_ids, default=0)]
