"""Channels that follow replicas whose actors restart at other addresses."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from compaction.client.replicas import Replicas
from compaction.client.transport import Retry
from compaction.v1.service_pb2_grpc import CompactionServiceStub


class Following(Replicas):
    """Asks Ray only at first and after a failure, and never waits for it: a later attempt finds
    the answer. `actors` are keyed by the addresses that they started at."""

    def __init__(self, library: Any, actors: Mapping[str, Any], **options: Any) -> None:
        super().__init__(library, list(actors), **options)
        self._library, self._actors = library, [actors[one] for one in self._addresses]
        self._asked: dict[int, Future[str]] = {}
        self._lock = threading.Lock()
        self._ask()

    def call(self, rpc: str, request: Any, retry: Retry) -> Any:
        with self._lock:
            for index in [index for index, answer in self._asked.items() if answer.done()]:
                self._move(index, self._asked.pop(index))
            if retry.failures:
                self._ask()
        return super().call(rpc, request, retry)

    def _ask(self) -> None:
        for index, actor in enumerate(self._actors):
            if index not in self._asked:
                self._asked[index] = actor.address.remote().future()

    def _move(self, index: int, answer: Future[str]) -> None:
        if answer.exception() is None and answer.result() != self._addresses[index]:
            self._addresses[index] = answer.result()
            # The old channel stays open: closing it would cancel its callers, not send them on.
            self.channels.append(self._channel(self._library, answer.result()))
            self._stubs[index] = CompactionServiceStub(self.channels[-1])  # type: ignore[no-untyped-call]
