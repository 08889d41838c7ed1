"""What the service does of its own accord: it abandons idle rollouts, and closes idle groups."""

import asyncio
import logging
import time

from compaction.core.errors import CompactionError
from compaction.core.limits import Limits
from compaction.service.flights import Flights
from compaction.service.reader import TraceReader
from compaction.store import log, rollouts
from compaction.store.database import Database

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 60


class Upkeep:
    def __init__(self, db: Database, flights: Flights, reader: TraceReader, limits: Limits) -> None:
        self._db, self._flights, self._reader = db, flights, reader
        self._idle_seconds = limits.values.idle_seconds
        self._sweeper = asyncio.create_task(self._abandon_idle_forever())

    def stop(self) -> None:
        self._sweeper.cancel()

    async def _abandon_idle_forever(self) -> None:
        # Time that the service itself was down is not the workers' idleness.
        await asyncio.sleep(self._idle_seconds)
        while True:
            try:
                await self._abandon_idle(time.time() - self._idle_seconds)
            except CompactionError as error:
                logger.warning("Could not abandon idle rollouts: %s", error)
            await asyncio.sleep(min(self._idle_seconds / 4, _SWEEP_SECONDS))

    async def _abandon_idle(self, since: float) -> None:
        for row in await self._db.read(rollouts.idle, since):
            if not self._flights.pending(row.rollout_id):
                await self._db.write(log.abandon, row)
        await self._db.write(log.close_idle_groups, since)
        self._reader.wake()
