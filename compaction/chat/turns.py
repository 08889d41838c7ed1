"""Messages as the dicts that templates read, in marked text."""

import json
import re
import secrets
import string
from collections.abc import Sequence
from typing import Any

from compaction import v1 as pb
from compaction.chat.dialect import Dialect
from compaction.chat.markers import Markers
from compaction.chat.sandbox import to_json
from compaction.chat.template import IMAGE, Turn
from compaction.core.content import around_images
from compaction.core.steps import RESULT_TAGS

# Sentinels show where a template put something. They never reach a prompt.
SENTINEL = f"z{secrets.token_hex(6)}"
REPLY_END = f"{SENTINEL}end"
BESIDE_CALL = f"{SENTINEL}text"
NOTHING = f"{SENTINEL}nothing"

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_OPEN, _CLOSE = RESULT_TAGS
_SEAM = re.compile(rf"({_CLOSE}\s*{_OPEN})")


def turns_of(dialect: Dialect, entries: Sequence[pb.Entry], tagged: bool = False) -> list[Turn]:
    """Where roles must alternate, a summary shares one message with the users' beside it."""
    turns = [turn(dialect, e, f"{SENTINEL}{n}" if tagged else "") for n, e in enumerate(entries)]
    if not (dialect.alternates and any(entry.summary for entry in entries)):
        return turns
    joined: list[Turn] = []
    for one in turns:
        if joined and joined[-1]["role"] == one["role"] == "user":
            joined[-1]["content"] += f"\n\n{one['content']}"
        else:
            joined.append(one)
    return joined


def turn(dialect: Dialect, entry: pb.Entry, tag: str = "") -> Turn:
    """With a `tag`, each part of the message that must reach the prompt ends in it; see `tags`."""
    message, markers = entry.message, dialect.markers
    result: Turn = {"role": message.role, "content": _content(markers, entry)}
    if dialect.refuses_empty_replies and entry.edited and not message.tool_calls:
        result["content"] = result["content"] or NOTHING
    if tag and (message.content or not message.tool_calls):
        result["content"] += f"{tag}c"
    if message.reasoning:
        reasoning = markers.hide(message.reasoning) + (tag and f"{tag}r")
        result |= dict.fromkeys(REASONING_KEYS, reasoning)
    if message.tool_call_id:
        result["tool_call_id"] = markers.hide(message.tool_call_id)
    if message.name:
        result["name"] = markers.hide(message.name)
    if not (calls := message.tool_calls):
        return result
    values = [
        {"x": f"{tag}t{n}t"} if tag else markers.hide_in(json.loads(call.arguments_json or "{}"))
        for n, call in enumerate(calls)
    ]
    return _with_calls(dialect, result, calls, values)


def tags(message: pb.Message, tag: str) -> dict[str, str]:
    """What `turn` tags, by the tag's text."""
    parts = {f"{tag}t{n}t": "a tool call" for n in range(len(message.tool_calls))}
    if message.content or not message.tool_calls:
        parts[f"{tag}c"] = "the content"
    if message.reasoning:
        parts[f"{tag}r"] = "the reasoning"
    return parts


def stand_in(dialect: Dialect, reply: pb.Message) -> Turn:
    """A reply reduced to its shape, with REPLY_END as the last thing that the model wrote.

    Calls keep their ids and names, because some templates look a result's tool up by them.
    """
    calls = reply.tool_calls
    text = dialect.markers.hide(reply.content) if dialect.reads_replies else ""
    if not (calls and dialect.writes_calls):
        return {"role": "assistant", "content": text + REPLY_END}
    result = {"role": "assistant", "content": text + BESIDE_CALL if reply.content.strip() else ""}
    values = [{"x": "x"}] * (len(calls) - 1) + [{"x": REPLY_END}]
    return _with_calls(dialect, result, calls, values)


def _with_calls(
    dialect: Dialect, result: Turn, calls: Sequence[pb.ToolCall], values: list[Any]
) -> Turn:
    hide = dialect.markers.hide
    for call, value in zip(calls[:], values, strict=True):  # A list is quicker to go through.
        if not dialect.writes_calls and (written := dialect.parser.calls.written):
            fields = {"name": to_json(hide(call.name)), "arguments": to_json(value)}
            text = string.Template(written).safe_substitute(fields)
            result["content"] += f"\n{text}" if result["content"] else text
            continue
        arguments = to_json(value) if dialect.arguments_as_text else value
        function = {"name": hide(call.name), "arguments": arguments}
        result.setdefault("tool_calls", []).append(
            {"id": hide(call.id), "type": "function", "function": function}
        )
    return result


def _content(markers: Markers, entry: pb.Entry) -> str:
    message = entry.message
    content = IMAGE.join(around_images(message)) if message.images else message.content
    if message.markers:
        return content
    if message.role == "user" and not entry.summary:
        return _hide_inside_wrappers(markers, content)
    if entry.written.pieces:
        return markers.from_pieces(entry.written.pieces)
    return markers.hide(content)


def _hide_inside_wrappers(markers: Markers, content: str) -> str:
    """Many harnesses wrap tool results in <tool_response> themselves, in a user message.

    The outermost tags, and the seams between results, are theirs. The rest is text.
    """
    before, _, rest = content.partition(_OPEN)
    inside, closed, after = rest.rpartition(_CLOSE)
    if not closed:
        return markers.hide(content)
    pieces = (part if n % 2 else markers.hide(part) for n, part in enumerate(_SEAM.split(inside)))
    return markers.hide(before) + _OPEN + "".join(pieces) + _CLOSE + markers.hide(after)
