"""The limits, and the checks that name them."""

from typing import Any

import msgspec

from compaction import v1 as pb
from compaction.core.copies import copied
from compaction.core.errors import InvalidRequestError, LimitExceededError

DEFAULTS = pb.Limits(
    trace_tokens=4 * 2**20,
    message_bytes=256 * 2**20,
    rollout_calls=100_000,
    call_messages=10_000,
    tools=2048,
    json_depth=200,
    group_size=4096,
    id_bytes=512,
    metadata_bytes=2**20,
    cache_bytes=2 * 2**30,
    generation_seconds=2 * 3600,
    idle_seconds=2 * 3600,
    calls_in_flight=4096,
    calls_waiting=16_384,
    bytes_waiting=128 * 2**20,
    image_bytes=20 * 2**20,
    image_pixels=2**25,  # An 8K screen.
)


class Limits:
    def __init__(self, overrides: pb.Limits) -> None:
        self.values = copied(DEFAULTS)
        # The contexts in flight are then about those that the cache holds anyway.
        self.values.tokens_in_flight = max(
            (overrides.cache_bytes or DEFAULTS.cache_bytes) // 32, 2**24
        )
        self.values.MergeFrom(overrides)
        for field, value in overrides.ListFields():
            if not value > 0:
                raise InvalidRequestError(f"limits.{field.name} is {value}; it must be above 0.")
        if self.values.message_bytes >= 2**31:
            raise InvalidRequestError("limits.message_bytes must be below 2 GiB, as gRPC's is.")

    def check(self, name: str, amount: int, what: str) -> None:
        limit = getattr(self.values, name)
        if amount > limit:
            raise LimitExceededError(
                f"{what}: {amount}, past the limit of {limit} (limits.{name})."
            )

    def usable(self, window: int) -> int:
        """How much of an engine's window a trace may fill."""
        return min(window, self.values.trace_tokens)

    def check_id(self, value: str, what: str, *, required: bool = False) -> None:
        if required and not value:
            raise InvalidRequestError(f"{what} is required.")
        self.check("id_bytes", len(value.encode()), f"Bytes in {what}")
        if "\0" in value:
            raise InvalidRequestError(f"{what} holds a NUL character.")

    def load_json(self, text: str, kind: type, what: str) -> Any:
        """`text` as a `kind` (dict or list). No text is an empty one."""
        value = decode(text, kind, what) if text else kind()
        self.check("json_depth", json_depth(value), f"Depth of {what}")
        return value


def decode(raw: Any, kind: Any, what: str) -> Any:
    try:
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequestError(f"{what} is not valid: {str(error)[:300]}.") from None
    except RecursionError:
        raise LimitExceededError(f"{what} is nested too deeply (limits.json_depth).") from None


def json_depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [node for node in level if isinstance(node, dict | list)]:
        depth += 1
        level = [x for node in level for x in (node.values() if isinstance(node, dict) else node)]
    return depth
