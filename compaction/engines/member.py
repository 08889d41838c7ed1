"""One engine of a pool: its load, its recent failures, and whether it hangs."""

import asyncio
import logging
import math
import time
from collections.abc import Collection

from compaction import v1 as pb
from compaction.core.errors import CompactionError, EngineFailedError, UnavailableError
from compaction.core.tokens import Prompt
from compaction.engines.engine import Job, Sample
from compaction.engines.http import HttpEngine
from compaction.engines.server import RefusedError

logger = logging.getLogger(__name__)

# How long an engine that failed is the last choice.
_SHUNNED_SECONDS = 5


class Member:
    """`pool` is a live view of all members. `patience` is in seconds."""

    def __init__(
        self, url: str, engine: HttpEngine, pool: Collection["Member"], patience: float
    ) -> None:
        self.url, self.engine, self._pool, self._patience = url, engine, pool, patience
        self.shunned_until = 0.0
        self._generations: set[asyncio.Timeout] = set()
        self._watching = asyncio.create_task(self._watch())

    @property
    def load(self) -> int:
        return len(self._generations)

    async def generate(self, prompt: Prompt, sampling: pb.Sampling, job: Job) -> Sample:
        try:
            async with asyncio.timeout(None) as generation:
                self._generations.add(generation)
                return await self.engine.generate(prompt, sampling, job)
        except TimeoutError:
            raise UnavailableError(f"The engine at {self.engine.name} hangs.") from None
        except (UnavailableError, EngineFailedError) as error:
            # One rollout's bad request, such as an unknown adapter, must not move the others.
            if not (isinstance(error, RefusedError) and error.status < 500):
                self.shunned_until = max(self.shunned_until, time.monotonic() + _SHUNNED_SECONDS)
            raise
        finally:
            self._generations.discard(generation)
            del generation  # Its task's error leads back here, a cycle that would keep the prompt.

    async def close_when_idle(self) -> None:
        try:
            while self.load:
                await asyncio.sleep(1)
        finally:
            await self.close()

    async def close(self) -> None:
        self._watching.cancel()
        await self.engine.close()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._patience / 4)
            if self.load and await self._hangs():
                logger.warning("The engine at %s hangs. Its calls move.", self.engine.name)
                self.shunned_until = math.inf
                for generation in self._generations:
                    if not generation.expired():
                        generation.reschedule(0)
            elif self.shunned_until == math.inf and await self._answers():
                self.shunned_until = 0

    async def _hangs(self) -> bool:
        """It has long been silent, and cannot sample one token while another engine can.

        An engine in a long generation still samples that token. In a pause for new weights the
        others are silent too, so they are asked both before and after.
        """
        since = self.engine.answered_at
        return (
            time.monotonic() - since > self._patience
            and await self._another_answers()
            and not await self._answers()
            and await self._another_answers()
            and self.engine.answered_at == since
        )

    async def _another_answers(self) -> bool:
        others = [member for member in self._pool if member is not self]
        for other in sorted(others, key=lambda other: -other.engine.answered_at)[:2]:
            if await other._answers():
                return True
        return False

    async def _answers(self) -> bool:
        try:
            await asyncio.wait_for(self.engine.ping(), self._patience)
        except (CompactionError, TimeoutError):
            return False
        return True
