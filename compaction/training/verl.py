"""An agent loop for verl's v1 trainer. See docs/trainers/verl.md."""

import asyncio
import io
import pkgutil
import time
from collections.abc import Sequence
from typing import Any

from PIL import Image
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from compaction.client.traces import Trace
from compaction.core.sampling import NEUTRAL
from compaction.images import decode
from compaction.training.agent import Agent
from compaction.training.images import processor_inputs
from compaction.training.rows import require, rollout_rows


class AgentLoop(AgentLoopBase):  # type: ignore[misc]
    """`agent` names an Agent, as `module:name`. verl makes one of these for every rollout."""

    def __init__(self, *args: Any, agent: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_config(self.config)
        self._agent: Agent = pkgutil.resolve_name(agent)

    async def run(self, sampling_params: dict[str, Any], **task: Any) -> list[AgentLoopOutput]:
        sampling = {name: sampling_params[name] for name in NEUTRAL.keys() & sampling_params}
        sampling["max_tokens"] = self.rollout_config.response_length
        sampling["routed_experts"] = self.rollout_config.enable_rollout_routing_replay
        # The load balancer's ids are the servers' addresses. verl gives a loop no public way to it.
        servers = await self.server_manager._load_balancer.get_all_servers.remote()
        engines = [f"http://{address}" for address in servers]
        if self.processor is not None:
            task["raw_prompt"] = await asyncio.to_thread(_with_image_files, task["raw_prompt"])
        started = time.monotonic()
        traces = await self._agent.play(
            engines, task, sampling, rollout_id=f"{task['uid']}_{task['session_id']}"
        )
        # Step n samples from the weights that step n - 1 left.
        version, seconds = task["global_steps"] - 1, time.monotonic() - started
        return await asyncio.to_thread(to_outputs, traces, version, seconds, self.processor)


def _with_image_files(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """verl's datasets hold Pillow images, and the service takes files' bytes."""
    return [
        message | {"content": [_as_file(part) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def _as_file(part: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(part.get("image"), Image.Image):
        return part
    if part.get("bytes"):
        return {"type": "image", "image": part["bytes"]}
    part["image"].save(file := io.BytesIO(), "PNG")
    return {"type": "image", "image": file.getvalue()}


def to_outputs(
    traces: Sequence[Trace], version: int, seconds: float = 0, processor: Any = None
) -> list[AgentLoopOutput]:
    """One rollout's traces, sampled from the weights of step `version`."""
    # verl reads a rollout's advantage at its last row's first trained token, so each needs one.
    return [_output(trace, version, seconds, processor) for trace in rollout_rows(traces)]


def _output(trace: Trace, version: int, seconds: float, processor: Any) -> AgentLoopOutput:
    # Only as a check. verl takes images, not tensors, and would not compare their tokens with ours.
    processor_inputs([trace], processor)
    images = [decode(image.data) for image in trace.images]
    first = int(trace.loss_mask.argmax())
    return AgentLoopOutput(
        prompt_ids=trace.token_ids[:first].tolist(),
        response_ids=trace.token_ids[first:].tolist(),
        response_mask=trace.loss_mask[first:].tolist(),
        response_logprobs=trace.logprobs[first:].tolist(),
        routed_experts=trace.routed_experts,
        multi_modal_data={"images": images} if images else None,
        mm_processor_kwargs={"images_kwargs": trace.image_options},
        reward_score=trace.reward,
        num_turns=trace.call_count,
        metrics={"generate_sequences": seconds},
        # verl fails without any of these three.
        extra_fields={
            "reward_extra_info": {"traces": trace.trace_count},
            "min_global_steps": version,
            "max_global_steps": version,
        },
    )


def check_config(config: Any) -> None:
    """Refuses the settings under which verl would train on our rows wrongly, most in silence."""
    trainer, algorithm, parts = config.trainer, config.algorithm, config.actor_rollout_ref
    model, rollout = parts.model, parts.rollout
    lora = max(model.lora_rank, model.lora.get("rank", 0)) and not model.lora.get("merge")
    rules = {
        "trainer.use_v1=True, or a rollout can have only one row": trainer.use_v1,
        "trainer.v1.trainer_mode=sync, or HTTP requests reach engines that are asleep": (
            trainer.v1.trainer_mode == "sync"
        ),
        "algorithm.adv_estimator=grpo, or the baseline counts traces": (
            algorithm.adv_estimator == "grpo"
        ),
        "algorithm.use_kl_in_reward=False, or only the last trace's KL counts": (
            not algorithm.use_kl_in_reward
        ),
        "distillation.enabled=False, or only the last trace has a teacher": (
            not config.distillation.enabled
        ),
        "actor_rollout_ref.actor.loss_agg_mode=token-mean, or each trace weighs as a rollout": (
            parts.actor.loss_agg_mode != "seq-mean-token-mean"
        ),
        "actor_rollout_ref.rollout.name=vllm, with no disaggregation": (
            rollout.name == "vllm" and not rollout.disaggregation.enabled
        ),
        "actor_rollout_ref.model.lora.merge=True, or HTTP requests sample the base model": not lora,
    }
    require(rules)
