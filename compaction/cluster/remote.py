"""Errors on the way to and from actors."""

from concurrent.futures import Future
from typing import TypeVar

from ray.exceptions import RayTaskError

from compaction.core.errors import CompactionError, InvalidRequestError

T = TypeVar("T")


def outcome(answer: Future[T]) -> T:
    """Our own errors come out as they were raised, without Ray's wrapping."""
    try:
        return answer.result()
    except RayTaskError as error:
        if isinstance(error.cause, CompactionError):
            raise error.cause from None
        raise


def require_positive(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise InvalidRequestError(f"{name} must be a whole number above 0, not {count!r}.")
