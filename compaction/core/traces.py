"""Lays a chain of calls out as a trace."""

from collections.abc import Collection, Mapping, Sequence

from compaction import v1 as pb


def token_ids(path: Sequence[pb.Call]) -> bytes:
    """The last call's prompt and reply. `path` leads to it from a call with a whole prompt."""
    return b"".join(part for call in path for part in (call.added_token_ids, call.reply.token_ids))


def build_trace(
    path: Sequence[pb.Call], own: int, trained: Collection[str], rewards: Mapping[str, float]
) -> pb.Trace:
    """The trace of the last `own` calls. Those before them are a branch's masked prefix."""
    first = path[-own]
    return pb.Trace(
        token_ids=token_ids(path),
        spans=[_span(call, call.call_id in trained, rewards) for call in path[-own:]],
        boundary=first.boundary if first.HasField("boundary") else None,
        conversation_id=first.conversation_id,
        conversation_name=first.conversation_name,
        images=[image for call in path for image in call.images],
        routed_experts=[rows for call in path for rows in call.routed_experts],
    )


def _span(call: pb.Call, trained: bool, rewards: Mapping[str, float]) -> pb.Span:
    return pb.Span(
        start=call.usage.prompt_tokens,
        end=call.usage.prompt_tokens + call.usage.sampled_tokens,
        logprobs=call.reply.logprobs if trained else b"",
        excluded=not trained,
        call_id=call.call_id,
        purpose=call.purpose,
        finish_reason=call.reply.finish_reason,
        sampling=call.sampling,
        logprob_mode=call.logprob_mode,
        weight_versions=call.weight_versions,
        reward=rewards.get(call.call_id),
    )


def what_changed(rewrite: pb.Boundary) -> str:
    changes = ["the tools"] * rewrite.tools_changed
    if rewrite.HasField("first_changed_message"):
        changes.append(f"the history from message {rewrite.first_changed_message}")
    return " and ".join(changes) or "the history"
