"""Views of what a trainer reads: rollouts, their traces, and groups."""

import io
import json
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from compaction import v1 as pb
from compaction.client import versions
from compaction.client.views import Boundary, Field, Generation, Ids, Logprobs, View, to_ids
from compaction.core.advantages import Baseline, advantages


class Span(Generation):
    _shown = ("call_id", "start", "end")
    start = Field[int]()
    end = Field[int]()
    excluded = Field[bool]()
    finish_reason = Field[str]()
    reward = Field[float | None]()

    def __init__(self, proto: pb.Span) -> None:
        self.proto = proto


class Image(View):
    """Its expanded placeholder is token_ids[start:end]. `data` is the file as it was sent."""

    _shown = ("start", "end")
    data = Field[bytes]()
    digest = Field[bytes]()
    start = Field[int]()
    end = Field[int]()

    def __init__(self, proto: pb.PlacedImage) -> None:
        self.proto = proto


class RolloutInfo(View):
    _shown: tuple[str, ...] = ("rollout_id", "run", "status", "reward")
    rollout_id = Field[str]("_rollout")
    run = Field[str]("_rollout")
    group_id = Field[str]("_rollout")
    group_size = Field[int]("_rollout")
    status = Field[str]("_rollout")
    reward = Field[float | None]("_rollout")
    call_count = Field[int]("_rollout")
    started_at = Field[float]("_rollout")
    finished_at = Field[float | None]("_rollout")

    def __init__(self, rollout: pb.Rollout) -> None:
        self._rollout = rollout

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return dict(json.loads(self._rollout.metadata_json or "{}"))


class RolloutDetails(RolloutInfo):
    def __init__(self, found: pb.GetRolloutResponse) -> None:
        super().__init__(found.rollout)
        self.settings = found.settings


class Trace(RolloutInfo):
    """One training row. A rollout with no trace appears as one with no tokens and trace_count 0."""

    _shown = ("rollout_id", "trace_index", "reward", "boundary", "spans")
    cursor = Field[str]()
    trace_index = Field[int]()
    trace_count = Field[int]()
    rollout_trained_tokens = Field[int]()
    boundary = Field[Boundary | None]("_trace")
    conversation_id = Field[str]("_trace")
    conversation_name = Field[str]("_trace")

    def __init__(self, proto: pb.ListTracesResponse, rollout: pb.Rollout) -> None:
        super().__init__(rollout)
        self.proto = proto

    @cached_property
    def token_ids(self) -> Ids:
        return to_ids(self._trace.token_ids)

    @cached_property
    def spans(self) -> list[Span]:
        return [Span(span) for span in self._trace.spans]

    @cached_property
    def loss_mask(self) -> npt.NDArray[np.int8]:
        mask = np.zeros(len(self.token_ids), np.int8)
        for span in self._trace.spans:
            mask[span.start : span.end] = not span.excluded
        return mask

    @cached_property
    def logprobs(self) -> Logprobs:
        logprobs = np.zeros(len(self.token_ids), np.float32)
        for span in self._trace.spans:
            if not span.excluded:
                logprobs[span.start : span.end] = np.frombuffer(span.logprobs, "<f4")
        return logprobs

    @cached_property
    def images(self) -> list[Image]:
        return [Image(image) for image in self._trace.images]

    @property
    def image_options(self) -> dict[str, Any]:
        return dict(json.loads(self._trace.image_options_json or "{}"))

    @cached_property
    def routed_experts(self) -> npt.NDArray[np.integer[Any]] | None:
        """Tokens by layers by top-k, for every token but the last. None unless asked for."""
        pieces = [np.load(io.BytesIO(piece)) for piece in self._trace.routed_experts]
        return np.concatenate(pieces) if pieces else None

    @property
    def oldest_version(self) -> int | None:
        return versions.oldest([self._trace])

    @property
    def _trace(self) -> pb.Trace:
        return self.proto.trace


class Group(View):
    """The rollouts that share a baseline, whole."""

    _shown = ("run", "group_id", "complete", "rewards")

    def __init__(self, traces: list[Trace]) -> None:
        last = traces[-1]
        self.run, self.group_id, self.cursor = last.run, last.group_id, last.cursor
        self.rewards = {trace.rollout_id: trace.reward for trace in traces}
        # Only training rows. A rollout with none still counts, through `rewards`.
        self.traces = [trace for trace in traces if trace.trace_count]
        self.complete = len(self.rewards) >= last.group_size and None not in self.rewards.values()

    @property
    def oldest_version(self) -> int | None:
        return versions.oldest(trace.proto.trace for trace in self.traces)

    def advantages(self, baseline: Baseline = "mean", scale: bool = False) -> dict[str, float]:
        return advantages(self.rewards, baseline, scale)


def fresh_group(traces: list[Trace], least: versions.MinVersion) -> list[Group]:
    """The group, or nothing if it is stale. It goes whole, so that no baseline is skewed."""
    group = Group(traces)
    if least is None or not group.traces:
        return [group]
    name = group.group_id or traces[0].rollout_id
    return [group] if versions.is_fresh(name, group.oldest_version, least) else []
