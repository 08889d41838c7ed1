"""Anthropic's Messages."""

from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct

from compaction import v1 as pb
from compaction.api.anthropic_blocks import Message, Text, messages, system, use_id
from compaction.api.bodies import Fields
from compaction.api.dialect import SAMPLING, Json, constraints
from compaction.core.echoes import Said
from compaction.core.errors import CompactionError, ContextOverflowError
from compaction.core.limits import decode
from compaction.service.harness import Ask

KEEP_ALIVE = b'event: ping\ndata: {"type": "ping"}\n\n'

_HARMLESS = {
    *("model", "metadata", "cache_control", "service_tier", "speed", "inference_geo"),
    *("diagnostics", "user_profile_id", "workspace_id"),
}
_NEUTRAL: dict[str, list[Any]] = {
    "tool_choice": [{"type": "auto"}, {"type": "auto", "disable_parallel_tool_use": False}],
    "context_management": [{}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}],
}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
# For each kind of block: the field that a stream sends after its start, and how.
_DELTAS = {
    "thinking": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "tool_use": ("input", "input_json_delta", "partial_json"),
}


class _Tool(Struct, forbid_unknown_fields=True):
    name: str
    input_schema: Json
    description: str | None = None
    type: Literal["custom"] | None = None
    strict: bool | None = None
    input_examples: list[Json] | None = None
    cache_control: Any = None
    eager_input_streaming: bool | None = None

    def function(self) -> Json:
        named = {"name": self.name, "description": self.description}
        more = {"strict": self.strict, "input_examples": self.input_examples}
        fields = named | {"parameters": self.input_schema} | more
        return {key: value for key, value in fields.items() if value is not None}


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]


class _Output(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    format: None = None


def ask(fields: Fields) -> Ask:
    options, tools = (
        fields.take("chat_template_kwargs", Json) or {},
        fields.take("tools", list[_Tool]),
    )
    functions = [tool.function() for tool in tools or ()]
    shaped = [{"type": "function", "function": function} for function in functions]
    overridden = constraints(functions)
    if thinking := fields.take("thinking", _Thinking):
        if thinking.type == "disabled":
            options["enable_thinking"] = False
        else:  # Whether and how long the model thinks is for its template and itself to say.
            overridden.append("thinking")
    if (output := fields.take("output_config", _Output)) and output.effort:
        options["reasoning_effort"] = output.effort
    asked = Ask(
        system(fields.take("system", str | list[Text])),
        tools_json=None if tools is None else msgspec.json.encode(shaped).decode(),
        sampling=fields.given(SAMPLING),
        constraints=overridden,
        stop=fields.take("stop_sequences", list[str]) or (),
        chat_template_kwargs=options,
        stream=bool(fields.take("stream", bool)),
        prefills=True,
    )
    fields.refuse_rest(_HARMLESS, _NEUTRAL)
    return asked


def said(raw: memoryview, what: str) -> list[Said]:
    return messages(decode(raw, Message, what))


def reply(call: pb.Call, model: str) -> Json:
    said, usage = Said.of(call.reply), call.usage
    blocks: list[Json] = []
    if said.reasoning:
        blocks.append({"type": "thinking", "thinking": said.reasoning, "signature": "unsigned"})
    if said.content:
        blocks.append({"type": "text", "text": said.content})
    for key, name, arguments in said.tool_calls:
        blocks.append(
            {"type": "tool_use", "id": use_id(key), "name": name, "input": msgspec.Raw(arguments)}
        )
    reason, sequence = _stop(call)
    return {
        "id": call.call_id,
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": blocks,
        "stop_reason": reason,
        "stop_sequence": sequence,
        "usage": {"input_tokens": usage.prompt_tokens, "output_tokens": usage.sampled_tokens},
    }


def _stop(call: pb.Call) -> tuple[str, str | None]:
    if call.reply.finish_reason == pb.FINISH_REASON_LENGTH:
        return "max_tokens", None
    if call.reply.message.tool_calls:
        return "tool_use", None
    text = call.reply.text
    found = [stop for stop in call.sampling.stop if stop in text]
    return ("stop_sequence", min(found, key=text.find)) if found else ("end_turn", None)


def events(reply: Json, ask: Ask) -> bytes:
    stop = {key: reply[key] for key in ("stop_reason", "stop_sequence")}
    begun = {"content": [], "usage": reply["usage"] | {"output_tokens": 0}} | dict.fromkeys(stop)
    sent: list[Json] = [{"type": "message_start", "message": reply | begun}]
    for index, block in enumerate(reply["content"]):
        field, kind, key = _DELTAS[block["type"]]
        empty, text = ({}, bytes(block[field]).decode()) if field == "input" else ("", block[field])
        sent += [
            {
                "type": "content_block_start",
                "index": index,
                "content_block": block | {field: empty},
            },
            {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: text}},
            {"type": "content_block_stop", "index": index},
        ]
    sent.append({"type": "message_delta", "delta": stop, "usage": reply["usage"]})
    return b"".join(map(event, [*sent, {"type": "message_stop"}]))


def event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), msgspec.json.encode(data))


def error(error: CompactionError, status: int, window: int) -> Json:
    # Harnesses look for these words.
    text = f"prompt is too long: {error}" if isinstance(error, ContextOverflowError) else str(error)
    kind = _ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": text}}


def card(model: str, created: float, window: int) -> Json:
    known = {"id": model, "type": "model", "display_name": model, "lifecycle": "active"}
    return known | {"created_at": datetime.fromtimestamp(created, UTC), "max_input_tokens": window}


def listing(card: Json) -> Json:
    return {"data": [card], "has_more": False, "first_id": card["id"], "last_id": card["id"]}
