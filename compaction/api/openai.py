"""OpenAI's Chat Completions."""

import time
from typing import Literal

import msgspec
from msgspec import Struct

from compaction import v1 as pb
from compaction.api.bodies import Fields
from compaction.api.dialect import NOT_FETCHED, SAMPLING, Image, Json, constraints, joined
from compaction.core.echoes import Said
from compaction.core.errors import (
    CompactionError,
    ContextOverflowError,
    InvalidRequestError,
    UnauthenticatedError,
)
from compaction.core.limits import decode
from compaction.messages import image_base64, tool_calls
from compaction.service.harness import Ask

KEEP_ALIVE = b": keep-alive\n\n"

_HARMLESS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_NEUTRAL: Json = {
    "n": [1],
    "tool_choice": ["auto"],
    "parallel_tool_calls": [True],
    "response_format": [{"type": "text"}],
    "logprobs": [False],
    "top_logprobs": [0],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "verbosity": ["medium"],
}
_WITHOUT_TOOLS: Json = _NEUTRAL | {
    "tool_choice": ["auto", "none"],
    "parallel_tool_calls": [True, False],
}


class _Text(Struct, tag="text", gc=False):
    text: str


class _Url(Struct, gc=False):
    url: str


class _Image(Struct, tag="image_url", gc=False):
    image_url: _Url | str


class _Function(Struct, gc=False):
    name: str
    arguments: str | Json | None = None


class _Call(Struct, gc=False):
    function: _Function
    id: str | None = None


class _Message(Struct, gc=False):
    """Other keys are a harness's own notes, or cache markers."""

    role: str
    content: str | list[_Text | _Image] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    # The model would not get what these hold.
    audio: None = None
    function_call: None = None
    refusal: Literal[""] | None = None


def ask(fields: Fields) -> Ask:
    sampling, options = fields.given(SAMPLING), fields.take("chat_template_kwargs", Json) or {}
    if (most := fields.take("max_completion_tokens", int)) is not None:
        sampling["max_tokens"] = most
    stop, tools = fields.take("stop", str | list[str]) or [], fields.take("tools", list[Json])
    functions = list(map(_function, tools or ()))
    asked = Ask(
        tools_json=None if tools is None else msgspec.json.encode(tools).decode(),
        sampling=sampling,
        constraints=constraints(functions),
        stop=[stop] if isinstance(stop, str) else stop,
        chat_template_kwargs=options | fields.given({"reasoning_effort": str}),
        stream=bool(fields.take("stream", bool)),
        stream_usage=bool((fields.take("stream_options", Json) or {}).get("include_usage")),
    )
    fields.refuse_rest(_HARMLESS, _NEUTRAL if tools else _WITHOUT_TOOLS)
    return asked


def _function(tool: Json) -> Json:
    """Takes the cache markers out of `tool`."""
    function = tool.get("function")
    if not isinstance(function, dict):
        raise InvalidRequestError('Each tool must be {"type": "function", "function": {...}}.')
    for holder in (tool, function):
        holder.pop("cache_control", None)
    return function


def said(raw: memoryview, what: str) -> list[Said]:
    message: _Message = decode(raw, _Message, what)
    said, content = Said(message.role), message.content or ""
    if isinstance(content, str):
        said.content = content
    else:
        said.content, said.images = joined(map(_part, content))
    said.reasoning = message.reasoning_content or message.reasoning or ""
    if message.reasoning and message.reasoning != said.reasoning:
        raise InvalidRequestError("A message's reasoning and reasoning_content differ.")
    if message.tool_calls:
        said.tool_calls = list(map(_call, message.tool_calls))
    said.tool_call_id, said.name = message.tool_call_id or "", message.name or ""
    return [said]


def _part(part: _Text | _Image) -> str | Image:
    if isinstance(part, _Text):
        return part.text
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
    try:
        return Image(image_base64(url))
    except ValueError:
        raise InvalidRequestError(NOT_FETCHED) from None


def _call(call: _Call) -> tuple[str, str, str]:
    arguments = call.function.arguments or "{}"
    if not isinstance(arguments, str):
        arguments = msgspec.json.encode(arguments).decode()
    return call.id or "", call.function.name, arguments


def reply(call: pb.Call, model: str) -> Json:
    said, usage = Said.of(call.reply), call.usage
    message: Json = {"role": "assistant", "content": said.content}
    if said.reasoning:
        message["reasoning_content"] = said.reasoning
    if said.tool_calls:
        message |= {"content": said.content or None, "tool_calls": tool_calls(call.reply.message)}
    cut = call.reply.finish_reason == pb.FINISH_REASON_LENGTH
    reason = "length" if cut else "tool_calls" if said.tool_calls else "stop"
    return {
        "id": call.call_id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.sampled_tokens,
            "total_tokens": usage.prompt_tokens + usage.sampled_tokens,
        },
    }


def events(reply: Json, ask: Ask) -> bytes:
    (choice,) = reply["choices"]
    head = reply | {"object": "chat.completion.chunk", "usage": None}
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls)]
    chunks = [
        head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if ask.stream_usage:
        chunks.append(head | {"choices": [], "usage": reply["usage"]})
    return b"".join(map(event, chunks)) + b"data: [DONE]\n\n"


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def error(error: CompactionError, status: int, window: int) -> Json:
    code, text = error.reason.lower(), str(error)
    if isinstance(error, ContextOverflowError):  # Harnesses look for this code, or these words.
        code = "context_length_exceeded"
        text = f"This model's maximum context length is {window} tokens. {text}"
    elif isinstance(error, UnauthenticatedError):
        code = "invalid_api_key"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": text, "type": kind, "param": None, "code": code}}


def card(model: str, created: float, window: int) -> Json:
    known = {"id": model, "object": "model", "created": int(created), "owned_by": "compaction"}
    return known | {"max_model_len": window}


def listing(card: Json) -> Json:
    return {"object": "list", "data": [card]}
