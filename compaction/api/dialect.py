"""What a vendor's dialect provides, and what the dialects share."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from compaction import v1 as pb
from compaction.api.bodies import Fields
from compaction.core.echoes import Said
from compaction.core.errors import CompactionError
from compaction.service.harness import Ask

Json = dict[str, Any]

NOT_FETCHED = "An image must be in the request, as base64. The service fetches no URL or file."

# OpenAI's and Anthropic's own, and those that vLLM adds.
SAMPLING = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "max_tokens": int,
    "seed": int,
}


class Dialect(Protocol):
    """A module that only converts."""

    KEEP_ALIVE: bytes

    def ask(self, fields: Fields) -> Ask: ...
    def said(self, raw: memoryview, what: str) -> list[Said]: ...
    def reply(self, call: pb.Call, model: str) -> Json: ...
    def events(self, reply: Json, ask: Ask) -> bytes: ...
    def error(self, error: CompactionError, status: int, window: int) -> Json: ...
    def event(self, data: Json) -> bytes: ...
    def card(self, model: str, created: float, window: int) -> Json: ...
    def listing(self, card: Json) -> Json: ...


class Image(NamedTuple):
    base64: str


def joined(parts: Iterable[str | Image]) -> tuple[str, tuple[tuple[int, str], ...]]:
    """The text of the parts, and each Image with its offset in that text."""
    texts, images, length = [], [], 0
    for part in parts:
        if isinstance(part, Image):
            images.append((length, part.base64))
        else:
            texts.append(part)
            length += len(part)
    return "".join(texts), tuple(images)


def constraints(tools: Iterable[Json]) -> list[str]:
    """`strict` asks for constrained decoding. SDKs set it unasked, so it is overridden."""
    return ["strict"] if any(tool.get("strict") for tool in tools) else []
