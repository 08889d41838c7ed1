"""Token ids in the two forms that they are kept in: packed bytes, and ready-made JSON."""

import struct
from collections.abc import Sequence

import msgspec

from compaction.core.errors import InvalidRequestError

WIDTH = 4
_CHUNK_BYTES = 16384


def pack(ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(ids)}i", *ids)


def pack_logprobs(logprobs: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(logprobs)}f", *logprobs)


def unpack(packed: bytes) -> tuple[int, ...]:
    if len(packed) % WIDTH:
        raise InvalidRequestError(f"token_ids has {len(packed)} bytes; each id takes {WIDTH}.")
    return struct.unpack(f"<{len(packed) // WIDTH}i", packed)


class Prompt(msgspec.Struct, frozen=True, gc=False):
    """Ids as the comma-separated text that an engine is sent, so each is encoded only once.

    A prompt shares its chunks with the one it extends: extending costs only what is added.
    """

    chunks: tuple[bytes, ...] = ()
    length: int = 0

    def extend(self, ids: Sequence[int]) -> "Prompt":
        if not ids:
            return self
        text = (b"," if self.length else b"") + msgspec.json.encode(ids)[1:-1]
        chunks = self.chunks
        if chunks and len(chunks[-1]) < _CHUNK_BYTES:
            chunks, text = chunks[:-1], chunks[-1] + text
        return Prompt((*chunks, text), self.length + len(ids))

    def json(self) -> bytes:
        return b"".join((b"[", *self.chunks, b"]"))

    def ids(self) -> list[int]:
        return msgspec.json.decode(self.json(), type=list[int])
