"""A runner for molt. See docs/trainers/molt.md."""

from collections.abc import Sequence
from typing import Any

from molt.agents import Runner, Trajectory

from compaction.client.traces import Trace
from compaction.core.errors import InvalidRequestError, LimitExceededError, SettingsMismatchError
from compaction.core.sampling import NEUTRAL
from compaction.training.agent import Agent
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
        if images:
            raise InvalidRequestError("The row has images, which this runner does not carry.")
        if (sampling_params.logprobs or 0) > 1:
            raise SettingsMismatchError(
                "Score centering needs top-k logprobs, and traces hold only the sampled token's."
            )
        sampling = {name: getattr(sampling_params, name) for name in (*NEUTRAL, "max_tokens")}
        # A runner is told of the router only through this aiohttp session.
        router = str(llm_engine.http._base_url)
        task = {"prompt": prompt, "label": label, "tools": tools}
        traces = await self.agent.play([router], task, sampling)
        return to_trajectories(traces, max_length, prompt=str(prompt), label=label)


def to_trajectories(
    traces: Sequence[Trace], max_length: int, *, prompt: str = "", label: Any = ""
) -> list[Trajectory]:
    """One rollout's traces. molt gives the list one rollout id, and counts it once."""
    rows = rollout_rows(traces)
    if (longest := max((len(trace.token_ids) for trace in rows), default=0)) > max_length:
        raise LimitExceededError(
            f"A trace has {longest} tokens, and molt would cut it to --data.max_len {max_length}."
        )
    return [_trajectory(trace, prompt, label) for trace in rows]


def _trajectory(trace: Trace, prompt: str, label: Any) -> Trajectory:
    spans, experts = [span for span in trace.spans if not span.excluded], trace.routed_experts
    return Trajectory(
        prompt=prompt,
        label=label,
        images=None,
        observation_text="",
        observation_tokens=trace.token_ids.tolist(),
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
