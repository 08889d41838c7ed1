"""What an engine is, and the checks that everything it samples must pass."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy.typing as npt

from compaction import v1 as pb
from compaction.core.errors import EngineFailedError, InvalidRequestError, UnavailableError
from compaction.core.tokens import Prompt

# vLLM writes this for minus infinity and NaN.
_NOT_A_LOGPROB = -9999.0
# Rounding can put a certain token's logprob a hair above 0. More than that is a logit.
_ROUNDING = 1e-4


# The finish reason of a generation that the engine broke off, as it does for a weight update.
ABORTED = pb.FINISH_REASON_UNSPECIFIED
# What vLLM and SGLang call weights that nobody has named.
UNNAMED = "default"


class PausedError(UnavailableError):
    """The engine is there, but takes no work for now."""


class Sample(msgspec.Struct, frozen=True):
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    finish_reason: pb.FinishReason
    logprob_mode: pb.LogprobMode = pb.LOGPROB_MODE_UNSPECIFIED
    weight_versions: Sequence[pb.WeightVersion] = ()
    # Tokens by layers by top-k: from the job's `experts_from` up to the last token but one.
    routed_experts: npt.NDArray[Any] | None = None
    # The engine has named its weights before. If it now does not, it has lost them in a restart.
    names_weights: bool = False


async def _unchanged() -> None:
    pass


class Picture(NamedTuple):
    """An image whose `placeholder` is already expanded, to tokens [start, end) of the prompt."""

    digest: bytes
    data: bytes
    start: int
    end: int
    placeholder: int


class Job(NamedTuple):
    """What a generation is for."""

    # Generations of one rollout share prefixes, and so do the first ones of a group.
    rollout_id: str = ""
    group_id: str = ""
    purpose: pb.Purpose = pb.PURPOSE_ACTION
    lora: str = ""
    # Changes when the trainer says that the weights have.
    epoch: str = ""
    # The routing of the prompt's tokens before this one is already recorded.
    experts_from: int = 0
    # Called after any wait, before a request is sent. It raises if `epoch` has passed meanwhile.
    confirm: Callable[[], Awaitable[None]] = _unchanged
    images: Sequence[Picture] = ()


class Engine(Protocol):
    @property
    def window(self) -> int:
        """The most tokens that a prompt and its reply may have together."""

    def describe(self) -> str: ...

    async def check(self, sampling: pb.Sampling) -> None:
        """Raises LogprobModeError if the logprobs would not be those that `sampling` asks for."""

    async def generate(self, prompt: Prompt, sampling: pb.Sampling, job: Job) -> Sample:
        """Every field of `sampling` is set."""

    async def close(self) -> None: ...


def unexpanded(ids: list[int], pictures: Sequence[Picture]) -> list[int]:
    """The prompt with one placeholder for each image, and none that an engine could mistake."""
    short, done = list[int](), 0
    for picture in pictures:
        short += [*ids[done : picture.start], picture.placeholder]
        done = picture.end
    short += ids[done:]
    if short.count(pictures[0].placeholder) != len(pictures):
        raise InvalidRequestError(
            "The prompt holds the image placeholder where there is no image: the model sampled "
            "it, or a message with `markers` spells it. It cannot hold images as well."
        )
    return short


def check_sample(sample: Sample, sampling: pb.Sampling, vocab_size: int) -> None:
    if problem := _problem(sample, sampling, vocab_size):
        raise EngineFailedError(f"The engine returned {problem}. Nothing was recorded.")


def _problem(sample: Sample, sampling: pb.Sampling, vocab_size: int) -> str:
    ids, logprobs = sample.token_ids, sample.logprobs
    if not ids and sample.finish_reason != ABORTED:
        return "no tokens"
    if len(ids) != len(logprobs):
        return f"{len(ids)} token ids but {len(logprobs)} logprobs"
    if len(ids) > sampling.max_tokens:
        return f"{len(ids)} tokens where at most {sampling.max_tokens} were asked for"
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        return f"a token id outside the vocabulary of {vocab_size}"
    if ids and not _are_logprobs(logprobs):
        return "a logprob that is not finite, or is above 0 (is --logprobs-mode set to logits?)"
    if any(not 0 <= span.start <= span.end <= len(ids) for span in sample.weight_versions):
        return "a weight version for tokens that it did not sample"
    return ""


def _are_logprobs(values: Sequence[float]) -> bool:
    # min and max can miss a NaN, and a sum cannot.
    return min(values) > _NOT_A_LOGPROB and max(values) <= _ROUNDING and not math.isnan(sum(values))
