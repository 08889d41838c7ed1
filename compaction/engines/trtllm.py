"""TensorRT-LLM's trtllm-serve, by /v1/completions, which gives ids if it does not detokenize."""

from compaction import v1 as pb
from compaction.core.errors import EngineFailedError, InvalidRequestError
from compaction.core.sampling import NEUTRAL
from compaction.core.tokens import Prompt
from compaction.engines.engine import Job, Sample
from compaction.engines.mapping import Mapping, Probe
from compaction.engines.modes import Applied
from compaction.engines.replies import read_choice

_HONOURED = ("temperature", "top_p", "top_k")


class TrtLlm(Mapping):
    name, route = "TensorRT-LLM", "/v1/completions"
    for_processed = "trtllm-serve cannot be asked for others. Leave those settings out"
    for_raw = "trtllm-serve cannot be asked for others. Leave those settings out"
    takes_salt = False
    options = ("model", "window")

    async def connect(self) -> int:
        window = self.server.url.query.get("window", "")
        if not (window.isdecimal() and int(window)):
            raise InvalidRequestError(
                f"TensorRT-LLM at {self.server.name} does not tell its window. End the URL in "
                "?window=N, where N is its --max_seq_len."
            )
        await self.find_model()
        return int(window)

    async def find_applied(self, probe: Probe) -> Applied:
        return await self.find_applied_by_heat(probe)

    def cannot(self, sampling: pb.Sampling, job: Job) -> str:
        if job.lora:
            return "takes a LoRA adapter only by its number and path, not by its name."
        if sampling.routed_experts:
            return "returns no routed experts."
        if sampling.stop:
            return "matches stop strings as token sequences when it returns ids, and misses some."
        unsure = [n for n in NEUTRAL if n not in _HONOURED and getattr(sampling, n) != NEUTRAL[n]]
        if unsure := unsure + ["seed"] * sampling.HasField("seed"):
            return f"accepts {', '.join(unsure)}, but whether that applies depends on its sampler."
        return ""

    async def sample(self, prompt: Prompt, sampling: pb.Sampling, job: Job, salt: str) -> Sample:
        fields = {name: getattr(sampling, name) for name in _HONOURED} | {
            "model": self.model,
            "max_tokens": sampling.max_tokens,
            # 0 would give none.
            "logprobs": 1,
            "detokenize": False,
            "add_special_tokens": False,
            "stop_token_ids": list(sampling.stop_token_ids),
            # Otherwise it cuts a stop token off the ids.
            "include_stop_str_in_output": True,
        }
        sample = read_choice(await self.post(fields, b"prompt", prompt), prompt)
        stops, stopped = sampling.stop_token_ids, sample.finish_reason == pb.FINISH_REASON_STOP
        if stops and stopped and not {*sample.token_ids[-1:]} & {*stops}:
            raise EngineFailedError(
                "The engine left out the token that it stopped at, so the ids are not all that it "
                "sampled. Use TensorRT-LLM's PyTorch backend."
            )
        return sample
