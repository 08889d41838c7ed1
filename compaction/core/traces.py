"""Lays a chain of calls out as a trace."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from compaction import v1 as pb
from compaction.core.tree import Node


class Piece(NamedTuple):
    """What a call adds to a trace. It is stored apart, so that a reader need not parse the call."""

    added_token_ids: bytes
    sampled_token_ids: bytes
    # A serialized Trace with the call's span. Joining such bytes joins their repeated fields.
    fields: bytes


def take_piece(call: pb.Call) -> Piece:
    """Moves the large fields out of `call`, so that each is stored once."""
    reply, usage, trace = call.reply, call.usage, pb.Trace()
    span = trace.spans.add(
        start=usage.prompt_tokens,
        end=usage.prompt_tokens + usage.sampled_tokens,
        logprobs=reply.logprobs,
        call_id=call.call_id,
        purpose=call.purpose,
        finish_reason=reply.finish_reason,
        logprob_mode=call.logprob_mode,
        weight_versions=call.weight_versions[:],
    )
    span.sampling.CopyFrom(call.sampling)
    call.ClearField("sampling")
    if call.HasField("boundary") or not call.parent_call_id:
        trace.conversation_id = call.conversation_id
        trace.conversation_name = call.conversation_name
    if call.HasField("boundary"):
        trace.boundary.CopyFrom(call.boundary)
    if call.images or call.routed_experts:
        trace.MergeFrom(pb.Trace(images=call.images, routed_experts=call.routed_experts))
        del call.routed_experts[:]
    piece = Piece(call.added_token_ids, reply.token_ids, trace.SerializeToString())
    call.added_token_ids = reply.token_ids = reply.logprobs = b""
    return piece


def put_back(call: pb.Call, piece: Piece) -> None:
    call.added_token_ids, call.reply.token_ids, fields = piece
    trace = pb.Trace.FromString(fields)
    call.reply.logprobs = trace.spans[0].logprobs
    call.sampling.CopyFrom(trace.spans[0].sampling)
    call.routed_experts.extend(trace.routed_experts)


def token_ids(path: Sequence[Piece]) -> bytes:
    """The last call's prompt and reply. `path` leads to it from a call with a whole prompt."""
    return b"".join([ids for piece in path for ids in piece[:2]])


def lay_out(
    trace: pb.Trace,
    path: Sequence[Piece],
    chain: Sequence[Node],
    trained: Collection[str],
    rewards: Mapping[str, float],
) -> None:
    """Fills `trace` with `chain`, which ends `path`. Calls before it are a masked prefix."""
    fields = [piece.fields for piece in path]
    trace.MergeFromString(b"".join(fields[: -len(chain)]))
    trace.ClearField("spans")
    trace.ClearField("boundary")
    trace.MergeFromString(b"".join(fields[-len(chain) :]))
    trace.token_ids = token_ids(path)
    for at, node in enumerate(chain):
        if node.call_id not in trained:
            trace.spans[at].excluded, trace.spans[at].logprobs = True, b""
        if node.call_id in rewards:
            trace.spans[at].reward = rewards[node.call_id]


def what_changed(rewrite: pb.Boundary) -> str:
    changes = ["the tools"] * rewrite.tools_changed
    if rewrite.HasField("first_changed_message"):
        changes.append(f"the history from message {rewrite.first_changed_message}")
    return " and ".join(changes) or "the history"
