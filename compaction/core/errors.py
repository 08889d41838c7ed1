"""Typed errors, the same on both sides of the wire."""

from typing import ClassVar

DOMAIN = "compaction"
# In a stream's headers, so that a client can tell a stream that broke from one that never began.
STREAM_OPEN = "compaction-stream-open"


class CompactionError(Exception):
    """`reason` is an ErrorReason of errors.proto, and `code` the name of its gRPC status code."""

    reason: ClassVar[str] = "INTERNAL"
    code: ClassVar[str] = "INTERNAL"
    # Set by the SDK: an earlier attempt at the request broke off, and may yet take effect.
    retried = False


class InvalidRequestError(CompactionError):
    reason, code = "INVALID_REQUEST", "INVALID_ARGUMENT"


class HistoryFlagError(InvalidRequestError):
    reason = "HISTORY_FLAG"


class TemplateRefusedError(InvalidRequestError):
    reason = "TEMPLATE_REFUSED"


class NotFoundError(CompactionError):
    reason, code = "NOT_FOUND", "NOT_FOUND"


class RolloutExistsError(CompactionError):
    reason, code = "ROLLOUT_EXISTS", "ALREADY_EXISTS"


class IdReusedError(CompactionError):
    reason, code = "ID_REUSED", "ALREADY_EXISTS"


class RolloutFinishedError(CompactionError):
    reason, code = "ROLLOUT_FINISHED", "FAILED_PRECONDITION"


class GroupClosedError(CompactionError):
    reason, code = "GROUP_CLOSED", "FAILED_PRECONDITION"


class RewriteRefusedError(CompactionError):
    reason, code = "REWRITE_REFUSED", "FAILED_PRECONDITION"


class UnauthenticatedError(CompactionError):
    reason, code = "UNAUTHENTICATED", "UNAUTHENTICATED"


class SettingsMismatchError(CompactionError):
    reason, code = "SETTINGS_MISMATCH", "FAILED_PRECONDITION"


class LogprobModeError(CompactionError):
    reason, code = "LOGPROB_MODE", "FAILED_PRECONDITION"


class ContextOverflowError(CompactionError):
    reason, code = "CONTEXT_OVERFLOW", "OUT_OF_RANGE"


class LimitExceededError(CompactionError):
    reason, code = "LIMIT_EXCEEDED", "RESOURCE_EXHAUSTED"


class CursorInvalidError(CompactionError):
    reason, code = "CURSOR_INVALID", "FAILED_PRECONDITION"


class CursorGapError(CursorInvalidError):
    reason = "CURSOR_GAP"


class UnavailableError(CompactionError):
    reason, code = "UNAVAILABLE", "UNAVAILABLE"


class RequestTimeoutError(CompactionError):
    reason, code = "TIMEOUT", "DEADLINE_EXCEEDED"


class StepFailedError(CompactionError):
    reason, code = "STEP_FAILED", "ABORTED"


class EngineFailedError(CompactionError):
    reason = "ENGINE_FAILED"


class StoreFailedError(CompactionError):
    reason = "STORE_FAILED"


BY_REASON: dict[str, type[CompactionError]] = {
    kind.reason: kind
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, CompactionError)
}
