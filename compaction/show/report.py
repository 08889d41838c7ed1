"""One rollout as it was read, and the words in which both views describe it."""

import json
from datetime import UTC, datetime

from google.protobuf.json_format import MessageToDict

from compaction import Boundary, Call, Client, Image, RolloutInfo, Trace
from compaction import v1 as pb
from compaction.core.content import around_images
from compaction.core.traces import what_changed
from compaction.show.text import count


class Report:
    def __init__(self, client: Client, rollout_id: str) -> None:
        self.rollout = client.get_rollout(rollout_id)
        # Traces first: an open rollout may grow meanwhile, and every span needs its call.
        self.traces = [trace for trace in client.get_traces(rollout_id) if trace.spans]
        self.calls = {call.call_id: call for call in client.list_calls(rollout_id)}
        self.numbers = {call_id: number for number, call_id in enumerate(self.calls, 1)}
        self.spans = {span.call_id: span for trace in self.traces for span in trace.spans}

    def facts(self) -> dict[str, str]:
        rollout, settings = self.rollout, self.rollout.settings
        trained = sum(int(trace.loss_mask.sum()) for trace in self.traces)
        size = [count(len(self.calls), "call"), count(len(self.traces), "trace")]
        strategy = MessageToDict(settings.strategy, preserving_proto_field_name=True)
        note = " (traces are as if it finished now)" if rollout.status == "open" else ""
        facts = {
            "run": rollout.run,
            "group": rollout.group_id,
            "status": rollout.status + note,
            "reward": reward(rollout),
            "started": started(rollout),
            "model": settings.model,
            "strategy": json.dumps(strategy, ensure_ascii=False) if strategy else "none",
            "metadata": json.dumps(rollout.metadata, ensure_ascii=False),
            "size": ", ".join([*size, count(trained, "trained token")]),
        }
        return {name: value for name, value in facts.items() if value not in ("", "{}")}

    def call_notes(self, call: Call) -> list[str]:
        """Its sizes and purpose, then whatever sets it apart from a plain next call."""
        usage, span = call.reply.usage, self.spans.get(call.call_id)
        parent = self.numbers.get(call.parent_call_id)
        notes = [
            call.purpose,
            f"{usage.prompt_tokens:,} prompt + {usage.sampled_tokens:,} sampled",
            self.conversation(call),
            f"follows call {parent}" if parent and parent + 1 != self.numbers[call.call_id] else "",
            "cut by length" if call.reply.finish_reason == "length" else "",
            "in no trace" if span is None else "excluded" if span.excluded else "",
            f"overrode {' '.join(call.overridden)}" if call.overridden else "",
            f"reward {span.reward:g}" if span and span.reward is not None else "",
        ]
        return list(filter(None, notes))

    def conversation(self, call: Call) -> str:
        """Empty for the rollout's first conversation, unless it has a name."""
        if call.conversation_name:
            return f"conversation {call.conversation_name}"
        first = self.numbers[call.conversation_id]
        return f"conversation of call {first}" if first > 1 else ""


def reward(rollout: RolloutInfo) -> str:
    return "none" if rollout.reward is None else f"{rollout.reward:g}"


def started(rollout: RolloutInfo) -> str:
    return f"{datetime.fromtimestamp(rollout.started_at, UTC):%Y-%m-%d %H:%M:%S} UTC"


def trace_title(trace: Trace) -> str:
    name = f" ({trace.conversation_name})" if trace.conversation_name else ""
    cause = f"after a {trace.boundary.kind}" if trace.boundary else "from the start"
    size = f"{trace.loss_mask.sum():,} of {len(trace.token_ids):,} tokens trained"
    return f"trace {trace.trace_index + 1}{name}, {cause}: {size}"


def boundary_title(boundary: Boundary) -> str:
    cause = f" (trigger: {boundary.trigger})" if boundary.trigger else ""
    if boundary.kind == "rewrite":
        cause = f" (changed {what_changed(boundary.proto)})"
    return f"{boundary.kind} boundary{cause}: {_sizes(boundary)}"


def image_title(image: Image) -> str:
    return f"image {image.digest.hex()[:12]}, {count(image.end - image.start, 'token')}"


def content(message: pb.Message) -> str:
    return "[image]".join(around_images(message))


def step_title(step: pb.AppliedStep) -> str:
    return f"{step.name}: {count(step.messages, 'message')}, {_sizes(step)}"


def removed_title(removed: pb.Removed) -> str:
    return f"{removed.role} {removed.part}, {count(removed.characters, 'character')}"


def _sizes(change: Boundary | pb.AppliedStep) -> str:
    return f"{change.tokens_before:,} -> {change.tokens_after:,} tokens"
