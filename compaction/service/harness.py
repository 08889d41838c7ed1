"""Calls from unmodified agents, which send their whole history and no call id."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from compaction import v1 as pb
from compaction.core import echoes, keys
from compaction.core.asked import Asked
from compaction.core.errors import (
    ContextOverflowError,
    InvalidRequestError,
    NotFoundError,
    UnauthenticatedError,
)
from compaction.core.flags import KEEPS_HISTORY, reject_history_flags
from compaction.core.limits import Limits
from compaction.core.tree import HTTP_SUFFIX
from compaction.service import checks, matcher
from compaction.service.action import OverHttp
from compaction.service.call import count_tokens, make_call
from compaction.service.deliveries import Deliveries
from compaction.service.flights import Flights
from compaction.service.generation import Files, Parts
from compaction.service.threads import in_thread_if
from compaction.store import rollouts
from compaction.store.rollouts import Row

# More than this would hold the event loop up.
_INLINE_BYTES, _INLINE_MESSAGES = 64 * 1024, 64
# About the longest trace, and the most that protobuf copies without stalling other requests.
_NEW_CHARACTERS = 2**24


@dataclass(frozen=True)
class Ask:
    """A request, as every dialect gives it, less its list of messages."""

    # Messages that are given outside that list, and come before it.
    system: Sequence[echoes.Said] = ()
    # OpenAI-shaped. None takes the rollout's.
    tools_json: str | None = None
    # What the harness asked for, by the names of pb.Sampling, less `stop`.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    # What else it asked of the sampler, by name. The rollout's sampling has no such settings.
    constraints: Sequence[str] = ()
    stop: Sequence[str] = ()
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    # A last message of the assistant's is to be continued, not answered.
    prefills: bool = False
    stream: bool = False
    stream_usage: bool = False


class History(NamedTuple):
    asked: Asked
    # Its last messages, which are all that most calls need.
    last: Sequence[echoes.Said]
    read_all: Callable[[], Sequence[echoes.Said]]

    async def since(self, first: int) -> Sequence[echoes.Said]:
        if (unread := self.asked.length - len(self.last)) <= first:
            return self.last[first - unread :]
        return (await asyncio.to_thread(self.read_all))[first:]


class Prepared(NamedTuple):
    """Without old messages, which thousands of calls in flight could not all hold."""

    ask: Ask
    request: pb.CompactAndGenerateRequest
    over: OverHttp


class Harnesses:
    def __init__(self, parts: Parts, flights: Flights, secret: bytes) -> None:
        self._parts, self._flights, self._secret = parts, flights, secret
        self.cache = parts.cache
        self.deliveries = Deliveries(parts.db, flights)

    @property
    def window(self) -> int:
        return self._parts.window

    def key(self, rollout_id: str, clock: float) -> str:
        return keys.make_key(self._secret, rollout_id, clock)

    async def authenticate(self, key: str) -> Row:
        rollout_id, clock = keys.open_key(self._secret, key)
        try:
            row = await self._parts.db.peek(rollouts.find, rollout_id)
            row.require_clock(clock)
        except NotFoundError:
            raise UnauthenticatedError("The API key's rollout was deleted.") from None
        return row

    async def prepare(self, row: Row, ask: Ask, history: History) -> Prepared:
        if ask.prefills and history.last[-1].role == "assistant":
            raise InvalidRequestError("A reply cannot be prefilled. End with a user message.")
        return Prepared(ask, *await self._request(row, ask, history))

    @asynccontextmanager
    async def answer(
        self, row: Row, prepared: Prepared, idempotency_key: str, retries: int
    ) -> AsyncIterator[pb.Call]:
        """Send the call within the block. If that raises or is cancelled, it is not trained.

        `retries` is how many tries came before this one, if the harness's SDK says.
        """
        _, request, over = prepared
        options = repr((request.max_tokens, list(request.stop))).encode()
        digest = echoes.digest(over.match.asked.whole, options)
        stem = digest.hex()[:12]
        if idempotency_key:
            keyed = echoes.digest(idempotency_key.encode(errors="replace"))
            call_id, again = keyed.hex() + HTTP_SUFFIX, True
        elif earlier := self.deliveries.owed(row, stem, retries, over.match.repeats):
            call_id, again = earlier, True
        else:
            call_id, again = f"{stem}-{retries}-{secrets.token_hex(4)}{HTTP_SUFFIX}", False
        request.call_id = call_id
        run = partial(make_call, self._parts, request, digest, over)
        async with self.deliveries.attempt(row, call_id) as delivery:
            call = await self._flights.join(row.rollout_id, call_id, digest, run)
            if again:
                await self.deliveries.collect(delivery)
            yield call

    async def count_tokens(self, row: Row, ask: Ask, history: History) -> int:
        return await count_tokens(self._parts, *await self._request(row, ask, history))

    async def _request(
        self, row: Row, ask: Ask, history: History
    ) -> tuple[pb.CompactAndGenerateRequest, OverHttp]:
        settings, limits = await self.cache.settings(row), self._parts.limits
        pinned = limits.load_json(settings.chat_template_kwargs_json, dict, "chat_template_kwargs")
        _check_options(ask.chat_template_kwargs, pinned)
        found = await self._match(row, history.asked)
        new = await history.since(found.first)
        request = pb.CompactAndGenerateRequest(
            rollout_id=row.rollout_id,
            clock=row.started_at,
            parent_call_id=found.parent_call_id,
            replace_history=found.replaces,
            max_tokens=_max_tokens(ask, settings.sampling),
            stop=ask.stop,
        )
        if found.replaces or (ask.tools_json is not None and not found.parent_call_id):
            request.tools_json = found.asked.tools_json

        small = len(new) <= _INLINE_MESSAGES and not any(said.images for said in new)
        inline = small and sum(said.size for said in new) <= _INLINE_BYTES
        files = await in_thread_if(not inline, _fill, request, new, found.first, limits)
        return request, OverHttp(found, _overridden(ask, settings.sampling), files)

    async def _match(self, row: Row, asked: Asked) -> matcher.Match:
        await self.deliveries.settle(row.rollout_id)
        found = await self._parts.db.peek(matcher.match_append, row, asked)
        return found or await self._parts.db.read(matcher.match, row, asked)


def _fill(
    request: pb.CompactAndGenerateRequest, new: Sequence[echoes.Said], first: int, limits: Limits
) -> Files:
    """Gives the request its messages, checks it, and returns their images."""
    limits.check("call_messages", len(new), "New messages in the call")
    if sum(said.size for said in new) > _NEW_CHARACTERS:
        raise ContextOverflowError(f"The new messages have more than {_NEW_CHARACTERS} characters.")
    files: dict[bytes, bytes] = {}
    request.messages.extend(said.message(files) for said in new)
    checks.check_contents(request, limits, first)
    limits.check("image_bytes", max(map(len, files.values()), default=0), "Bytes in an image")
    return files


def _check_options(given: Mapping[str, Any], pinned: Mapping[str, Any]) -> None:
    reject_history_flags(given, "chat_template_kwargs")
    for name, value in given.items():
        if name not in KEEPS_HISTORY and (name not in pinned or pinned[name] != value):
            raise InvalidRequestError(
                f"chat_template_kwargs.{name[:64]} is not as the rollout pinned it. Give it to "
                "start_rollout."
            )


def _max_tokens(ask: Ask, pinned: pb.Sampling) -> int | None:
    asked: int | None = ask.sampling.get("max_tokens")
    if asked is not None and asked < 1:
        raise InvalidRequestError("max_tokens must be at least 1.")
    return None if asked is None or pinned.HasField("max_tokens") else min(asked, 2**31)


def _overridden(ask: Ask, pinned: pb.Sampling) -> list[str]:
    """What the request asks of the sampling, and does not get."""
    honoured = () if pinned.HasField("max_tokens") else ("max_tokens",)
    lost = [
        name
        for name, value in ask.sampling.items()
        if name not in honoured and (not pinned.HasField(name) or getattr(pinned, name) != value)
    ]
    return sorted([*lost, *ask.constraints])
