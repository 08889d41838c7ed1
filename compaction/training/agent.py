"""A user's episode function, played through the service on a trainer's own engines."""

import asyncio
import logging
import threading
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Unpack

from compaction.client.aio import AsyncClient, AsyncRollout
from compaction.client.requests import StartOptions
from compaction.client.sync import Client
from compaction.client.traces import Group, Trace
from compaction.core.errors import InvalidRequestError
from compaction.core.sampling import NEUTRAL

Task = Mapping[str, Any]
Episode = Callable[[AsyncRollout, Task], Awaitable[float | None]]
Service = Callable[[list[str]], AbstractContextManager[str]]

_log = logging.getLogger(__name__)


class Agent:
    """`episode` returns its reward, or finishes the rollout itself and returns None.

    `service` is given the engines' URLs, which exist only once the trainer is up, and yields the
    address of a service that uses them. It is entered once in each process that plays.
    `options` go to every `start_rollout`.
    """

    def __init__(self, episode: Episode, service: Service, **options: Unpack[StartOptions]) -> None:
        if theirs := sorted(NEUTRAL.keys() & (options.get("sampling") or {})):
            raise InvalidRequestError(
                f"Set {', '.join(theirs)} in the trainer's config: its logprobs must assume them."
            )
        self._episode, self._service, self._options = episode, service, options
        self._address: str | None = None
        self._opened, self._opening = ExitStack(), threading.Lock()

    def close(self) -> None:
        with self._opening:
            self._address = None
            self._opened.close()

    def set_weight_version(self, engines: Sequence[str], version: int | str) -> None:
        """For a loop of your own, once the engines hold those weights and before it plays."""
        with Client(self._open(list(engines))) as client:
            client.set_weight_version(version)

    async def play(
        self, engines: Sequence[str], task: Task, sampling: Task, rollout_id: str | None = None
    ) -> list[Trace]:
        """One rollout's traces. If the episode raises, the rollout fails and so does this."""
        async with await self._connect(engines) as client:
            rollout = await client.start_rollout(rollout_id, **self._with(sampling))
            await self._run(client, rollout, task)
            return await client.get_traces(rollout.rollout_id)

    async def play_group(
        self, engines: Sequence[str], task: Task, sampling: Task, size: int
    ) -> Group:
        """A member whose episode raises is logged and has no reward. If all do, this raises."""
        options = self._with(sampling)
        options.update({"group_id": uuid.uuid4().hex, "group_size": size})
        async with await self._connect(engines) as client:
            members = [await client.start_rollout(**options) for _ in range(size)]
            runs = (self._run(client, rollout, task) for rollout in members)
            errors = [e for e in await asyncio.gather(*runs, return_exceptions=True) if e]
            if len(errors) == size:
                raise errors[0]
            for error in errors:
                _log.error("An episode of group %s failed.", options["group_id"], exc_info=error)
            return Group([t for one in members for t in await client.get_traces(one.rollout_id)])

    async def _run(self, client: AsyncClient, rollout: AsyncRollout, task: Task) -> None:
        try:
            if (reward := await self._episode(rollout, task)) is not None:
                await rollout.finish(reward)
        finally:
            # The episode may have finished it. Failing it cancels what it still generates.
            if (await client.get_rollout(rollout.rollout_id)).status == "open":
                await client.fail_rollout(rollout.rollout_id)

    def _with(self, sampling: Task) -> StartOptions:
        """A trainer's logprobs take what it leaves unset as off, whatever the server's default."""
        layers = NEUTRAL, sampling, self._options.get("sampling") or {}
        given = {key: value for one in layers for key, value in one.items() if value is not None}
        return {**self._options, "sampling": given}

    async def _connect(self, engines: Sequence[str]) -> AsyncClient:
        return AsyncClient(self._address or await asyncio.to_thread(self._open, list(engines)))

    def _open(self, engines: list[str]) -> str:
        with self._opening:
            self._address = self._address or self._opened.enter_context(self._service(engines))
            return self._address
