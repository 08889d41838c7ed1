"""Sampling settings: defaults, ranges, and which logprobs they can be recorded with."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

from compaction import v1 as pb
from compaction.core.copies import copied
from compaction.core.errors import InvalidRequestError

# The settings that reshape the model's distribution, each at the value that does not.
NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}

# vLLM's own ranges. It raises a temperature below 0.01 to that without telling the caller.
_RANGES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda x: x == 0 or 0.01 <= x <= 2, "0, or from 0.01 to 2"),
    "top_p": (lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "top_k": (lambda x: x < 2**31, "below 2**31"),
    "min_p": (lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda x: 0 < x < math.inf, "above 0"),
    "presence_penalty": (lambda x: -2 <= x <= 2, "from -2 to 2"),
    "frequency_penalty": (lambda x: -2 <= x <= 2, "from -2 to 2"),
    "max_tokens": (lambda x: x >= 1, "at least 1"),
}


def resolve(*layers: pb.Sampling) -> pb.Sampling:
    """The neutral settings with each layer laid over them, checked."""
    values: dict[str, Any] = dict(NEUTRAL)
    for layer in layers:
        values |= {field.name: value for field, value in layer.ListFields()}
    for name, (allowed, wanted) in _RANGES.items():
        if name in values and not allowed(values[name]):
            raise InvalidRequestError(f"sampling.{name} is {values[name]}; it must be {wanted}.")
    sampling = pb.Sampling(**values)
    if "" in sampling.stop:
        raise InvalidRequestError("sampling.stop holds an empty string.")
    return sampling


def for_call(pinned: pb.Sampling, max_tokens: int, rollout_id: str, call_id: str) -> pb.Sampling:
    sampling = copied(pinned)
    sampling.max_tokens = max_tokens
    if pinned.HasField("seed"):
        # One seed on every call would make a group's rollouts, and a call's siblings, identical.
        digest = hashlib.sha256(repr((pinned.seed, rollout_id, call_id)).encode()).digest()
        sampling.seed = int.from_bytes(digest[:7])
    return sampling


def reshaping(sampling: pb.Sampling) -> list[str]:
    """The settings that make the sampling distribution differ from the model's."""
    return [
        f"{name}={getattr(sampling, name)}"
        for name, neutral in NEUTRAL.items()
        if getattr(sampling, name) != neutral
    ]
