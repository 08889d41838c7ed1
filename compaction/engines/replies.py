"""What every engine's reply must hold, and the reader of those that follow OpenAI's `choices`."""

from typing import Annotated, TypeVar

import msgspec

from compaction import v1 as pb
from compaction.core.errors import EngineFailedError
from compaction.core.tokens import Prompt
from compaction.engines.engine import ABORTED, Sample
from compaction.engines.experts import from_npy

T = TypeVar("T")

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "abort": ABORTED,
    "cancelled": ABORTED,
}
_NO_ECHO = msgspec.Raw(b"null")
_Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Logprob(msgspec.Struct, gc=False):
    logprob: float
    token_id: int | None = None
    # "token_id:N", before vLLM 0.32.
    token: str | None = None


class _Logprobs(msgspec.Struct):
    content: list[_Logprob] | None = None
    token_logprobs: list[float] | None = None


class WeightVersion(msgspec.Struct):
    version: str
    start: _Index
    end: _Index


class _Choice(msgspec.Struct):
    finish_reason: str
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    weight_versions: list[WeightVersion] | None = None
    routed_experts: bytes | None = None
    prompt_token_ids: msgspec.Raw = _NO_ECHO


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int | None = None


class _Reply(msgspec.Struct):
    choices: tuple[_Choice]
    # The Rust front end sends none.
    usage: _Usage | None = None
    # vLLM's token route echoes here, if it is asked to.
    prompt_token_ids: msgspec.Raw = _NO_ECHO


_DECODER = msgspec.json.Decoder(_Reply)


def read_choice(body: bytes, prompt: Prompt, must_echo: bool = False) -> Sample:
    reply = decode(_DECODER, body)
    (choice,) = reply.choices
    reason = finish_reason(choice.finish_reason)
    if reason == ABORTED and not choice.token_ids:
        return Sample([], [], ABORTED)
    if choice.token_ids is None or choice.logprobs is None:
        raise EngineFailedError(
            "The engine returned no token ids or no logprobs, and neither is rebuilt from text."
        )
    if usage := reply.usage:
        check_counts(usage.prompt_tokens, usage.completion_tokens, prompt, choice.token_ids)
    if must_echo or choice.prompt_token_ids != _NO_ECHO:
        _check_echo((reply if must_echo else choice).prompt_token_ids, prompt)
    return Sample(
        token_ids=choice.token_ids,
        logprobs=_logprobs(choice.logprobs, choice.token_ids),
        finish_reason=reason,
        weight_versions=spans(choice.weight_versions),
        routed_experts=from_npy(choice.routed_experts) if choice.routed_experts else None,
    )


def decode(decoder: "msgspec.json.Decoder[T]", body: bytes) -> T:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise EngineFailedError(f"The engine's reply is not valid: {error}.") from None


def finish_reason(name: str) -> pb.FinishReason:
    if name not in _FINISH_REASONS:
        raise EngineFailedError(f"The engine finished with {name!r}.")
    return _FINISH_REASONS[name]


def spans(versions: list[WeightVersion] | None) -> list[pb.WeightVersion]:
    return [pb.WeightVersion(version=v.version, start=v.start, end=v.end) for v in versions or ()]


def check_counts(read: int | None, sampled: int | None, prompt: Prompt, ids: list[int]) -> None:
    if read not in (None, prompt.length):
        raise EngineFailedError(
            f"The engine counted {read} prompt tokens, but was sent {prompt.length}."
        )
    if sampled not in (None, len(ids)):
        raise EngineFailedError(
            f"The engine counted {sampled} sampled tokens, but returned {len(ids)}."
        )


def _check_echo(echo: msgspec.Raw, prompt: Prompt) -> None:
    """As text, because this holds the event loop: neither side's ids are decoded."""
    if bytes(echo) != (sent := prompt.json()) and msgspec.json.format(echo, indent=-1) != sent:
        raise EngineFailedError("The engine did not echo the prompt that it was sent.")


def _logprobs(logprobs: _Logprobs, ids: list[int]) -> list[float]:
    if logprobs.content is None:
        return logprobs.token_logprobs or []
    entries = logprobs.content
    if ids and len(entries) == len(ids) and not _are_for(entries, ids):
        raise EngineFailedError("The engine's logprobs are for other tokens than it sampled.")
    return [entry.logprob for entry in entries]


def _are_for(entries: list[_Logprob], ids: list[int]) -> bool:
    if entries[0].token_id is not None:
        return [entry.token_id for entry in entries] == ids
    names = msgspec.json.encode(ids)[1:-1].replace(b",", b'","token_id:')
    return msgspec.json.encode([entry.token for entry in entries]) == b'["token_id:%b"]' % names
