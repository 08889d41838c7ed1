"""A runner for molt. See docs/trainers/molt.md."""

import asyncio
from collections.abc import Sequence
from typing import Any

from molt.agents import Runner, Trajectory
from molt.agents.chat_agent import _wire_messages

from compaction.client.traces import Trace
from compaction.core.errors import InvalidRequestError, LimitExceededError, SettingsMismatchError
from compaction.core.sampling import NEUTRAL
from compaction.training.agent import Agent
from compaction.training.images import processor_inputs
from compaction.training.rows import rollout_rows


class CompactionRunner(Runner):  # type: ignore[misc]
    """molt loads a subclass named AgentRunner, which sets `agent`."""

    # The service renders the messages.
    PRERENDER_PROMPT = False
    agent: Agent

    async def execute(
        self,
        prompt: Any,
        label: Any,
        sampling_params: Any,
        max_length: int,
        hf_tokenizer: Any,
        llm_engine: Any,
        images: Any = None,
        tools: Any = None,
    ) -> list[Trajectory]:
        if (sampling_params.logprobs or 0) > 1:
            raise SettingsMismatchError(
                "Score centering needs top-k logprobs, and traces hold only the sampled token's."
            )
        sampling = {name: getattr(sampling_params, name) for name in (*NEUTRAL, "max_tokens")}
        # A runner is told of the router only through this aiohttp session.
        router = str(llm_engine.http._base_url)
        messages = await asyncio.to_thread(_with_images, prompt, images) if images else prompt
        task = {"prompt": messages, "label": label, "tools": tools}
        traces = await self.agent.play([router], task, sampling)
        return await asyncio.to_thread(
            to_trajectories, traces, max_length, hf_tokenizer, prompt=str(prompt), label=label
        )


def _with_images(prompt: Any, images: Any) -> list[dict[str, Any]]:
    """molt puts the row's images at the prompt's <image> marks, and skips any that it cannot."""
    given = sum(image is not None for image in (images if isinstance(images, list) else [images]))
    messages: list[dict[str, Any]] = _wire_messages(prompt, images)
    changed = [new for new, old in zip(messages, prompt, strict=True) if new is not old]
    placed = sum(part["type"] == "image_url" for message in changed for part in message["content"])
    if placed != given:
        raise InvalidRequestError(
            f"The row has {given} images, and {placed} reached its prompt. Each must load, and "
            "have an <image> mark in the text of a user message."
        )
    return messages


def to_trajectories(
    traces: Sequence[Trace],
    max_length: int,
    processor: Any = None,
    *,
    prompt: str = "",
    label: Any = "",
) -> list[Trajectory]:
    """One rollout's traces. molt gives the list one rollout id, and counts it once."""
    rows = rollout_rows(traces)
    if (longest := max((len(trace.token_ids) for trace in rows), default=0)) > max_length:
        raise LimitExceededError(
            f"A trace has {longest} tokens, and molt would cut it to --data.max_len {max_length}."
        )
    return [_trajectory(trace, processor, prompt, label) for trace in rows]


def _trajectory(trace: Trace, processor: Any, prompt: str, label: Any) -> Trajectory:
    spans, experts = [span for span in trace.spans if not span.excluded], trace.routed_experts
    inputs = processor_inputs([trace], processor)
    # molt makes the token types itself, once it has padded or packed the rows.
    pixels = {name: value for name, value in inputs.items() if not name.endswith("token_type_ids")}
    return Trajectory(
        prompt=prompt,
        label=label,
        images=None,
        observation_text="",
        observation_tokens=trace.token_ids.tolist(),
        mm_train_inputs=pixels or None,
        action_ranges=[(span.start, span.end) for span in spans],
        off_policy_action_lens=[0] * len(spans),
        rollout_log_probs=trace.logprobs.tolist(),
        # The last token was never an input. None lets the trainer route it.
        routed_experts=None if experts is None else [*experts, None],
        reward=trace.reward,
        scores=trace.reward,
        truncated=trace.status == "overlong" or any(s.finish_reason == "length" for s in spans),
        extra_logs={"traces": trace.trace_count},
    )
