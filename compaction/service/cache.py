"""What a call needs from earlier ones, kept in memory as far as it fits.

Everything here is immutable, committed, and keyed by the store's own keys or by its content. Any of
it can be loaded again, so a restart or an eviction loses nothing.
"""

import asyncio
from collections.abc import Hashable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

from cachetools import LRUCache

from compaction import v1 as pb
from compaction.chat.chat import Chat
from compaction.core.context import Context
from compaction.service import gate
from compaction.service.metrics import Metrics
from compaction.service.pins import Pins
from compaction.store import images, records, rollouts
from compaction.store.database import Connection, Database
from compaction.store.rollouts import Row

# Parsed JSON takes about this many times the memory of its text.
PARSED = 12
_OVERHEAD = 4096
_BOOKMARKS = object()
_Sized = LRUCache[Hashable, tuple[Any, int]]


class Cache:
    def __init__(self, db: Database, pins: Pins, most_bytes: int, metrics: Metrics) -> None:
        self._db, self._pins, self._metrics = db, pins, metrics
        metrics.cache_bytes.set_function(lambda: self._items.currsize + self._tools.currsize)
        # Tools outlive their rollouts, so they have a share of their own and push no context out.
        share = most_bytes // 16
        self._tools: _Sized = LRUCache(share, itemgetter(1))
        self._items: _Sized = LRUCache(most_bytes - share, itemgetter(1))

    async def settings(self, row: Row) -> pb.RolloutSettings:
        settings: pb.RolloutSettings | None = self._get(row.identity)
        if settings is None:
            settings = await self._db.read(rollouts.settings, row)
            self._pins.require_same(settings)
            self._put(row.identity, settings, settings.ByteSize() + _OVERHEAD)
        return settings

    async def tools(self, text: str) -> list[Any]:
        """Rollouts that have the same tools share them, though each has a Chat, for its clock."""
        tools: list[Any] | None = self._tools.get(text, (None, 0))[0] if text else []
        if tools is None:
            tools = await asyncio.to_thread(self._pins.tools, text)
            with suppress(ValueError):  # They are larger than the share.
                self._tools[text] = (tools, PARSED * len(text) + _OVERHEAD)
        return tools

    async def chat(self, row: Row, settings: pb.RolloutSettings, tools_json: str | None) -> Chat:
        chat: Chat | None = self._get((row.identity, tools_json))
        if chat is None:
            tools = await self.tools(settings.tools_json if tools_json is None else tools_json)
            chat = await asyncio.to_thread(self._pins.chat, settings, tools)
            size = PARSED * (settings.ByteSize() + len(tools_json or "")) + _OVERHEAD
            self._put((row.identity, tools_json), chat, size)
        return chat

    async def context(self, row: Row, number: int, nonce: int | None) -> Context:
        held: tuple[int, Context] | None = self._get((row.identity, number))
        context = held[1] if held and held[0] == nonce else None
        (self._metrics.misses if context is None else self._metrics.hits).inc()
        if context is None:
            context = await self._db.read(_load_context, row, number)
            self._put((row.identity, number), (nonce, context), context.memory_bytes)
        return context

    async def weight(self, row: Row, number: int) -> int:
        """Without loading the context."""
        if held := self._get((row.identity, number)):
            _, context = held
            return gate.weight(context.tokens.length, context.progress)
        record = await self._db.read(records.one, row, number)
        usage = record.call.usage
        return gate.weight(usage.prompt_tokens + usage.sampled_tokens, record.progress)

    async def image(self, row: Row, digest: bytes) -> bytes:
        data: bytes | None = self._get((row.identity, digest))
        if data is None:
            data = await self._db.read(images.data, row, digest)
            self._put((row.identity, digest), data, len(data))
        return data

    def bookmarks(self, row: Row) -> Sequence[Any]:
        """Of the rollout's latest HTTP requests."""
        return self._get((row.identity, _BOOKMARKS)) or ()

    def keep_bookmarks(self, row: Row, bookmarks: Sequence[Any], size: int) -> None:
        self._put((row.identity, _BOOKMARKS), bookmarks, size + _OVERHEAD * len(bookmarks))

    def advance(
        self, row: Row, parent: int | None, number: int, nonce: int, context: Context
    ) -> None:
        if parent:
            self._items.pop((row.identity, parent), None)
        self._put((row.identity, number), (nonce, context), context.memory_bytes)

    def forget(self, row: Row, numbers: Sequence[int]) -> None:
        own = row.identity
        for key in (own, (own, None), (own, _BOOKMARKS), *((own, number) for number in numbers)):
            self._items.pop(key, None)

    def _get(self, key: Hashable) -> Any:
        return self._items.get(key, (None, 0))[0]

    def _put(self, key: Hashable, value: object, size: int) -> None:
        with suppress(ValueError):  # It is larger than the whole cache.
            self._items[key] = (value, size)


def _load_context(db: Connection, row: Row, number: int) -> Context:
    return Context.of(records.path(db, row, number))
