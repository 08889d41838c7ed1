"""What the service does of its own accord: it abandons idle rollouts, closes idle groups, and
learns what other replicas have finished."""

import asyncio
import logging
import time
from contextlib import suppress

from compaction.core.errors import CompactionError
from compaction.core.limits import Limits
from compaction.service.flights import Flights
from compaction.service.reader import TraceReader
from compaction.store import cursors, log, rollouts
from compaction.store.database import Database

logger = logging.getLogger(__name__)

_SWEEP_SECONDS, _WATCH_SECONDS = 60, 0.1


class Upkeep:
    def __init__(self, db: Database, flights: Flights, reader: TraceReader, limits: Limits) -> None:
        self._db, self._flights, self._reader = db, flights, reader
        self._idle_seconds = limits.values.idle_seconds
        self._period = min(self._idle_seconds / 4, _SWEEP_SECONDS)
        jobs = [self._sweep_forever, *([self._watch_forever] if db.shared else [])]
        self._tasks = [asyncio.create_task(job()) for job in jobs]

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _sweep_forever(self) -> None:
        # Time that the service or its store was down is not the workers' idleness.
        worked = time.monotonic()
        patient_until = worked + self._idle_seconds
        while True:
            await asyncio.sleep(self._period)
            now = time.monotonic()
            try:
                await self._sweep(abandon=now >= patient_until)
                worked = now
            except CompactionError as error:
                logger.warning("Could not look for idle rollouts: %s", error)
                outage = min(now - worked, self._idle_seconds)
                patient_until = max(patient_until, now + outage + 2 * self._period)

    async def _sweep(self, abandon: bool) -> None:
        """A replica vouches for the rollouts that it is generating for, as others cannot see that.
        So on a shared store, all are given the time to."""
        since = time.time() - self._idle_seconds
        grace = 2 * self._period if self._db.shared else 0
        idle = await self._db.read(rollouts.idle, since)
        if busy := [row for row in idle if self._flights.pending(row.rollout_id)]:
            await self._db.write(rollouts.touch, busy)
        if not abandon:
            return
        for row in idle:
            if row.active_at < since - grace and not self._flights.pending(row.rollout_id):
                await self._db.write(log.abandon, row)
        await self._db.write(log.close_idle_groups, since)
        self._reader.wake()

    async def _watch_forever(self) -> None:
        """Asking, unlike LISTEN, misses nothing while a connection is down."""
        seen = None
        while True:
            with suppress(CompactionError):  # Requests report that the store is away.
                if (end := await self._db.peek(cursors.end)) != seen:
                    if seen:
                        for one in await self._db.peek(cursors.finished, seen, end):
                            self._flights.cancel(one)
                    seen = end
                    self._reader.wake()
            await asyncio.sleep(_WATCH_SECONDS)
