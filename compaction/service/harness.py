"""Calls from unmodified agents, which send their whole history and no call id."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from compaction import v1 as pb
from compaction.core import echoes, keys
from compaction.core.errors import InvalidRequestError, NotFoundError, UnauthenticatedError
from compaction.core.flags import KEEPS_HISTORY, reject_history_flags
from compaction.core.tree import HTTP_SUFFIX
from compaction.service import checks, matcher
from compaction.service.call import OverHttp, count_tokens, make_call
from compaction.service.deliveries import Deliveries
from compaction.service.flights import Flights
from compaction.service.generation import Parts
from compaction.store import rollouts
from compaction.store.rollouts import Row

# Digests of more than this would hold the event loop up.
_INLINE_MESSAGES = 1000


@dataclass(frozen=True)
class Ask:
    """A request, as every dialect gives it."""

    messages: Sequence[pb.Message]
    # OpenAI-shaped. None takes the rollout's.
    tools_json: str | None = None
    # What the harness asked for, by the names of pb.Sampling, less `stop`.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    stop: Sequence[str] = ()
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    idempotency_key: str = ""
    # How many tries came before this one, if the harness's SDK says.
    retries: int = 0


class Harnesses:
    def __init__(self, parts: Parts, flights: Flights, secret: bytes) -> None:
        self._parts, self._flights, self._secret = parts, flights, secret
        self._deliveries = Deliveries(parts.db, flights)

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

    async def settings(self, row: Row) -> pb.RolloutSettings:
        return await self._parts.cache.settings(row)

    @asynccontextmanager
    async def answer(self, row: Row, ask: Ask) -> AsyncIterator[pb.Call]:
        """Send the call within the block. If that raises or is cancelled, it is not trained."""
        request, over = await self._prepare(row, ask)
        options = repr((request.max_tokens, list(request.stop))).encode()
        digest = echoes.digest(over.match.asked.whole, options)
        stem = digest.hex()[:12]
        if ask.idempotency_key:
            keyed = echoes.digest(ask.idempotency_key.encode(errors="replace"))
            call_id, again = keyed.hex() + HTTP_SUFFIX, True
        elif earlier := self._deliveries.owed(row, stem, ask.retries, over.match.repeats):
            call_id, again = earlier, True
        else:
            call_id, again = f"{stem}-{ask.retries}-{secrets.token_hex(4)}{HTTP_SUFFIX}", False
        request.call_id = call_id
        run = partial(make_call, self._parts, request, digest, over)
        async with self._deliveries.attempt(row, call_id) as delivery:
            call = await self._flights.join(row.rollout_id, call_id, digest, run)
            if again:
                await self._deliveries.mark(row, call_id, delivery, delivered=True)
            yield call

    async def count_tokens(self, row: Row, ask: Ask) -> int:
        return await count_tokens(self._parts, *await self._prepare(row, ask))

    async def _prepare(self, row: Row, ask: Ask) -> tuple[pb.CompactAndGenerateRequest, OverHttp]:
        settings, limits = await self.settings(row), self._parts.limits
        pinned = limits.load_json(settings.chat_template_kwargs_json, dict, "chat_template_kwargs")
        _check_options(ask.chat_template_kwargs, pinned)
        if not ask.messages:
            raise InvalidRequestError("The request has no messages.")
        found = await self._match(row, ask, settings)
        request = pb.CompactAndGenerateRequest(
            rollout_id=row.rollout_id,
            clock=row.started_at,
            parent_call_id=found.parent_call_id,
            messages=ask.messages if found.replaces else ask.messages[found.start :],
            replace_history=found.replaces,
            max_tokens=_max_tokens(ask, settings.sampling),
            stop=ask.stop,
        )
        if found.replaces or (ask.tools_json is not None and not found.parent_call_id):
            request.tools_json = found.asked.tools_json
        checks.check_contents(request, limits, 0 if found.replaces else found.start)
        return request, OverHttp(found, _overridden(ask.sampling, settings.sampling))

    async def _match(self, row: Row, ask: Ask, settings: pb.RolloutSettings) -> matcher.Match:
        tools = settings.tools_json if ask.tools_json is None else ask.tools_json
        make = partial(matcher.Asked, ask.messages, tools)
        asked = await asyncio.to_thread(make) if len(ask.messages) > _INLINE_MESSAGES else make()
        found = await self._parts.db.peek(matcher.match_append, row, asked)
        return found or await self._parts.db.read(matcher.match, row, asked)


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


def _overridden(asked: Mapping[str, Any], pinned: pb.Sampling) -> list[str]:
    honoured = () if pinned.HasField("max_tokens") else ("max_tokens",)
    return sorted(
        name
        for name, value in asked.items()
        if name not in honoured and (not pinned.HasField(name) or getattr(pinned, name) != value)
    )
