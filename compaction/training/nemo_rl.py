"""Groups as the data that NeMo-RL's `Policy.train` takes. See docs/trainers/nemo-rl.md."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from compaction.client.traces import Group, Trace
from compaction.core.errors import InvalidRequestError
from compaction.training.batches import make_batch
from compaction.training.images import processor_inputs
from compaction.training.rows import require

# A row that only pads the batch still has to hold a token after the loss shifts it by one.
_PADDING_LENGTH = 2
_IGNORED_UNLESS_NULL = (
    "advantage_clip_low",
    "advantage_clip_high",
    "seq_logprob_error_threshold",
    "invalid_tool_call_advantage",
    "malformed_thinking_advantage",
)


def train_data(
    groups: Iterable[Group],
    *,
    estimator: Any = None,
    sampling: Mapping[str, Any] | None = None,
    processor: Any = None,
    rows_multiple: int = 1,
    length_multiple: int = 1,
) -> dict[str, Any]:
    """`estimator` is NeMo-RL's GRPOAdvantageEstimator. Without it the baseline is the mean."""
    if length_multiple < 1:
        raise InvalidRequestError("length_multiple must be at least 1.")
    groups = list(groups)
    batch = make_batch(groups, sampling=sampling, rows_multiple=rows_multiple, processor=processor)
    if estimator is not None:
        by_rollout = _estimated(groups, estimator)
        for row, trace in enumerate(batch.traces):
            batch.advantages[row] = batch.loss_mask[row] * by_rollout[trace.rollout_id]
    lengths = np.count_nonzero(batch.trace_numbers, axis=1)
    margin = (0, 0), (0, -batch.input_ids.shape[1] % length_multiple)
    data: dict[str, npt.NDArray[Any]] = {
        "input_ids": np.pad(batch.input_ids, margin),
        "input_lengths": np.maximum(lengths, _PADDING_LENGTH),
        "token_mask": np.pad(batch.loss_mask, margin).astype(np.int64),
        "sample_mask": (lengths > 0).astype(np.float32),
        "generation_logprobs": np.pad(batch.logprobs, margin),
        "advantages": np.pad(batch.advantages, margin),
    }
    if any(trace.routed_experts is not None for trace in batch.traces):
        data["routed_experts"] = _routes(batch.traces, data["input_ids"].shape)
    tensors = {name: torch.from_numpy(array) for name, array in data.items()}
    return tensors | _image_inputs(batch.traces, processor, tensors["input_ids"])


def _estimated(groups: list[Group], estimator: Any) -> dict[str, float]:
    """It groups rows by equal prompts, so it gets a row a rollout, whose prompt is its group."""
    found: dict[str, float] = {}
    for group in groups:
        if rewards := {key: value for key, value in group.rewards.items() if value is not None}:
            column = torch.ones(len(rewards), 1)
            values = estimator.compute_advantage(column, torch.tensor([*rewards.values()]), column)
            found |= zip(rewards, values[:, 0].tolist(), strict=True)
    return found


def _image_inputs(traces: list[Trace], processor: Any, input_ids: torch.Tensor) -> dict[str, Any]:
    """A PackedTensor keeps each row's pixels with the row when NeMo-RL shards the batch."""
    if not any(trace.images for trace in traces):
        return {}
    from nemo_rl.data.multimodal_utils import PackedTensor, extract_multimodal_model_inputs

    data: dict[str, Any] = {}
    for row, trace in enumerate(traces):
        length = len(trace.token_ids)
        inputs = processor_inputs([trace], processor) | {"input_ids": input_ids[row, :length]}
        for name, value in extract_multimodal_model_inputs(processor, inputs).items():
            if name.endswith("token_type_ids"):
                data.setdefault(name, torch.zeros_like(input_ids))[row, :length] = value
            else:
                empty = PackedTensor.empty_rows_like(value, len(input_ids))
                (data.setdefault(name, empty).tensors[row],) = value.tensors
    return data


def _routes(traces: list[Trace], shape: tuple[int, ...]) -> npt.NDArray[np.int16]:
    known = [trace.routed_experts for trace in traces if trace.routed_experts is not None]
    if len(known) < len(traces):
        raise InvalidRequestError("Only some of the batch's rollouts asked for routed_experts.")
    layers, top_k = known[0].shape[1:]
    # NeMo-RL's own filler, for the last token and for padding: it refuses a repeated expert.
    routes = np.tile(np.arange(top_k, dtype=np.int16), (*shape, layers, 1))
    for row, experts in enumerate(known):
        routes[row, : len(experts)] = experts
    return routes


def check_config(config: Any) -> None:
    """Refuses the settings that would count traces as rollouts, or that the loop would ignore."""
    grpo, loss, engine = config.grpo, config.loss_fn, config.policy["generation"]
    vllm = engine.get("vllm_cfg", {})
    # `grpo_train` applies these, and the recipe's loop takes its place.
    ignored = {
        "async_grpo.enabled": grpo.async_grpo and grpo.async_grpo.enabled,
        "use_dynamic_sampling": grpo.use_dynamic_sampling,
        "overlong_filtering": grpo.overlong_filtering,
        "reward_shaping.enabled": grpo.reward_shaping.enabled,
        "reward_scaling.enabled": grpo.reward_scaling.enabled,
        **{name: getattr(grpo, name) is not None for name in _IGNORED_UNLESS_NULL},
    }
    rules = {
        "grpo.adv_estimator.name=grpo": grpo.adv_estimator.name == "grpo",
        "loss_fn.token_level_loss=true, or each trace weighs as a rollout": loss.token_level_loss,
        "loss_fn.sequence_level_importance_ratios=false, or each trace has its own ratio": (
            not loss.sequence_level_importance_ratios
        ),
        "policy.generation.backend=vllm, with async_engine and expose_http_server": (
            engine["backend"] == "vllm"
            and vllm.get("async_engine")
            and vllm.get("expose_http_server")
        ),
    }
    require(
        rules | {f"grpo.{name} off, as nothing applies it": not on for name, on in ignored.items()}
    )
