"""Calls in flight. Each outlives its RPC, so that a retry joins it instead of sampling again."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from compaction import v1 as pb
from compaction.core.errors import IdReusedError, UnavailableError
from compaction.service.metrics import Metrics

Run = Callable[[], Coroutine[Any, Any, pb.Call]]


class _Flight(NamedTuple):
    request_hash: bytes
    task: asyncio.Task[pb.Call]
    landed: asyncio.Event


class Flights:
    def __init__(self, most: int, metrics: Metrics) -> None:
        self._most, self._count, self._metrics = most, 0, metrics
        metrics.in_flight.set_function(lambda: self._count)
        self._by_rollout: dict[str, dict[str, _Flight]] = {}
        self._stopped = False

    def pending(self, rollout_id: str) -> list[str]:
        return list(self._by_rollout.get(rollout_id, ()))

    async def join(self, rollout_id: str, call_id: str, request_hash: bytes, run: Run) -> pb.Call:
        while not self._stopped:
            if flight := self._by_rollout.get(rollout_id, {}).get(call_id):
                self._metrics.retries.inc()
            else:
                flight = self._launch(rollout_id, call_id, request_hash, run)
            require_same_request(call_id, flight.request_hash, request_hash)
            await flight.landed.wait()
            # If it was cancelled, another run finds the reply or says that the rollout is finished.
            if not flight.task.cancelled():
                return flight.task.result()
        raise UnavailableError("The service is shutting down.")

    def cancel(self, rollout_id: str) -> list[Awaitable[pb.Call]]:
        tasks = [flight.task for flight in self._by_rollout.get(rollout_id, {}).values()]
        return [task for task in tasks if task.cancel()]

    async def drain(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._count:
                    await asyncio.sleep(0.02)

    async def stop(self) -> None:
        self._stopped = True
        tasks = [task for rollout_id in self._by_rollout for task in self.cancel(rollout_id)]
        await asyncio.gather(*tasks, return_exceptions=True)

    def _launch(self, rollout_id: str, call_id: str, request_hash: bytes, run: Run) -> _Flight:
        if self._count >= self._most:
            raise UnavailableError("Too many calls are waiting (limits.calls_waiting).")
        flight = _Flight(request_hash, asyncio.create_task(run()), asyncio.Event())
        flight.task.add_done_callback(partial(self._land, rollout_id, call_id))
        self._by_rollout.setdefault(rollout_id, {})[call_id] = flight
        self._count += 1
        return flight

    def _land(self, rollout_id: str, call_id: str, task: asyncio.Task[pb.Call]) -> None:
        self._count -= 1
        self._by_rollout[rollout_id].pop(call_id).landed.set()
        if not self._by_rollout[rollout_id]:
            del self._by_rollout[rollout_id]
        # Nobody may be waiting any more, which is not worth a warning. And until it is asked, a
        # cancelled task keeps its frames, with the prompt.
        with suppress(asyncio.CancelledError):
            task.exception()


def require_same_request(call_id: str, first: bytes | None, second: bytes) -> None:
    if first != second:
        raise IdReusedError(
            f"Call {call_id!r} came before with another body. Send the same request to retry it, "
            "or use a new call_id."
        )
