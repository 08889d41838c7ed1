"""Groups as the data that NeMo-RL's `Policy.train` takes. See docs/trainers/nemo-rl.md."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from compaction.client.traces import Group, Trace
from compaction.core.advantages import Baseline
from compaction.core.errors import InvalidRequestError
from compaction.training.batches import make_batch
from compaction.training.rows import require_text

# A row that only pads the batch still has to hold a token after the loss shifts it by one.
_PADDING_LENGTH = 2


def train_data(
    groups: Iterable[Group],
    *,
    sampling: Mapping[str, Any] | None = None,
    baseline: Baseline = "mean",
    scale: bool = False,
    rows_multiple: int = 1,
    length_multiple: int = 1,
) -> dict[str, torch.Tensor]:
    """Advantages are included: NeMo-RL's estimators would group rows by equal prompts."""
    if length_multiple < 1:
        raise InvalidRequestError("length_multiple must be at least 1.")
    batch = make_batch(
        groups, sampling=sampling, baseline=baseline, scale=scale, rows_multiple=rows_multiple
    )
    require_text(batch.traces)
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
    return {name: torch.from_numpy(array) for name, array in data.items()}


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
