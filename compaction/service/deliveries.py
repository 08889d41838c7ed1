"""Whether replies reached their agents over HTTP, and which one a repeated request is owed."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from cachetools import TTLCache

from compaction.core.errors import (
    CompactionError,
    NotFoundError,
    RolloutFinishedError,
    UnavailableError,
)
from compaction.service.flights import Flights
from compaction.store import calls
from compaction.store.database import Database
from compaction.store.prefixes import Hit
from compaction.store.rollouts import Row

logger = logging.getLogger(__name__)

# Longer than an SDK waits between two tries.
_REFUSAL_SECONDS = 120
_AGAIN_SECONDS = 0.1


@dataclass
class Delivery:
    """The requests that are waiting for one call."""

    row: Row
    call_id: str
    waiters: int = 0
    done: bool = False
    marking: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def key(self) -> tuple[int, str]:
        return self.row.key, self.call_id


class Deliveries:
    """A call's id is the digest of its request, the try that began it, and a random part."""

    def __init__(self, db: Database, flights: Flights) -> None:
        self._db, self._flights = db, flights
        self._open: dict[tuple[int, str], Delivery] = {}
        # Lost replies that the store has not been told of, as it may be away.
        self._unrecorded: dict[tuple[int, str], Delivery] = {}
        self._insisting: asyncio.Task[None] | None = None
        self._refused: TTLCache[tuple[int, str], bool] = TTLCache(100_000, _REFUSAL_SECONDS)

    def owed(self, row: Row, stem: str, retries: int, repeats: Sequence[Hit]) -> str | None:
        """The earlier call to answer with, or None if the request is for a new sample."""
        pending = [c for c in self._flights.pending(row.rollout_id) if c.startswith(f"{stem}-")]
        stored = [hit for hit in repeats if hit.call_id.startswith(f"{stem}-")]
        lost = [h.call_id for h in stored if h.lost or (row.key, h.call_id) in self._unrecorded]
        for call_id in [*pending, *lost]:
            if (row.key, call_id) not in self._open:
                return call_id  # Nobody has seen it, and nobody is waiting for it.
        # After an error from us, the last reply to this request belongs to an earlier asking.
        if not retries or self._refused.pop((row.key, stem), False):
            return None
        unanswered = [*(hit.call_id for hit in stored if hit.head), *pending]
        return next((c for c in reversed(unanswered) if int(c.split("-")[1]) < retries), None)

    @asynccontextmanager
    async def attempt(self, row: Row, call_id: str) -> AsyncIterator[Delivery]:
        key = (row.key, call_id)
        delivery = self._open.setdefault(key, self._unrecorded.get(key) or Delivery(row, call_id))
        delivery.waiters += 1
        try:
            yield delivery
            delivery.done = True
        except BaseException as error:
            if refused := isinstance(error, CompactionError):
                self._refused[row.key, call_id.partition("-")[0]] = True
            unknown = not refused or isinstance(error, UnavailableError)
            if unknown and delivery.waiters == 1 and not delivery.done:
                self._unrecorded[key] = delivery
                await asyncio.shield(self._lose(delivery))
            raise
        finally:
            delivery.waiters -= 1
            if not delivery.waiters:
                del self._open[key]

    async def collect(self, delivery: Delivery) -> None:
        """The reply is about to be sent to a later request, so it is not lost after all."""
        async with delivery.marking:
            await self._db.write(calls.set_delivered, delivery.row, delivery.call_id, True)
            self._unrecorded.pop(delivery.key, None)

    async def settle(self, rollout_id: str) -> None:
        """The store must know of lost replies before a history is matched, or a rollout ends."""
        for delivery in [d for d in self._unrecorded.values() if d.row.rollout_id == rollout_id]:
            await self._record_loss(delivery)

    async def _lose(self, delivery: Delivery) -> None:
        try:
            await self._record_loss(delivery)
        except CompactionError as error:
            logger.warning("Cannot record yet that call %r was lost: %s", delivery.call_id, error)
            if self._insisting is None or self._insisting.done():
                self._insisting = asyncio.create_task(self._insist())

    async def _insist(self) -> None:
        """The call may still commit, and another replica may be asked to finish its rollout."""
        while self._unrecorded:
            await asyncio.sleep(_AGAIN_SECONDS)
            with suppress(CompactionError):
                for delivery in list(self._unrecorded.values()):
                    await self._record_loss(delivery)

    async def _record_loss(self, delivery: Delivery) -> None:
        async with delivery.marking:
            if self._unrecorded.get(delivery.key) is delivery:
                with suppress(RolloutFinishedError, NotFoundError):
                    await self._db.write(calls.set_delivered, delivery.row, delivery.call_id, False)
                del self._unrecorded[delivery.key]
