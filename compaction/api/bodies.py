"""A request's JSON body, read field by field so that no field goes unnoticed."""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web

from compaction import v1 as pb
from compaction.core.echoes import require_few_values
from compaction.core.errors import InvalidRequestError, LimitExceededError, UnavailableError
from compaction.core.limits import decode


class TooLargeError(LimitExceededError):
    pass


class Bodies:
    """Bounds the bytes of the bodies in hand. No one rollout can take all the room."""

    def __init__(self, limits: pb.Limits) -> None:
        self._largest, self._share = (
            limits.message_bytes,
            max(limits.message_bytes, limits.bytes_waiting),
        )
        self._room = self._share + limits.bytes_waiting
        self._held: Counter[int] = Counter()

    @asynccontextmanager
    async def read(self, request: web.Request, rollout: int) -> AsyncIterator[bytearray]:
        """aiohttp's own `read` ends by copying the body in one step, and ignores Content-Length."""
        body = bytearray()
        try:
            self._check_size(request.content_length or 0)
            while piece := await _piece(request):
                self._check_size(len(body) + len(piece))
                self._take(rollout, len(piece))
                body += piece
            yield body
        finally:
            self._take(rollout, -len(body))

    def _check_size(self, size: int) -> None:
        if size > (most := self._largest):
            raise TooLargeError(
                f"The body is past the limit of {most} bytes (limits.message_bytes)."
            )

    def _take(self, rollout: int, size: int) -> None:
        if size > min(self._room, self._share - self._held[rollout]):
            raise UnavailableError(
                "Too many bytes of requests are being read (limits.bytes_waiting)."
            )
        self._room -= size
        self._held[rollout] += size
        if not self._held[rollout]:
            del self._held[rollout]


async def _piece(request: web.Request) -> bytes:
    try:
        return await request.content.readany()
    except web.RequestPayloadError:
        raise InvalidRequestError("The body is not encoded as its headers say.") from None


class Fields:
    def __init__(self, body: bytes) -> None:
        self._left: dict[str, msgspec.Raw] = decode(body, dict[str, msgspec.Raw], "The body")

    def take(self, name: str, kind: Any) -> Any:
        """None if the field is missing or null."""
        raw = self._left.pop(name, b"null")
        require_few_values(str(raw, "latin-1"), name[:64])
        return decode(raw, kind | None, name[:64])

    def given(self, kinds: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: self.take(name, kinds[name]) for name in kinds.keys() & self._left.keys()}
        return {name: value for name, value in values.items() if value is not None}

    def refuse_rest(self, harmless: Collection[str], neutral: Mapping[str, list[Any]]) -> None:
        """`harmless` fields never change a reply, and `neutral` ones do not at those values."""
        for name in [name for name in self._left if name not in harmless]:
            allowed = neutral.get(name, [])
            if self.take(name, Any) not in [None, *allowed]:
                only = f" other than {msgspec.json.encode(allowed[0]).decode()}" if allowed else ""
                raise InvalidRequestError(
                    f"This service cannot honour `{name[:64]}`{only}, and ignoring it could "
                    "change the result. Leave it out."
                )
