"""vLLM, by its token route, or by /v1/completions where that is off."""

import asyncio
from typing import Any

from compaction import v1 as pb
from compaction.core.errors import EngineFailedError
from compaction.core.sampling import NEUTRAL
from compaction.core.tokens import Prompt
from compaction.engines import vllm_images
from compaction.engines.engine import Job, Sample
from compaction.engines.mapping import Mapping, Probe
from compaction.engines.modes import Applied
from compaction.engines.replies import read_choice
from compaction.engines.server import RefusedError

GENERATE = "/inference/v1/generate"
COMPLETIONS = "/v1/completions"
_NO_ROUTE = {403, 404, 405}


class Vllm(Mapping):
    name, route = "vLLM", GENERATE
    for_processed = "Start vLLM with `--logprobs-mode processed_logprobs`"
    for_raw = "Start vLLM with `--logprobs-mode raw_logprobs`"
    takes_images = True

    async def connect(self) -> int:
        if not (window := (await self.find_model()).max_model_len):
            raise EngineFailedError(
                f"The engine at {self.server.name} lists no model with a max_model_len. If it is "
                "not vLLM, put its kind in front, as in sglang+http://."
            )
        await self.compare_tokenizers()
        return window

    async def find_applied(self, probe: Probe) -> Applied:
        try:
            return await super().find_applied(probe)
        except RefusedError as error:
            if error.status not in _NO_ROUTE or self.route == COMPLETIONS:
                raise
        self.route = COMPLETIONS
        return await super().find_applied(probe)

    def cannot(self, sampling: pb.Sampling, job: Job) -> str:
        if job.images and self.route == COMPLETIONS:
            return "takes images only on its token route. Start it with --enable-scale-out."
        return ""

    async def sample(self, prompt: Prompt, sampling: pb.Sampling, job: Job, salt: str) -> Sample:
        settings = sampling_params(sampling, job)
        fields: dict[str, Any] = {"model": job.lora or self.model, "cache_salt": salt or None}
        if self.route == GENERATE:
            fields, key = fields | {"sampling_params": settings}, b"token_ids"
        else:
            extra = {"return_token_ids": True, "add_special_tokens": False}
            fields, key = fields | settings | extra, b"prompt"
        if job.images:
            body = await asyncio.to_thread(vllm_images.request, fields, prompt, job.images)
            return vllm_images.read(await self.server.request(self.route, body), prompt)
        return read_choice(await self.post(fields, key, prompt), prompt)


def sampling_params(sampling: pb.Sampling, job: Job) -> dict[str, Any]:
    """Every field is sent: for one that is not, /v1/completions uses the model's own default."""
    settings = {name: getattr(sampling, name) for name in NEUTRAL}
    if sampling.temperature == 0 and not sampling.raw_logprobs:
        # At temperature 0 vLLM reports the logprobs of temperature 1. This picks the same token.
        settings |= {"temperature": 1.0, "top_k": 1}
    if sampling.routed_experts:
        settings["routed_experts_prompt_start"] = job.experts_from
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
