"""Errors off the wire, and when to try again."""

import logging
import random
import time
from typing import Any

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from compaction.core import errors

logger = logging.getLogger("compaction.client")

ADDRESS = "127.0.0.1:50051"
RETRY_SECONDS = 600.0

# The service gives each of its errors a reason, so a status without one is gRPC's own.
_BY_CODE: dict[grpc.StatusCode, type[errors.CompactionError]] = {
    grpc.StatusCode.UNAVAILABLE: errors.UnavailableError,
    grpc.StatusCode.CANCELLED: errors.UnavailableError,
    grpc.StatusCode.UNKNOWN: errors.UnavailableError,
    grpc.StatusCode.INTERNAL: errors.UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.RequestTimeoutError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.LimitExceededError,
}
_LONGEST_PAUSE = 2.0
# Longer than any attempt that merely fails to connect.
_WORKED_SECONDS = 120.0


def typed_error(failure: Any) -> errors.CompactionError:
    status, info = rpc_status.from_call(failure), error_details_pb2.ErrorInfo()
    if status and any(d.Unpack(info) for d in status.details) and info.domain == errors.DOMAIN:
        return errors.BY_REASON.get(info.reason, errors.CompactionError)(status.message)
    kind = _BY_CODE.get(failure.code(), errors.CompactionError)
    hint = " (limits.message_bytes)" if kind is errors.LimitExceededError else ""
    return kind(f"{failure.details()}{hint}")


def _was_open(failure: Any) -> bool:
    return any(key == errors.STREAM_OPEN for key, _ in failure.initial_metadata() or ())


class Retry:
    """The attempts at one request. Every RPC is idempotent, so all are tried again."""

    def __init__(self, retry_seconds: float, timeout: float | None, replicas: int) -> None:
        self._retry_seconds, self._replicas = retry_seconds, replicas
        self.failures = 0
        # gRPC takes a deadline that overflows its clock as already past.
        self._deadline = None if timeout is None else time.monotonic() + min(timeout, 10**8)
        self.reset()

    def reset(self) -> None:
        self._failing_since: float | None = None
        self._pause, self._in_a_row = 0.05, 0
        self._attempt_began = time.monotonic()

    def timeout(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def pause_after(self, failure: grpc.RpcError) -> float:
        """How long to wait before the next attempt. Raises if there is to be none."""
        error, now = typed_error(failure), time.monotonic()
        error.retried, self.failures = bool(self.failures), self.failures + 1
        if not isinstance(error, errors.UnavailableError):
            raise error from None
        # An attempt that lived for long reached a working service, so this is a new outage.
        lived, self._attempt_began = now - self._attempt_began, now
        if lived > (_LONGEST_PAUSE if _was_open(failure) else _WORKED_SECONDS):
            self.reset()
        self._in_a_row += 1
        if self._in_a_row % self._replicas:
            return 0  # There is another replica to try first.
        if not self._retry_seconds:
            raise error from None
        if self._failing_since is None:
            self._failing_since = now
            logger.warning("Trying again for up to %g s: %s", self._retry_seconds, error)
        if now - self._failing_since >= self._retry_seconds:
            raise error from None
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        pause = random.uniform(self._pause / 2, self._pause)
        if self._deadline is not None and now + pause >= self._deadline:
            raise errors.RequestTimeoutError(f"The timeout passed. The last error: {error}")
        self._attempt_began = now + pause
        return pause
