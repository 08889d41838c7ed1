"""SGLang, by its own /generate route."""

import secrets

import msgspec

from compaction import v1 as pb
from compaction.core.errors import EngineFailedError
from compaction.core.sampling import NEUTRAL
from compaction.core.tokens import Prompt
from compaction.engines import replies
from compaction.engines.engine import ABORTED, Job, Sample
from compaction.engines.mapping import Mapping, Probe
from compaction.engines.modes import Applied

_MOST_STOPS = 32
_PENALTIES = frozenset({"presence_penalty", "frequency_penalty"})


class _Info(msgspec.Struct):
    # The context length, less what the cache's size and speculative decoding take from it.
    max_req_input_len: int
    enable_deterministic_inference: bool = False
    enable_watermark: bool = False
    speculative_algorithm: str | None = None


class _Finish(msgspec.Struct):
    type: str


class _Meta(msgspec.Struct):
    finish_reason: _Finish
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    # Each is a logprob, its token's id, and null.
    output_token_logprobs: list[tuple[float, int, str | None]] = []
    weight_versions: list[replies.WeightVersion] | None = None


class _Reply(msgspec.Struct):
    output_ids: list[int]
    meta_info: _Meta


_DECODER = msgspec.json.Decoder(_Reply)


class Sglang(Mapping):
    name, route = "SGLang", "/generate"
    for_processed = (
        "SGLang's logprobs never reflect top_p, top_k, min_p or greedy sampling, and reflect the "
        "temperature only without SGLANG_RETURN_ORIGINAL_LOGPROB. Leave those out"
    )
    for_raw = "Use no penalty, and start SGLang with SGLANG_RETURN_ORIGINAL_LOGPROB=1"
    _info = _Info(0)

    async def connect(self) -> int:
        await self.find_model()
        await self.compare_tokenizers()
        self._info = await self.server.ask("/server_info", _Info)
        return self._info.max_req_input_len

    async def find_applied(self, probe: Probe) -> Applied:
        return _PENALTIES | await self.find_applied_by_heat(probe)

    def cannot(self, sampling: pb.Sampling, job: Job) -> str:
        info = self._info
        if sampling.routed_experts:
            return "sends routed experts without their shape. Use vLLM to record them."
        if sampling.repetition_penalty != 1:
            return "leaves the prompt out of repetition_penalty, so it would mean something else."
        if len(sampling.stop) > _MOST_STOPS:
            return f"takes at most {_MOST_STOPS} stop strings."
        seedless = info.speculative_algorithm and not info.enable_deterministic_inference
        if seedless and sampling.HasField("seed"):
            return "ignores seeds in speculative decoding without --enable-deterministic-inference."
        return ""

    async def sample(self, prompt: Prompt, sampling: pb.Sampling, job: Job, salt: str) -> Sample:
        fields = {
            "sampling_params": self._sampling_params(sampling),
            "return_logprob": True,
            "logprob_start_len": -1,
            "lora_path": job.lora or None,
            "cache_salt": salt or None,
            # Releases without cache_salt ignore it, and keep caches apart by this.
            "extra_key": salt or None,
        }
        return _read(await self.post(fields, b"input_ids", prompt), prompt)

    def _sampling_params(self, sampling: pb.Sampling) -> dict[str, object]:
        """Every field is sent: for one that is not, --preferred-sampling-params would apply."""
        seed = sampling.seed if sampling.HasField("seed") else None
        if seed is None and self._info.enable_deterministic_inference:
            seed = secrets.randbits(63)  # It would use 42, and a group's rollouts would be alike.
        settings = {name: getattr(sampling, name) for name in NEUTRAL}
        if self._info.enable_watermark:  # A watermark shifts the sampling distribution.
            settings["watermark"] = {"enabled": False}
        return settings | {
            "top_k": sampling.top_k or -1,
            "n": 1,
            "max_new_tokens": sampling.max_tokens,
            "min_new_tokens": 0,
            "sampling_seed": seed,
            "stop": list(sampling.stop),
            "stop_token_ids": list(sampling.stop_token_ids),
            "ignore_eos": False,
            "no_stop_trim": True,
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }


def _read(body: bytes, prompt: Prompt) -> Sample:
    reply = replies.decode(_DECODER, body)
    ids, meta = reply.output_ids, reply.meta_info
    reason = replies.finish_reason(meta.finish_reason.type)
    if reason == ABORTED and not ids:
        return Sample([], [], ABORTED)
    replies.check_counts(meta.prompt_tokens, meta.completion_tokens, prompt, ids)
    if [token_id for _, token_id, _ in meta.output_token_logprobs] != ids:
        raise EngineFailedError("The engine's logprobs are for other tokens than it sampled.")
    logprobs = [logprob for logprob, _, _ in meta.output_token_logprobs]
    return Sample(ids, logprobs, reason, weight_versions=replies.spans(meta.weight_versions))
