"""Dynamo's frontend, by the route that hands vLLM's own request to a vLLM worker."""

from compaction import v1 as pb
from compaction.core.errors import EngineFailedError, UnavailableError
from compaction.core.tokens import Prompt
from compaction.engines.engine import ABORTED, Job, Sample
from compaction.engines.mapping import Mapping
from compaction.engines.replies import read_choice
from compaction.engines.server import RefusedError
from compaction.engines.vllm import GENERATE, sampling_params

_CANCELLED = 499


class Dynamo(Mapping):
    name, route = "Dynamo", GENERATE
    for_processed = "Start its workers with `--logprobs-mode processed_logprobs`"
    for_raw = "Start its workers with `--logprobs-mode raw_logprobs` and without `--enable-rl`"

    async def connect(self) -> int:
        if not (window := (await self.find_model()).context_window):
            raise EngineFailedError(f"Dynamo at {self.server.name} lists no context_window.")
        return window

    def cannot(self, sampling: pb.Sampling, job: Job) -> str:
        if sampling.routed_experts:
            return "repacks routed experts in a form that is not read here. Use vLLM directly."
        return ""

    async def sample(self, prompt: Prompt, sampling: pb.Sampling, job: Job, salt: str) -> Sample:
        fields = {
            "model": job.lora or self.model,
            "cache_salt": salt or None,
            "sampling_params": sampling_params(sampling, job),
        }
        try:
            return read_choice(await self.post(fields, b"token_ids", prompt), prompt)
        except RefusedError as error:
            if error.status == _CANCELLED:  # It keeps none of an aborted generation's tokens.
                return Sample([], [], ABORTED)
            if "Model not found" in str(error) and not job.lora:  # It goes with its last worker.
                raise UnavailableError(str(error)) from None
            if error.status in (404, 501) and not job.lora:
                raise EngineFailedError(
                    f"{error} Start the frontend with DYN_VLLM_ENABLE_INFERENCE_V1_GENERATE=1, and "
                    "use vLLM workers."
                ) from None
            raise
