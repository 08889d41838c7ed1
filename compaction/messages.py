"""OpenAI-shaped dicts to protobuf messages and back."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from compaction import v1 as pb
from compaction.core.content import around_images
from compaction.core.errors import InvalidRequestError

KEYS = (
    "role",
    "content",
    "reasoning",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
    "name",
    "markers",
)
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")


def to_proto(message: object, where: str) -> pb.Message:
    if not isinstance(message, Mapping):
        raise InvalidRequestError(f"{where} must be a dict, not {type(message).__name__}.")
    # SDKs dump fields that they did not use, such as "refusal": None. Those say nothing.
    for key, value in message.items():
        if key not in KEYS and value not in (None, []):
            raise InvalidRequestError(
                f"{where} has the unknown key {key!r}. Keys: {', '.join(KEYS)}."
            )
    if "content" not in message and message.get("role") != "assistant":
        raise InvalidRequestError(f"{where} has no content.")
    try:
        content, images = _content(message.get("content"))
        return pb.Message(
            role=_text(message.get("role"), "role"),
            content=content,
            images=images,
            reasoning=_reasoning(message),
            tool_calls=[_tool_call(call) for call in message.get("tool_calls") or ()],
            tool_call_id=_text(message.get("tool_call_id"), "tool_call_id"),
            name=_text(message.get("name"), "name"),
            markers=message.get("markers") or False,
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{where}: {error}.") from None


def to_dict(message: pb.Message) -> dict[str, Any]:
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": tool_calls(message),
        "tool_call_id": message.tool_call_id,
        "name": message.name,
        "markers": message.markers,
    }
    given = {key: value for key, value in optional.items() if value}
    content = _parts(message) if message.images else message.content
    return {"role": message.role, "content": content, **given}


def image_bytes(url: object) -> bytes:
    return base64.b64decode(image_base64(url))


def image_base64(url: object) -> str:
    """The service fetches no URL and reads no file that a request names."""
    if not (isinstance(url, str) and (head := _DATA_URL.match(url))):
        raise ValueError("an image must be its bytes, or a data URL in base64; nothing is fetched")
    return url[head.end() :]


def tool_calls(message: pb.Message) -> list[dict[str, Any]]:
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments_json},
        }
        for call in message.tool_calls
    ]


def _text(value: object, name: str) -> str:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value or ""


def _content(content: object) -> tuple[str, list[pb.Image]]:
    if not isinstance(content, list):
        return _text(content, "content"), []
    texts, images, length = [], [], 0
    for part in content:
        if isinstance(part, Mapping) and part.get("type") == "text":
            texts.append(_text(part.get("text"), "text"))
            length += len(texts[-1])
        else:
            images.append(_image(part, length))
    return "".join(texts), images


def _image(part: object, offset: int) -> pb.Image:
    match part:
        case {"type": "image", "image": bytes(data)}:
            return pb.Image(data=data, offset=offset)
        case {"type": "image", "digest": str(digest)}:
            return pb.Image(digest=bytes.fromhex(digest), offset=offset)
        case (
            {"type": "image_url", "image_url": {"url": url} | url}
            | {"type": "image", "image": url}
            | {"type": "image", "url": url}
        ):
            return pb.Image(data=image_bytes(url), offset=offset)
    raise ValueError(
        'content can hold only parts like {"type": "text", "text": ...}, {"type": "image", '
        '"image": BYTES} and {"type": "image_url", "image_url": {"url": DATA_URL}}'
    )


def _parts(message: pb.Message) -> list[dict[str, Any]]:
    first, *rest = around_images(message)
    parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
    for image, text in zip(message.images, rest, strict=True):
        source = {"image": image.data} if image.data else {"digest": image.digest.hex()}
        parts += [{"type": "image", **source}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""]


def _reasoning(message: Mapping[str, Any]) -> str:
    given = {_text(message.get(key), key) for key in ("reasoning", "reasoning_content")} - {""}
    if len(given) > 1:
        raise ValueError("reasoning and reasoning_content differ")
    return given.pop() if given else ""


def _tool_call(call: object) -> pb.ToolCall:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise ValueError('a tool call is {"id": ..., "function": {"name": ..., "arguments": ...}}')
    arguments = function.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return pb.ToolCall(
        id=_text(call.get("id"), "id"),
        name=_text(function.get("name"), "name"),
        arguments_json=arguments,
    )
