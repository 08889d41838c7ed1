from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor

class ErrorReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ERROR_REASON_UNSPECIFIED: _ClassVar[ErrorReason]
    ERROR_REASON_INVALID_REQUEST: _ClassVar[ErrorReason]
    ERROR_REASON_HISTORY_FLAG: _ClassVar[ErrorReason]
    ERROR_REASON_TEMPLATE_REFUSED: _ClassVar[ErrorReason]
    ERROR_REASON_NOT_FOUND: _ClassVar[ErrorReason]
    ERROR_REASON_ROLLOUT_EXISTS: _ClassVar[ErrorReason]
    ERROR_REASON_ID_REUSED: _ClassVar[ErrorReason]
    ERROR_REASON_ROLLOUT_FINISHED: _ClassVar[ErrorReason]
    ERROR_REASON_SETTINGS_MISMATCH: _ClassVar[ErrorReason]
    ERROR_REASON_LOGPROB_MODE: _ClassVar[ErrorReason]
    ERROR_REASON_CONTEXT_OVERFLOW: _ClassVar[ErrorReason]
    ERROR_REASON_LIMIT_EXCEEDED: _ClassVar[ErrorReason]
    ERROR_REASON_CURSOR_INVALID: _ClassVar[ErrorReason]
    ERROR_REASON_CURSOR_GAP: _ClassVar[ErrorReason]
    ERROR_REASON_UNAVAILABLE: _ClassVar[ErrorReason]
    ERROR_REASON_TIMEOUT: _ClassVar[ErrorReason]
    ERROR_REASON_ENGINE_FAILED: _ClassVar[ErrorReason]
    ERROR_REASON_STORE_FAILED: _ClassVar[ErrorReason]
    ERROR_REASON_INTERNAL: _ClassVar[ErrorReason]
    ERROR_REASON_STEP_FAILED: _ClassVar[ErrorReason]
    ERROR_REASON_GROUP_CLOSED: _ClassVar[ErrorReason]
    ERROR_REASON_REWRITE_REFUSED: _ClassVar[ErrorReason]
    ERROR_REASON_UNAUTHENTICATED: _ClassVar[ErrorReason]
ERROR_REASON_UNSPECIFIED: ErrorReason
ERROR_REASON_INVALID_REQUEST: ErrorReason
ERROR_REASON_HISTORY_FLAG: ErrorReason
ERROR_REASON_TEMPLATE_REFUSED: ErrorReason
ERROR_REASON_NOT_FOUND: ErrorReason
ERROR_REASON_ROLLOUT_EXISTS: ErrorReason
ERROR_REASON_ID_REUSED: ErrorReason
ERROR_REASON_ROLLOUT_FINISHED: ErrorReason
ERROR_REASON_SETTINGS_MISMATCH: ErrorReason
ERROR_REASON_LOGPROB_MODE: ErrorReason
ERROR_REASON_CONTEXT_OVERFLOW: ErrorReason
ERROR_REASON_LIMIT_EXCEEDED: ErrorReason
ERROR_REASON_CURSOR_INVALID: ErrorReason
ERROR_REASON_CURSOR_GAP: ErrorReason
ERROR_REASON_UNAVAILABLE: ErrorReason
ERROR_REASON_TIMEOUT: ErrorReason
ERROR_REASON_ENGINE_FAILED: ErrorReason
ERROR_REASON_STORE_FAILED: ErrorReason
ERROR_REASON_INTERNAL: ErrorReason
ERROR_REASON_STEP_FAILED: ErrorReason
ERROR_REASON_GROUP_CLOSED: ErrorReason
ERROR_REASON_REWRITE_REFUSED: ErrorReason
ERROR_REASON_UNAUTHENTICATED: ErrorReason
