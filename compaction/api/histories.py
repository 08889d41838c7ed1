"""From a body to its settings and history, without reading again what an earlier body held.

A harness's next body is its last with more messages. So the cache keeps that body with a bookmark
near the end of its messages, and those before it are compared instead of parsed. If the other
fields are the same too, only what follows the bookmark is read. The result is the same either way.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

from compaction.api.bodies import Fields
from compaction.api.dialect import Dialect
from compaction.api.splitting import split
from compaction.core.asked import Asked
from compaction.core.echoes import Said
from compaction.core.errors import CompactionError, InvalidRequestError
from compaction.service.cache import PARSED, Cache
from compaction.service.harness import Ask, History
from compaction.service.threads import in_thread_if
from compaction.store.rollouts import Row

# Messages after a bookmark. Harnesses put cache markers on their last few, and later take them off.
_UNSETTLED = 3
# For each rollout, as its sub-agents take turns. Comparing more bytes would hold the event loop up.
_MOST_BOOKMARKS, _MOST_BYTES = 4, 64 * 2**20
# The most that is read on the event loop, and the most that is copied in one step.
_INLINE_BYTES, _COPIED_BYTES = 32 * 1024, 16 * 2**20
_OPEN, _CLOSE = b'{"messages":[', b"]}"


class Bookmark(NamedTuple):
    dialect: Dialect
    ask: Ask
    body: memoryview
    # Where the list's first item starts, where the bookmark lies, and where the list closes.
    start: int
    place: int
    end: int
    # What lies before it, and how many items of the list that is.
    asked: Asked
    items: int
    # At least as many brackets and commas as the body has.
    signs: int

    def settles(self, body: bytearray, start: int) -> bool:
        """The list at `start` begins as this one does."""
        return body.startswith(self.body[self.start : self.place], start)

    def fits(self, body: bytearray) -> bool:
        """`body` differs only in the messages after the bookmark."""
        return (
            0 < self.unread(body) <= _COPIED_BYTES
            and body.endswith(self.body[self.end :])
            and body.startswith(self.body[: self.place])
        )

    def unread(self, body: bytearray) -> int:
        return self.end - self.place + len(body) - len(self.body)

    @property
    def memory_bytes(self) -> int:
        held = (self.body.obj, self.asked.tools_json, self.asked.roles, self.asked.marks)
        return sum(map(sys.getsizeof, held)) + PARSED * (len(self.body) - self.end + self.start)


class Reading(NamedTuple):
    bookmark: Bookmark
    asked: Asked
    # The messages that were read, and the bookmark that spared the others.
    last: list[Said]
    used: Bookmark | None


async def read(cache: Cache, row: Row, dialect: Dialect, body: bytearray) -> tuple[Ask, History]:
    tools = (await cache.settings(row)).tools_json
    earlier = [one for one in cache.bookmarks(row) if one.dialect is dialect]
    earlier.sort(key=lambda one: -one.items)
    whole, reading = partial(_read_whole, dialect, tools, body), None
    if old := next((one for one in earlier if one.fits(body)), None):
        with suppress(CompactionError):  # Only the whole body shows the right cause.
            reading = await in_thread_if(old.unread(body) > _INLINE_BYTES, _read_end, old, body)
    reading = reading or await in_thread_if(len(body) + len(tools) > _INLINE_BYTES, whole, earlier)
    _keep(cache, row, reading)
    return reading.bookmark.ask, History(reading.asked, reading.last, lambda: whole(()).last)


def _keep(cache: Cache, row: Row, reading: Reading) -> None:
    others = [one for one in cache.bookmarks(row) if one is not reading.used]
    kept, size = list[Bookmark](), 0
    for one in [reading.bookmark, *others][:_MOST_BOOKMARKS]:
        if (more := size + one.memory_bytes) <= _MOST_BYTES:
            kept, size = [*kept, one], more
    cache.keep_bookmarks(row, kept, size)


def _read_whole(
    dialect: Dialect, rollout_tools: str, body: bytearray, earlier: Sequence[Bookmark]
) -> Reading:
    rest, starts, signs = split(body)
    fields = Fields(rest)
    if fields.take("messages", list[Any]):
        raise InvalidRequestError("The body must have `messages` once, with no escape in its name.")
    ask = dialect.ask(fields)
    if not starts:
        raise InvalidRequestError("The request has no messages.")
    asked = Asked.with_tools(rollout_tools if ask.tools_json is None else ask.tools_json)
    first = starts[0]
    new = Bookmark(dialect, ask, memoryview(body), first, first, starts[-1] - 1, asked, 0, signs)
    for old in earlier:
        if old.items and old.ask.system == ask.system and old.settles(body, first):
            asked = asked._replace(roles=old.asked.roles, marks=old.asked.marks)
            return _read_on(new._replace(asked=asked, items=old.items), starts[old.items :], old)
    reading = _read_on(new._replace(asked=asked.then(ask.system)), starts, None)
    return reading._replace(last=[*ask.system, *reading.last])


def _read_end(old: Bookmark, body: bytearray) -> Reading:
    view, end = memoryview(body), old.place + old.unread(body)
    alone = bytearray().join((_OPEN, view[old.place : end], _CLOSE))
    rest, starts, signs = split(alone, old.items, old.signs)
    if rest != _OPEN + _CLOSE:
        raise InvalidRequestError("More than the messages has changed.")
    starts = [at - len(_OPEN) + old.place for at in starts]
    return _read_on(old._replace(body=view, end=end, signs=signs), starts, old)


def _read_on(mark: Bookmark, starts: list[int], used: Bookmark | None) -> Reading:
    """Reads the items after the bookmark, which begin at `starts`, and moves it on."""
    items = [
        mark.dialect.said(mark.body[start : end - 1], f"messages[{at}]")
        for at, (start, end) in enumerate(pairwise(starts), mark.items)
    ]
    settled = max(len(items) - _UNSETTLED, 0)
    asked = mark.asked.then(chain(*items[:settled]))
    moved = mark._replace(place=starts[settled], asked=asked, items=mark.items + settled)
    return Reading(moved, asked.then(chain(*items[settled:])), [*chain(*items)], used)
