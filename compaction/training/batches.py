"""Batches in which a token's weight does not depend on how its rollout was split into traces."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from compaction import v1 as pb
from compaction.client.traces import Group, Trace
from compaction.core import sampling as sampling_rules
from compaction.core.advantages import Baseline
from compaction.core.errors import InvalidRequestError, SettingsMismatchError
from compaction.documents import to_sampling
from compaction.training.images import row_inputs

Loss = Literal["token_mean", "rollout_mean"]


@dataclass(frozen=True)
class Batch:
    """Arrays of one shape, rows by tokens, padded on the right with 0. Nothing is shifted.

    The policy-gradient loss is `-(weights * advantages * new_logprobs).sum()`. The weights add up
    to 1 over the batch, so the sums of any micro-batches of its rows add up to that loss.
    """

    input_ids: npt.NDArray[np.int64]
    # They restart at 0 with each trace. None where images have positions in three dimensions, as
    # Qwen-VL's do: the model works those out itself.
    position_ids: npt.NDArray[np.int64] | None
    # 1 + the index into `traces`, and 0 on padding. A token attends only within its own number.
    trace_numbers: npt.NDArray[np.int64]
    loss_mask: npt.NDArray[np.int8]
    logprobs: npt.NDArray[np.float32]
    advantages: npt.NDArray[np.float32]
    weights: npt.NDArray[np.float32]
    traces: list[Trace]
    # What the weights were divided by: trained tokens, or rollouts. To join the batches of several
    # ranks, multiply each one's loss by its count over the sum of their counts.
    count: int
    # With images: `pixel_values` and whatever else the model's forward takes for them.
    image_inputs: dict[str, Any] = field(default_factory=dict)


def make_batch(
    groups: Iterable[Group],
    *,
    sampling: Mapping[str, Any] | None = None,
    loss: Loss = "token_mean",
    baseline: Baseline = "mean",
    scale: bool = False,
    pack_to: int | None = None,
    rows_multiple: int = 1,
    processor: Any = None,
) -> Batch:
    """`sampling` is what the trainer's own logprobs assume; traces sampled otherwise are refused.
    Rollouts with no reward are left out. `pack_to` packs traces into rows of up to that length.
    Traces with images need the model's transformers `processor`."""
    declared = sampling_rules.resolve(to_sampling(sampling or {}))
    traces, by_rollout = list[Trace](), dict[str, float]()
    for group in groups:
        if not by_rollout.keys().isdisjoint(group.rewards):
            raise InvalidRequestError(f"The group {group.group_id!r} is in the batch twice.")
        by_rollout |= group.advantages(baseline, scale)
        traces += [trace for trace in group.traces if trace.reward is not None]
    for trace in traces:
        _check_sampling(trace, declared)
    if rows_multiple < 1:
        raise InvalidRequestError("rows_multiple must be at least 1.")

    weights, count = _token_weights(traces, loss)
    places = _places([len(trace.token_ids) for trace in traces], pack_to)
    batch = _empty(traces, places, rows_multiple, count)
    positions = np.zeros_like(batch.input_ids)
    for index, (trace, (row, start)) in enumerate(zip(traces, places, strict=True)):
        at = row, slice(start, start + len(trace.token_ids))
        batch.input_ids[at], positions[at] = trace.token_ids, np.arange(len(trace.token_ids))
        batch.loss_mask[at], batch.logprobs[at] = trace.loss_mask, trace.logprobs
        batch.trace_numbers[at] = index + 1
        batch.advantages[at] = trace.loss_mask * by_rollout[trace.rollout_id]
        batch.weights[at] = trace.loss_mask * weights[trace.rollout_id]
    rows: list[list[Trace]] = [[] for _ in batch.input_ids]
    for (row, _), index in sorted(zip(places, range(len(traces)), strict=True)):
        rows[row].append(traces[index])
    images = row_inputs(rows, batch.input_ids, processor)
    if "image_grid_thw" not in images:
        return replace(batch, position_ids=positions, image_inputs=images)
    if pack_to is not None:
        raise InvalidRequestError(
            "This model gives images positions in three dimensions, and works them out only for "
            "rows of one trace. Packed, its logprobs would be wrong. Leave pack_to out."
        )
    return replace(batch, image_inputs=images)


def _check_sampling(trace: Trace, declared: pb.Sampling) -> None:
    wanted = _described(declared, declared.raw_logprobs)
    for span in (span for span in trace.proto.trace.spans if not span.excluded):
        found = _described(span.sampling, span.logprob_mode == pb.LOGPROB_MODE_RAW)
        if found != wanted:
            raise SettingsMismatchError(
                f"Call {span.call_id!r} of rollout {trace.rollout_id!r} was sampled with {found}, "
                f"but the batch declares {wanted}. Importance ratios would be wrong."
            )


def _described(sampling: pb.Sampling, raw: bool) -> str:
    """With nothing to reshape the distribution, raw and processed logprobs are the same."""
    settings = ", ".join(sampling_rules.reshaping(sampling))
    return (
        f"{settings} and {'raw' if raw else 'processed'} logprobs" if settings else "the defaults"
    )


def _token_weights(traces: list[Trace], loss: Loss) -> tuple[dict[str, float], int]:
    tokens = {trace.rollout_id: trace.rollout_trained_tokens for trace in traces}
    if loss == "token_mean":
        return dict.fromkeys(tokens, 1 / max(sum(tokens.values()), 1)), sum(tokens.values())
    if loss == "rollout_mean":
        return {key: 1 / (count * len(tokens)) for key, count in tokens.items()}, len(tokens)
    raise InvalidRequestError(f"loss is {loss!r}; it must be token_mean or rollout_mean.")


def _places(lengths: list[int], pack_to: int | None) -> list[tuple[int, int]]:
    """Each trace's row, and where in it the trace starts. The longest are placed first."""
    if pack_to is None:
        return [(row, 0) for row in range(len(lengths))]
    if max(lengths, default=0) > pack_to:
        raise InvalidRequestError(f"A trace has {max(lengths)} tokens, and pack_to is {pack_to}.")
    filled, places = np.zeros(len(lengths), np.int64), {}
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        row = int(np.argmax(filled + lengths[index] <= pack_to))
        places[index] = row, int(filled[row])
        filled[row] += lengths[index]
    return [places[index] for index in range(len(lengths))]


def _empty(
    traces: list[Trace], places: list[tuple[int, int]], rows_multiple: int, count: int
) -> Batch:
    rows = max((row + 1 for row, _ in places), default=0)
    ends = (start + len(trace.token_ids) for trace, (_, start) in zip(traces, places, strict=True))
    shape = (rows + -rows % rows_multiple, max(ends, default=0))
    return Batch(
        input_ids=np.zeros(shape, np.int64),
        position_ids=None,
        trace_numbers=np.zeros(shape, np.int64),
        loss_mask=np.zeros(shape, np.int8),
        logprobs=np.zeros(shape, np.float32),
        advantages=np.zeros(shape, np.float32),
        weights=np.zeros(shape, np.float32),
        traces=traces,
        count=count,
    )
