"""Several engines as one: a rollout stays on one of them for as long as it works."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Collection

from cachetools import LRUCache

from compaction import v1 as pb
from compaction.core.errors import EngineFailedError, InvalidRequestError, UnavailableError
from compaction.core.tokens import Prompt
from compaction.engines.engine import Job, PausedError, Sample
from compaction.engines.http import HttpEngine
from compaction.engines.member import Member
from compaction.engines.server import Address

_TRIES = 3
_ROLLOUTS_REMEMBERED = 200_000
# An engine is full past this many times the mean load, and this many calls more. Moving a rollout
# costs a prefill of its whole context, so staying is allowed more than arriving.
_FULL_FOR_NEW, _FULL_FOR_OLD = (1.25, 16), (1.5, 32)


class Pool:
    """`own` are the connected engines of the config, by their URLs. They fix the window."""

    def __init__(
        self, own: dict[str, HttpEngine], make: Callable[[str], HttpEngine], patience: float
    ) -> None:
        self.window = min(engine.window for engine in own.values())
        self._make, self._patience = make, patience
        self._members: dict[str, Member] = {}
        for url, engine in own.items():
            self._join(str(Address.parse(url)), engine)
        self.own_urls = set(self._members)
        self._homes: LRUCache[str, str] = LRUCache(_ROLLOUTS_REMEMBERED)
        self._leaving: set[asyncio.Task[None]] = set()

    @property
    def urls(self) -> list[str]:
        return sorted(self._members)

    def describe(self) -> str:
        return "; ".join(member.engine.describe() for member in self._members.values())

    async def examine(self, url: str) -> None:
        """Raises unless the engine could join."""
        engine = self._make(url)
        try:
            await engine.connect()
        except UnavailableError as error:  # A wrong URL is not worth trying again.
            raise InvalidRequestError(str(error)) from None
        finally:
            await engine.close()
        if engine.window < self.window:
            raise InvalidRequestError(
                f"The engine's window is {engine.window}, and rollouts count on {self.window}."
            )

    def use(self, added: Collection[str], removed: Collection[str]) -> None:
        wanted = self.own_urls.union(added).difference(removed)
        for url in wanted - self._members.keys():
            self._join(url, self._make(url))
        for url in self._members.keys() - wanted:
            task = asyncio.create_task(self._members.pop(url).close_when_idle())
            self._leaving.add(task)
            task.add_done_callback(self._leaving.discard)

    async def check(self, sampling: pb.Sampling) -> None:
        for member in list(self._members.values()):
            await member.engine.check(sampling)

    async def generate(self, prompt: Prompt, sampling: pb.Sampling, job: Job) -> Sample:
        failure: Exception = UnavailableError("The service has no engine. Add one.")
        tried: list[Member] = []
        try:
            while len(tried) < _TRIES and (member := self._choose(job, tried)):
                tried.append(member)
                try:
                    sample = await member.generate(prompt, sampling, job)
                except (UnavailableError, EngineFailedError) as error:
                    # A pause ends, so it is worth waiting for whatever the others said.
                    failure = failure if isinstance(failure, PausedError) else error
                    await job.confirm()
                else:
                    self._homes[job.rollout_id] = member.url
                    return sample
            raise failure
        finally:
            del failure  # Its traceback leads back here, and that cycle would keep the prompt.

    async def close(self) -> None:
        for task in self._leaving:
            task.cancel()
        closing = [member.close() for member in self._members.values()]
        await asyncio.gather(*self._leaving, *closing, return_exceptions=True)

    def _join(self, url: str, engine: HttpEngine) -> None:
        self._members[url] = Member(url, engine, self._members.values(), self._patience)

    def _choose(self, job: Job, tried: list[Member]) -> Member | None:
        members = [member for member in self._members.values() if member not in tried]
        now = time.monotonic()
        members = [member for member in members if member.shunned_until < now] or members
        if len(members) < 2:
            return members[0] if members else None
        mean = sum(member.load for member in members) / len(members)

        def has_room(member: Member, full: tuple[float, int]) -> bool:
            return member.load < full[0] * mean + full[1]

        home = self._members.get(self._homes.get(job.rollout_id, ""))
        if home in members and has_room(home, _FULL_FOR_OLD):
            return home
        # Every replica ranks the engines alike for a group, and adding one moves few groups.
        key = job.group_id or job.rollout_id
        roomy = (member for member in members if has_room(member, _FULL_FOR_NEW))
        return max(roomy, key=lambda m: hashlib.sha256(f"{m.url} {key}".encode()).digest())
