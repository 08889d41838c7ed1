"""A rollout worker: the actor that plays episodes, and finishes their rollouts come what may."""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from compaction.client.requests import StartOptions
from compaction.cluster.handle import ServiceHandle
from compaction.core.errors import ContextOverflowError, NotFoundError, RolloutFinishedError

# Takes a Rollout and a task, or if it is async an AsyncRollout. Returns the reward.
Episode = Callable[[Any, Any], Any]
_Call = Callable[..., Awaitable[Any]]

_ERROR_CHARACTERS = 2000


@dataclass(frozen=True)
class Result:
    rollout_id: str
    group_id: str
    # The rollout's, or "deleted" if it was finished and is already gone.
    status: str
    reward: float | None = None
    # What went wrong, with its traceback if it has one.
    error: str | None = None


class Worker:
    async def __init__(self, service: ServiceHandle) -> None:  # type: ignore[misc]
        self._client, self._async_client = service.client(), service.async_client()
        # The pool bounds the episodes. One that overran its time must not keep the next waiting.
        self._threads = ThreadPoolExecutor(sys.maxsize, "episode")

    async def ready(self) -> None:
        pass

    async def play(
        self,
        episode: Episode,
        task: Any,
        rollout_id: str,
        options: StartOptions,
        timeout: float | None,
    ) -> Result:
        """Raises only if the rollout cannot be started, or cannot be finished at all."""
        is_async = any(map(inspect.iscoroutinefunction, (episode, type(episode).__call__)))
        client = self._async_client if is_async else self._client
        call: _Call = _awaited if is_async else self._in_thread
        rollout = await call(client.start_rollout, rollout_id, **options)
        result = partial(Result, rollout_id, options["group_id"] or "")
        said = None
        try:
            async with asyncio.timeout(timeout) as limit:
                reward = await call(episode, rollout, task)
            if reward is not None:
                await call(rollout.finish, reward)
                return result("completed", float(reward))
            if await self._is_open(rollout_id):
                raise TypeError("The episode neither returned a reward nor finished its rollout.")
        except BaseException as error:  # Not even sys.exit() may take the other episodes along.
            overlong = limit.expired() or isinstance(error, ContextOverflowError)
            status, said = "overlong" if overlong else "failed", traceback.format_exc()
            with suppress(RolloutFinishedError, NotFoundError):
                metadata = {"error": repr(error)[:_ERROR_CHARACTERS]}
                await call(rollout.finish, status=status, metadata=metadata)
        return result(*await self._status(rollout_id), said)

    async def _is_open(self, rollout_id: str) -> bool:
        return (await self._status(rollout_id))[0] == "open"

    async def _status(self, rollout_id: str) -> tuple[str, float | None]:
        try:
            found = await self._async_client.get_rollout(rollout_id)
        except NotFoundError:
            return "deleted", None
        return found.status, found.reward

    async def _in_thread(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            try:
                return function(*args, **kwargs)
            except StopIteration as error:  # A future cannot hold it, and would never be done.
                raise RuntimeError("The episode raised StopIteration.") from error

        return await asyncio.wrap_future(self._threads.submit(run))


async def _awaited(function: _Call, /, *args: Any, **kwargs: Any) -> Any:
    return await function(*args, **kwargs)
