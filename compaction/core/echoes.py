"""Digests by which a history is known again, whatever a harness does to it in echoing it."""

import base64
from collections.abc import Sequence
from hashlib import sha256
from itertools import chain

import msgspec

from compaction import v1 as pb
from compaction.core.content import set_aside
from compaction.core.errors import InvalidRequestError, LimitExceededError

_BYTES, _BASE64_PIECE = 16, 2**20
# Parsing more in one piece would hold up every other request, even from a thread.
MOST_VALUES = 100_000


class Said(msgspec.Struct, array_like=True, gc=False):
    """A message as a request holds it. Only new ones are worth making a pb.Message of."""

    role: str
    content: str = ""
    reasoning: str = ""
    # Each is an id, a name and JSON arguments.
    tool_calls: Sequence[tuple[str, str, str]] = ()
    tool_call_id: str = ""
    name: str = ""
    # Each is an offset in the content and base64 text, which an echo never needs decoded.
    images: Sequence[tuple[int, str]] = ()

    @classmethod
    def of(cls, reply: pb.Reply) -> "Said":
        """What a harness is given. The vendors have no place but text for a malformed call."""
        message = reply.message
        texts = [message.content, *(call.text for call in reply.malformed_tool_calls)]
        calls = [(call.id, call.name, call.arguments_json) for call in message.tool_calls]
        return cls("assistant", "\n".join(filter(None, texts)), message.reasoning, calls)

    @property
    def size(self) -> int:
        """In characters, without images."""
        texts = (self.role, self.content, self.reasoning, self.tool_call_id, self.name)
        return sum(map(len, chain(texts, *self.tool_calls)))

    def message(self, files: dict[bytes, bytes]) -> pb.Message:
        """It names its images by their digests, and adds them to `files`."""
        images = [pb.Image(offset=at, digest=set_aside(_file(t), files)) for at, t in self.images]
        return pb.Message(
            role=self.role,
            content=self.content,
            reasoning=self.reasoning,
            tool_calls=[pb.ToolCall(id=i, name=n, arguments_json=a) for i, n, a in self.tool_calls],
            tool_call_id=self.tool_call_id,
            name=self.name,
            images=images,
        )


def _file(text: str) -> bytes:
    """In pieces, between which other threads can run."""
    if not text:
        raise InvalidRequestError("An image needs its data.")
    pieces = (text[at : at + _BASE64_PIECE] for at in range(0, len(text), _BASE64_PIECE))
    try:
        return b"".join(base64.b64decode(piece, validate=True) for piece in pieces)
    except ValueError:
        raise InvalidRequestError("An image is not valid base64.") from None


def _number(text: str) -> int | float:
    """JavaScript writes 1.0 as 1."""
    value = float(text)
    return int(value) if value.is_integer() else value


_DECODER = msgspec.json.Decoder(float_hook=_number)
_ENCODER = msgspec.json.Encoder(order="sorted")
_pack = msgspec.msgpack.Encoder().encode


def require_few_values(json_text: str, what: str) -> None:
    """By a count that needs no parsing, and so takes in the commas and brackets of strings."""
    if len(json_text) > MOST_VALUES and sum(map(json_text.count, ",[{")) > MOST_VALUES:
        raise LimitExceededError(f"{what}: more than {MOST_VALUES} commas and brackets.")


def canonical(json_text: str) -> bytes:
    require_few_values(json_text, "The tools, or a tool call's arguments")
    try:
        return _ENCODER.encode(_DECODER.decode(json_text))
    except (msgspec.DecodeError, RecursionError):
        return json_text.encode()  # It matches nothing, and is refused as a new message.


def digest(*parts: bytes) -> bytes:
    return sha256(b"".join(parts)).digest()[:_BYTES]


def fingerprint(said: Said) -> bytes:
    """Of a reply: without its reasoning, and the spacing of its text and arguments."""
    if said.role != "assistant" or said.images:
        return digest(_pack(said))
    calls = [(key, name, canonical(arguments or "{}")) for key, name, arguments in said.tool_calls]
    return digest(_pack((said.content.strip(), calls)))


def thought(said: Said) -> bytes:
    reasoning = said.reasoning.strip() if said.role == "assistant" else ""
    return digest(reasoning.encode()) if reasoning else b""


def with_thought(plain: bytes, thought: bytes) -> bytes:
    """Reasoning may be left out of an echo. If it is there, it must be what was sampled."""
    return digest(plain, thought) if thought else plain
