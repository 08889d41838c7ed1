"""vLLM's two token routes: the bodies that they take, and what their replies must hold."""

from typing import Annotated, Any

import msgspec

from compaction import v1 as pb
from compaction.core.errors import EngineFailedError
from compaction.core.sampling import NEUTRAL
from compaction.core.tokens import Prompt
from compaction.engines.engine import ABORTED, Job, Sample
from compaction.engines.experts import from_npy

GENERATE = "/inference/v1/generate"
COMPLETIONS = "/v1/completions"

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "abort": ABORTED,
}
_Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Logprob(msgspec.Struct, gc=False):
    logprob: float
    token_id: int | None = None
    # "token_id:N", before vLLM 0.32.
    token: str | None = None


class _Logprobs(msgspec.Struct):
    content: list[_Logprob] | None = None
    token_logprobs: list[float] | None = None


class _WeightVersion(msgspec.Struct):
    version: str
    start: _Index
    end: _Index


class _Choice(msgspec.Struct):
    finish_reason: str
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    weight_versions: list[_WeightVersion] | None = None
    routed_experts: bytes | None = None
    prompt_token_ids: msgspec.Raw = msgspec.Raw(b"null")


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int | None = None


class _Reply(msgspec.Struct):
    choices: tuple[_Choice]
    # The Rust front end sends none.
    usage: _Usage | None = None


_DECODER = msgspec.json.Decoder(_Reply)


def request_body(
    route: str, model: str, prompt: Prompt, sampling: pb.Sampling, job: Job, salt: str
) -> bytes:
    settings, model = _settings(sampling), job.lora or model
    if sampling.routed_experts:
        settings["routed_experts_prompt_start"] = job.experts_from
    fields: dict[str, Any]
    if route == GENERATE:
        fields, key = {"model": model, "sampling_params": settings}, b"token_ids"
    else:
        extra = {"model": model, "return_token_ids": True, "add_special_tokens": False}
        fields, key = settings | extra, b"prompt"
    head = msgspec.json.encode(fields | {"cache_salt": salt or None})[:-1]
    return b"".join((head, b',"', key, b'":[', *prompt.chunks, b"]}"))


def _settings(sampling: pb.Sampling) -> dict[str, Any]:
    """Every field is sent: for one that is not, /v1/completions uses the model's own default."""
    settings = {name: getattr(sampling, name) for name in NEUTRAL}
    if sampling.temperature == 0 and not sampling.raw_logprobs:
        # At temperature 0 vLLM reports the logprobs of temperature 1. This picks the same token.
        settings |= {"temperature": 1.0, "top_k": 1}
    return settings | {
        "n": 1,
        "logprobs": 0,
        "max_tokens": sampling.max_tokens,
        "min_tokens": 0,
        "seed": sampling.seed if sampling.HasField("seed") else None,
        "stop": list(sampling.stop),
        "stop_token_ids": list(sampling.stop_token_ids),
        "ignore_eos": False,
        # Stop strings are matched against decoded text, and may hold control tokens.
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        # A watermark shifts the sampling distribution.
        "watermarking": False,
    }


def read_reply(body: bytes, prompt: Prompt, mode: pb.LogprobMode) -> Sample:
    try:
        reply = _DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise EngineFailedError(f"The engine's reply is not valid: {error}.") from None
    (choice,) = reply.choices
    if choice.finish_reason == "abort" and not choice.token_ids:
        return Sample([], [], ABORTED, mode)
    if choice.finish_reason not in _FINISH_REASONS:
        raise EngineFailedError(f"The engine finished with {choice.finish_reason!r}.")
    if choice.token_ids is None or choice.logprobs is None:
        raise EngineFailedError(
            "The engine returned no token ids or no logprobs, and neither is rebuilt from text."
        )
    _check_counts(reply.usage, prompt, choice.token_ids)
    _check_echo(choice.prompt_token_ids, prompt)
    return Sample(
        token_ids=choice.token_ids,
        logprobs=_logprobs(choice.logprobs, choice.token_ids),
        finish_reason=_FINISH_REASONS[choice.finish_reason],
        logprob_mode=mode,
        weight_versions=[
            pb.WeightVersion(version=span.version, start=span.start, end=span.end)
            for span in choice.weight_versions or ()
        ],
        routed_experts=from_npy(choice.routed_experts) if choice.routed_experts else None,
    )


def _check_counts(usage: _Usage | None, prompt: Prompt, ids: list[int]) -> None:
    if usage and usage.prompt_tokens != prompt.length:
        raise EngineFailedError(
            f"The engine counted {usage.prompt_tokens} prompt tokens, but was sent {prompt.length}."
        )
    if usage and usage.completion_tokens not in (None, len(ids)):
        raise EngineFailedError(
            f"The engine counted {usage.completion_tokens} sampled tokens, but returned {len(ids)}."
        )


def _check_echo(echo: msgspec.Raw, prompt: Prompt) -> None:
    text = bytes(echo)
    if text == b"null" or text == (sent := prompt.json()):
        return
    if msgspec.json.format(text, indent=-1) != sent:
        raise EngineFailedError("The engine echoed another prompt than it was sent.")


def _logprobs(logprobs: _Logprobs, ids: list[int]) -> list[float]:
    if logprobs.content is None:
        return logprobs.token_logprobs or []
    entries = logprobs.content
    if len(entries) == len(ids) and [entry.token_id for entry in entries] != ids:  # noqa: SIM102
        if [entry.token for entry in entries] != [f"token_id:{token_id}" for token_id in ids]:
            raise EngineFailedError("The engine's logprobs are for other tokens than it sampled.")
    return [entry.logprob for entry in entries]
