"""Digests by which a history is known again, whatever a harness does to it in echoing it."""

from collections.abc import Sequence
from hashlib import sha256
from itertools import accumulate

import msgspec

from compaction import v1 as pb

_BYTES = 16


def _number(text: str) -> int | float:
    """JavaScript writes 1.0 as 1."""
    value = float(text)
    return int(value) if value.is_integer() else value


_DECODER = msgspec.json.Decoder(float_hook=_number)
_ENCODER = msgspec.json.Encoder(order="sorted")


def canonical(json_text: str) -> bytes:
    try:
        return _ENCODER.encode(_DECODER.decode(json_text))
    except (msgspec.DecodeError, RecursionError):
        return json_text.encode()  # It matches nothing, and is refused as a new message.


def digest(*parts: bytes) -> bytes:
    return sha256(b"".join(parts)).digest()[:_BYTES]


def fingerprint(message: pb.Message) -> bytes:
    """Of a reply: without its reasoning, and the spacing of its text and arguments."""
    if message.role != "assistant":
        return digest(message.SerializeToString())
    calls = [(c.id, c.name, canonical(c.arguments_json or "{}")) for c in message.tool_calls]
    return digest(msgspec.msgpack.encode((message.content.strip(), calls)))


def chain(prints: Sequence[bytes]) -> list[bytes]:
    """The digest of each prefix of a history, by the index of its last message."""
    return list(accumulate(prints, digest, initial=b""))[1:]


def with_reasoning(plain: bytes, message: pb.Message) -> bytes:
    """Reasoning may be left out of an echo. If it is there, it must be what was sampled."""
    reasoning = message.reasoning.strip()
    return digest(plain, reasoning.encode()) if reasoning else plain
