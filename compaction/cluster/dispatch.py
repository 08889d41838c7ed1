"""Hands episodes to workers that have room, and settles those whose workers are lost."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self

import ray
from ray.exceptions import RayError, RayTaskError

from compaction.client.requests import StartOptions
from compaction.client.sync import Client
from compaction.cluster.remote import outcome
from compaction.cluster.worker import Episode, Result
from compaction.core.errors import (
    CompactionError,
    GroupClosedError,
    NotFoundError,
    RolloutExistsError,
)

# A task may be what kills its workers, even before its episode begins.
_MOST_LOSSES = 3


@dataclass
class Member:
    number: int
    rollout_id: str
    task: Any
    options: StartOptions
    losses: int = 0


class Dispatch:
    """One run. If it is left early, the rollouts under way are finished as failed."""

    def __init__(
        self,
        client: Client,
        workers: Sequence[Any],
        concurrency: int,
        episode: Episode,
        timeout: float | None,
    ) -> None:
        self._client, self._workers, self._concurrency = client, workers, concurrency
        self._episode, self._timeout = ray.put(episode), timeout
        self._loads = [0] * len(workers)
        # Calls to a worker that is restarting fail at once, so it gets none until it answers.
        self._ready: set[int] = set()
        self._playing: dict[int, Member] = {}
        self._waiting: deque[Member] = deque()
        # A worker's index, the member that it played or None if it is now ready, and its answer.
        self._answers: SimpleQueue[tuple[int, Member | None, Future[Any]]] = SimpleQueue()

    def __enter__(self) -> Self:
        for index in range(len(self._workers)):
            self._await_ready(index)
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(CompactionError):  # The error that ended the run says more.
            for member in self._playing.values():
                if self._began(member):
                    self._fail(member)

    def play(self, members: Iterator[Member]) -> Iterator[tuple[Member, Result]]:
        while self._fill(members):
            index, member, answer = self._answers.get()
            if member is None:
                outcome(answer)
                self._ready.add(index)
                continue
            result = self._result(index, member, answer)
            self._loads[index] -= 1
            del self._playing[member.number]
            if result:
                yield member, result
            else:
                self._waiting.append(member)

    def _fill(self, members: Iterator[Member]) -> bool:
        """Returns whether any work is left."""
        share = math.ceil(self._concurrency / len(self._workers))
        while len(self._playing) < self._concurrency:
            if not self._waiting and (member := next(members, None)):
                self._waiting.append(member)
            index = min(self._ready, key=self._loads.__getitem__, default=None)
            if not self._waiting or index is None or self._loads[index] >= share:
                break
            member = self._waiting.popleft()
            self._playing[member.number] = member
            self._loads[index] += 1
            arguments = (member.task, member.rollout_id, member.options, self._timeout)
            self._expect(index, member, self._workers[index].play.remote(self._episode, *arguments))
        return bool(self._playing or self._waiting)

    def _result(self, index: int, member: Member, answer: Future[Result]) -> Result | None:
        """None if the episode is still to be played."""
        try:
            return outcome(answer)
        except (RolloutExistsError, GroupClosedError):
            if not member.losses:
                raise
            return self._fail(member)  # The lost worker's start got through after all.
        except RayTaskError:
            raise
        except RayError:
            if index in self._ready:
                self._ready.remove(index)
                self._await_ready(index)
            member.losses += 1
            spent = member.losses >= _MOST_LOSSES or self._began(member)
            return self._fail(member) if spent else None

    def _began(self, member: Member) -> bool:
        with suppress(NotFoundError):
            return bool(self._client.get_rollout(member.rollout_id))
        return False

    def _fail(self, member: Member) -> Result:
        """A rollout that its worker finished in time keeps its outcome."""
        place: dict[str, Any] = {
            k: member.options.get(k) for k in ("run", "group_id", "group_size")
        }
        self._client.fail_rollout(member.rollout_id, **place)
        status, reward = "deleted", None
        with suppress(NotFoundError):
            found = self._client.get_rollout(member.rollout_id)
            status, reward = found.status, found.reward
        error = "The episode's worker was lost." if status == "failed" else None
        return Result(member.rollout_id, place["group_id"], status, reward, error)

    def _await_ready(self, index: int) -> None:
        self._expect(index, None, self._workers[index].ready.options(max_task_retries=-1).remote())

    def _expect(self, index: int, member: Member | None, reference: Any) -> None:
        reference.future().add_done_callback(lambda done: self._answers.put((index, member, done)))
