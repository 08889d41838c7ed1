"""Bounds the calls in flight, and so their memory. A call that waits holds only its request."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from compaction import v1 as pb
from compaction.core.errors import UnavailableError

# Of a request that is not tokenized yet, and of images that take as much memory as a token.
_REQUEST_BYTES_A_TOKEN, _IMAGE_BYTES_A_TOKEN = 4, 8


def weight(tokens: int, progress: pb.Progress) -> int:
    """Of a context, in tokens."""
    return tokens + progress.image_bytes // _IMAGE_BYTES_A_TOKEN


class Gate:
    """First come, first served. A call that alone is past a bound runs, or waits, alone."""

    def __init__(self, limits: pb.Limits) -> None:
        self._limits = limits
        self._calls = self._tokens = self._waiting_bytes = 0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def admit(self, parent_weight: int, request_bytes: int) -> AsyncIterator[None]:
        tokens = parent_weight + request_bytes // _REQUEST_BYTES_A_TOKEN
        if self._waiting_bytes or not self._has_room(tokens):
            await self._wait(tokens, request_bytes)
        self._calls, self._tokens = self._calls + 1, self._tokens + tokens
        try:
            yield
        finally:
            self._calls, self._tokens = self._calls - 1, self._tokens - tokens
            self._freed.set()

    async def _wait(self, tokens: int, size: int) -> None:
        if self._waiting_bytes and self._waiting_bytes + size > self._limits.bytes_waiting:
            raise UnavailableError("Too many bytes of requests are waiting (limits.bytes_waiting).")
        self._waiting_bytes += size
        try:
            async with self._queue:
                while not self._has_room(tokens):
                    self._freed.clear()
                    await self._freed.wait()
        finally:
            self._waiting_bytes -= size

    def _has_room(self, tokens: int) -> bool:
        most = self._limits
        fits = self._calls < most.calls_in_flight and self._tokens + tokens <= most.tokens_in_flight
        return fits or not self._calls
