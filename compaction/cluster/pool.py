"""Plays an episode function over tasks, on a pool of rollout workers."""

import math
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, Unpack

import ray

from compaction.client import requests
from compaction.cluster.dispatch import Dispatch, Member
from compaction.cluster.handle import ServiceHandle, require_handle
from compaction.cluster.remote import require_positive
from compaction.cluster.worker import Episode, Result, Worker
from compaction.core.errors import InvalidRequestError

_PRINT_SECONDS = 10


@dataclass(frozen=True)
class Progress:
    done: int
    # None if the tasks have no length.
    total: int | None
    statuses: Mapping[str, int]
    last: Result

    def __str__(self) -> str:
        statuses = ", ".join(f"{count} {status}" for status, count in self.statuses.items())
        return f"{self.done} of {self.total or '?'} episodes: {statuses}"


class RolloutPool:
    """A run has at most `concurrency` episodes under way, spread over `workers` actors."""

    def __init__(
        self,
        service: ServiceHandle,
        *,
        workers: int = 4,
        concurrency: int = 64,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        require_handle(service)
        require_positive(workers=workers, concurrency=concurrency)
        options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", **(actor_options or {})}
        # Ray must not play an episode again: its rollout has begun.
        options |= {"max_restarts": -1, "max_task_retries": 0, "max_concurrency": 2**20}
        make = ray.remote(Worker).options(**options).remote
        self._workers = [make(service) for _ in range(workers)]
        self._client, self._concurrency = service.client(), concurrency

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)
        self._client.close()

    def run(
        self,
        episode: Episode,
        tasks: Iterable[Any] | Mapping[str, Any],
        *,
        timeout: float | None = None,
        progress: Callable[[Progress], object] | None = None,
        **options: Unpack[requests.StartOptions],
    ) -> list[Result]:
        """Plays `group_size` episodes of each task, and returns their results in the tasks' order.

        A mapping's keys are the group ids. `options` are start_rollout's.
        """
        size = 1 if options.get("group_size") is None else options["group_size"] or 0
        require_positive(group_size=size)
        _check(episode, tasks, timeout, options)
        total = len(tasks) * size if hasattr(tasks, "__len__") else None  # type: ignore[arg-type]
        members = _members(tasks, size, options)
        results: dict[int, Result] = {}
        statuses, report = Counter[str](), progress or _printer()
        with Dispatch(self._client, self._workers, self._concurrency, episode, timeout) as dispatch:
            for member, result in dispatch.play(members):
                results[member.number] = result
                statuses[result.status] += 1
                report(Progress(len(results), total, dict(statuses), result))
        return [results[number] for number in range(len(results))]


def _check(
    episode: Episode, tasks: object, timeout: float | None, options: requests.StartOptions
) -> None:
    if not callable(episode) or isinstance(tasks, str | bytes):
        raise InvalidRequestError("run() takes an episode function, and then a list of tasks.")
    if timeout is not None and not timeout > 0:
        raise InvalidRequestError(f"timeout must be above 0, not {timeout!r}.")
    if "group_id" in options:
        raise InvalidRequestError("Each task has its own group_id. Pass a mapping to choose them.")
    requests.start(None, options)


def _members(tasks: Any, size: int, options: requests.StartOptions) -> Iterator[Member]:
    """A group's members are consecutive, so that groups close one after another."""
    batch = uuid.uuid4().hex[:12]
    numbered = ((f"{batch}-{number}", task) for number, task in enumerate(tasks))
    for place, (group_id, task) in enumerate(
        tasks.items() if isinstance(tasks, Mapping) else numbered
    ):
        start: requests.StartOptions = {**options, "group_id": group_id, "group_size": size}
        for number in range(place * size, (place + 1) * size):
            yield Member(number, f"{batch}-{place}-{number % size}", task, start)


def _printer() -> Callable[[Progress], None]:
    printed = -math.inf

    def report(progress: Progress) -> None:
        nonlocal printed
        if progress.done == progress.total or time.monotonic() - printed > _PRINT_SECONDS:
            printed = time.monotonic()
            print(progress, file=sys.stderr)

    return report
