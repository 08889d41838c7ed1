"""Whether replies reached their agents over HTTP, and which one a repeated request is owed."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from cachetools import TTLCache

from compaction.core.errors import CompactionError, RolloutFinishedError, UnavailableError
from compaction.service.flights import Flights
from compaction.store import calls
from compaction.store.database import Database
from compaction.store.prefixes import Hit
from compaction.store.rollouts import Row

logger = logging.getLogger(__name__)

# Longer than an SDK waits between two tries.
_REFUSAL_SECONDS = 120


@dataclass
class Delivery:
    """The requests that are waiting for one call."""

    waiters: int = 0
    done: bool = False
    marking: asyncio.Lock = field(default_factory=asyncio.Lock)


class Deliveries:
    """A call's id is the digest of its request, the try that began it, and a random part."""

    def __init__(self, db: Database, flights: Flights) -> None:
        self._db, self._flights = db, flights
        self._open: dict[tuple[int, str], Delivery] = {}
        self._refused: TTLCache[tuple[int, str], bool] = TTLCache(100_000, _REFUSAL_SECONDS)

    def owed(self, row: Row, stem: str, retries: int, repeats: Sequence[Hit]) -> str | None:
        """The earlier call to answer with, or None if the request is for a new sample."""
        pending = [c for c in self._flights.pending(row.rollout_id) if c.startswith(f"{stem}-")]
        stored = [hit for hit in repeats if hit.call_id.startswith(f"{stem}-")]
        for call_id in [*pending, *(hit.call_id for hit in stored if hit.lost)]:
            if (row.key, call_id) not in self._open:
                return call_id  # Nobody has seen it, and nobody is waiting for it.
        # After an error from us, the last reply to this request belongs to an earlier asking.
        if not retries or self._refused.pop((row.key, stem), False):
            return None
        unanswered = [*(hit.call_id for hit in stored if hit.head), *pending]
        return next((c for c in reversed(unanswered) if int(c.split("-")[1]) < retries), None)

    @asynccontextmanager
    async def attempt(self, row: Row, call_id: str) -> AsyncIterator[Delivery]:
        delivery = self._open.setdefault((row.key, call_id), Delivery())
        delivery.waiters += 1
        try:
            yield delivery
            delivery.done = True
        except BaseException as error:
            if refused := isinstance(error, CompactionError):
                self._refused[row.key, call_id.partition("-")[0]] = True
            unknown = not refused or isinstance(error, UnavailableError)
            if unknown and delivery.waiters == 1 and not delivery.done:
                await asyncio.shield(self._mark_lost(row, call_id, delivery))
            raise
        finally:
            delivery.waiters -= 1
            if not delivery.waiters:
                del self._open[row.key, call_id]

    async def mark(self, row: Row, call_id: str, delivery: Delivery, delivered: bool) -> None:
        async with delivery.marking:
            await self._db.write(calls.set_delivered, row, call_id, delivered)

    async def _mark_lost(self, row: Row, call_id: str, delivery: Delivery) -> None:
        try:
            await self.mark(row, call_id, delivery, delivered=False)
        except RolloutFinishedError:
            pass
        except CompactionError as error:
            logger.warning("Could not record that call %r was not delivered: %s", call_id, error)
