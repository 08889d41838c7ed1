"""The model in this process, on transformers: for trying things out and for small models."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from compaction import v1 as pb
from compaction.core.errors import EngineFailedError, InvalidRequestError
from compaction.core.tokens import Prompt
from compaction.engines.engine import Job, Sample, check_sample
from compaction.engines.local_images import ImageInputs, Process

# Attention over a whole long prompt at once would need memory by its square.
_PREFILL_TOKENS = 1024


def load_model(name: str, has_vision: bool = False) -> Any:
    """On a GPU if there is one. In float32, since bfloat16's rounding would hide a wrong token."""
    kind = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    try:
        model = kind.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
        return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        raise InvalidRequestError(
            f"transformers cannot load {name!r}: {error} To use a server, pass --engine."
        ) from error


def window_of(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31 - 1


def teacher_force(model: Any, token_ids: Sequence[int], **images: Any) -> list[float]:
    """Each token's logprob given those before it, as a trainer computes it. The first gets 0."""
    ids = torch.tensor([token_ids], device=model.device)
    given = {name: tensor.to(model.device) for name, tensor in images.items()}
    with torch.inference_mode():
        logprobs = model(ids, **given).logits[0, :-1].float().log_softmax(-1)
    return [0.0, *logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()]


class LocalEngine:
    """Generates for one call at a time, in a thread of its own."""

    def __init__(
        self, model: Any, decode: Callable[[Sequence[int]], str], vocab_size: int, process: Process
    ) -> None:
        self._model, self._decode, self._vocab_size = model, decode, vocab_size
        self._images = ImageInputs(process)
        self._worker = ThreadPoolExecutor(1, "engine")
        self.window = window_of(self._model)

    def describe(self) -> str:
        return f"transformers on {self._model.device}, window {self.window}, either logprob mode"

    async def check(self, sampling: pb.Sampling) -> None:
        """It reports whichever logprobs are asked for."""
        if sampling.routed_experts:
            raise InvalidRequestError("The in-process engine reports no routed experts.")

    async def generate(self, prompt: Prompt, sampling: pb.Sampling, job: Job) -> Sample:
        if job.lora:
            raise InvalidRequestError("The in-process engine serves no LoRA adapter.")
        cancelled = threading.Event()
        try:
            future = self._worker.submit(self._generate, prompt, sampling, job, cancelled)
            sample = await asyncio.wrap_future(future)
        except (RuntimeError, IndexError, ValueError) as error:
            raise EngineFailedError(f"The model failed: {error}") from error
        finally:
            cancelled.set()
        check_sample(sample, sampling, self._vocab_size)
        return sample

    async def close(self) -> None:
        await asyncio.to_thread(self._worker.shutdown, cancel_futures=True)

    def _generate(
        self, prompt: Prompt, sampling: pb.Sampling, job: Job, cancelled: threading.Event
    ) -> Sample:
        generator = torch.Generator()
        generator.manual_seed(sampling.seed if sampling.HasField("seed") else generator.seed())
        prompt_ids = prompt.ids()
        ids, logprobs, stopped = list[int](), list[float](), False
        images = self._images.of(prompt_ids, job.images) if job.images else {}
        # Qwen-VL keeps the last images' shift of positions, and would apply it to a text prompt.
        if hasattr(self._model.base_model, "rope_deltas"):
            self._model.base_model.rope_deltas = None
        logits, cache = self._forward(prompt_ids, None, **images)
        while not cancelled.is_set():
            shaped = _shape(logits, sampling, prompt_ids, ids).log_softmax(-1)
            ids.append(int(torch.multinomial(shaped.exp(), 1, generator=generator)))
            reported = logits.log_softmax(-1) if sampling.raw_logprobs else shaped
            logprobs.append(float(reported[ids[-1]]))
            if (stopped := self._stops(ids, sampling)) or len(ids) == sampling.max_tokens:
                break
            logits, cache = self._forward(ids[-1:], cache)
        reason = pb.FINISH_REASON_STOP if stopped else pb.FINISH_REASON_LENGTH
        mode = pb.LOGPROB_MODE_RAW if sampling.raw_logprobs else pb.LOGPROB_MODE_PROCESSED
        return Sample(ids, logprobs, reason, mode)

    def _forward(self, ids: list[int], cache: Any, **images: Any) -> tuple[Any, Any]:
        device, step = self._model.device, len(ids) if images else _PREFILL_TOKENS
        given = {name: tensor.to(device) for name, tensor in images.items()}
        for start in range(0, len(ids), step):
            piece = torch.tensor([ids[start : start + step]], device=device)
            with torch.inference_mode():
                output = self._model(piece, cache=cache, use_cache=True, logits_to_keep=1, **given)
            cache = output.cache
        return output.logits[0, -1].float().cpu(), cache

    def _stops(self, ids: list[int], sampling: pb.Sampling) -> bool:
        if ids[-1] in sampling.stop_token_ids:
            return True
        # A token is at least one byte, so a stop string lies within as many tokens as its bytes.
        return any(stop in self._decode(ids[-len(stop.encode()) - 1 :]) for stop in sampling.stop)


def _shape(logits: Any, sampling: pb.Sampling, prompt: list[int], sampled: list[int]) -> Any:
    """The logits of the sampling distribution. The settings apply in vLLM's order."""
    logits = _penalize(logits.clone(), sampling, prompt, sampled)
    if sampling.temperature == 0:
        return logits.masked_fill(torch.arange(len(logits)) != logits.argmax(), -torch.inf)
    logits /= sampling.temperature
    if sampling.min_p:
        probabilities = logits.softmax(-1)
        logits[probabilities < sampling.min_p * probabilities.max()] = -torch.inf
    if 0 < sampling.top_k < len(logits):
        logits[logits < logits.topk(sampling.top_k).values[-1]] = -torch.inf
    if sampling.top_p < 1:
        rising, order = logits.sort()
        tail = rising.softmax(-1).cumsum(-1) <= 1 - sampling.top_p
        logits[order[:-1][tail[:-1]]] = -torch.inf
    return logits


def _penalize(logits: Any, sampling: pb.Sampling, prompt: list[int], sampled: list[int]) -> Any:
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(prompt + sampled).unique()
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if sampled and (sampling.presence_penalty or sampling.frequency_penalty):
        seen, counts = torch.tensor(sampled).unique(return_counts=True)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return logits
