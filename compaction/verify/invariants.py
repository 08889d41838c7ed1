"""Holds a rollout's traces to its calls. It shares no code with what builds traces.

No prompt is put together. Each call's tokens are compared where they lie in a trace, so the work
grows with the tokens in the traces, and not with the sum of the prompts.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from compaction import RolloutInfo, Trace
from compaction import v1 as pb
from compaction.core.context import holds_whole_prompt
from compaction.core.tokens import WIDTH
from compaction.core.tree import HTTP_SUFFIX

# Rounding can put a certain token's logprob a hair above 0.
_HIGHEST_LOGPROB = 1e-4
_COPIED = ("purpose", "sampling", "logprob_mode", "weight_versions")

Calls = dict[str, pb.Call]


class Fault(NamedTuple):
    # The invariant's name.
    check: str
    detail: str


def faults(rollout: RolloutInfo, calls: Sequence[pb.Call], traces: Sequence[Trace]) -> list[Fault]:
    """`calls` are in commit order, and were read after the traces."""
    by_id: Calls = {}
    found = list(_counts(rollout, calls, traces))
    for call in calls:
        if call.call_id in by_id or (call.parent_call_id and call.parent_call_id not in by_id):
            # What follows walks from calls to their parents, which takes a tree.
            return [*found, _at(call, "durable", "is recorded twice, or without its parent")]
        by_id[call.call_id] = call
        found += _record(call, by_id.get(call.parent_call_id))
    found += _boundaries(by_id)
    for trace in traces:
        if trace.trace_count:
            found += _trace(trace, by_id)
    return found + list(_once(traces, by_id))


def _at(call: pb.Call, check: str, detail: str) -> Fault:
    return Fault(check, f"call {call.call_id!r} {detail}")


def _end(call: pb.Call | None) -> int:
    return call.usage.prompt_tokens + call.usage.sampled_tokens if call else 0


def _counts(
    rollout: RolloutInfo, calls: Sequence[pb.Call], traces: Sequence[Trace]
) -> Iterator[Fault]:
    if rollout.finished_at is not None and len(calls) != rollout.call_count:
        yield Fault(
            "durable", f"{rollout.call_count} calls were committed, {len(calls)} are stored"
        )
    spans = [span for trace in traces for span in trace.proto.trace.spans if not span.excluded]
    trained = sum(span.end - span.start for span in spans)
    if trained != (stated := traces[0].rollout_trained_tokens):
        yield Fault("whole", f"the traces train {trained} tokens, and state a total of {stated}")


def _record(call: pb.Call, parent: pb.Call | None) -> Iterator[Fault]:
    sampled, reply = call.usage.sampled_tokens, call.reply
    before = 0 if holds_whole_prompt(call) else _end(parent)
    if len(call.added_token_ids) != (call.usage.prompt_tokens - before) * WIDTH:
        yield _at(call, "exact", "does not hold as many prompt tokens as the engine got")
    if not len(reply.token_ids) == len(reply.logprobs) == sampled * WIDTH:
        yield _at(call, "exact", f"does not hold an id and a logprob for its {sampled} tokens")
        return
    logprobs = np.frombuffer(reply.logprobs, "<f4")
    if not (np.isfinite(logprobs) & (logprobs <= _HIGHEST_LOGPROB)).all():
        yield _at(call, "exact", "has a logprob that is not finite, or is above 0")
    if any(not span.start <= span.end <= sampled for span in call.weight_versions):
        yield _at(call, "exact", "has a weight version for tokens that it did not sample")


def _boundaries(calls: Calls) -> Iterator[Fault]:
    continued: set[str] = set()
    for call in calls.values():
        parent, whole = calls.get(call.parent_call_id), holds_whole_prompt(call)
        allowed, why = [pb.BOUNDARY_KIND_UNSPECIFIED], "starts or continues a trace"
        if parent and whole:
            allowed = [pb.BOUNDARY_KIND_COMPACTION, pb.BOUNDARY_KIND_REWRITE]
            why = "replaces its parent's context"
            if _extends(call, parent, calls):
                yield _at(call, "declared", "starts a trace, though it changes no token")
        elif parent and parent.call_id in continued:
            allowed, why = [pb.BOUNDARY_KIND_BRANCH], "is a branch"
        elif parent and not call.boundary.kind:
            continued.add(parent.call_id)
        if parent and call.call_id.endswith(HTTP_SUFFIX):
            # The harness's history decides: an edit may extend an earlier call, and a repeated
            # request may hold a whole prompt.
            allowed += [pb.BOUNDARY_KIND_REWRITE, pb.BOUNDARY_KIND_BRANCH]
        if call.boundary.kind not in allowed:
            yield _at(call, "declared", f"{why}, which its boundary does not say")


def _extends(call: pb.Call, parent: pb.Call, calls: Calls) -> bool:
    """One image in the place of another changes the context, though it changes no token."""
    path = list(_back_from(parent, calls))[::-1]
    return (
        call.usage.prompt_tokens >= _end(parent)
        and all(_lies_in(call.added_token_ids, earlier) for earlier in path)
        and [image for image in call.images if image.start < _end(parent)] == _images(path)
    )


def _images(path: Sequence[pb.Call]) -> list[pb.PlacedImage]:
    return [image for call in path for image in call.images]


def _back_from(call: pb.Call, calls: Calls) -> Iterator[pb.Call]:
    """The call and its ancestors, back to the one that holds a whole prompt."""
    yield call
    while call.parent_call_id and not holds_whole_prompt(call):
        yield (call := calls[call.parent_call_id])


def _lies_in(token_ids: bytes, call: pb.Call) -> bool:
    own = call.added_token_ids + call.reply.token_ids
    return token_ids[max(_end(call) * WIDTH - len(own), 0) : _end(call) * WIDTH] == own


def _trace(trace: Trace, calls: Calls) -> Iterator[Fault]:
    name, proto = f"trace {trace.trace_index}", trace.proto.trace
    token_ids, own = proto.token_ids, [span.call_id for span in proto.spans]
    path = list(_back_from(calls[own[-1]], calls))[::-1] if own and own[-1] in calls else []
    if not path or [call.call_id for call in path[-len(own) :]] != own:
        yield Fault("exact", f"the spans of {name} are not a chain of recorded calls")
        return
    if len(token_ids) != _end(path[-1]) * WIDTH:
        yield Fault("exact", f"{name} does not end where its last call does")
    if stray := next((call for call in path if not _lies_in(token_ids, call)), None):
        yield _at(stray, "exact", f"has other tokens than {name} has in its place")
    shown = [
        (hashlib.sha256(image.data).digest(), image.start, image.end) for image in proto.images
    ]
    if shown != [(image.digest, image.start, image.end) for image in _images(path)]:
        yield Fault("exact", f"{name} has other images than its calls were shown")
    for span in proto.spans:
        if not _describes(span, call := calls[span.call_id]):
            yield _at(call, "exact", f"is not what its span in {name} says")
    first, *later = (calls[call_id] for call_id in own)
    declared = proto.boundary.kind or not first.parent_call_id
    if not declared or proto.boundary != first.boundary or any(c.boundary.kind for c in later):
        yield Fault("declared", f"{name} does not run from one boundary to the next")


def _describes(span: pb.Span, call: pb.Call) -> bool:
    return (
        (span.start, span.end) == (call.usage.prompt_tokens, _end(call))
        and span.logprobs == (b"" if span.excluded else call.reply.logprobs)
        and span.finish_reason == call.reply.finish_reason
        and all(getattr(span, name) == getattr(call, name) for name in _COPIED)
    )


def _once(traces: Sequence[Trace], calls: Calls) -> Iterator[Fault]:
    spans = (span for trace in traces for span in trace.proto.trace.spans)
    for call_id, times in Counter(span.call_id for span in spans if not span.excluded).items():
        if times > 1:
            yield Fault("once", f"call {call_id!r} is trained {times} times")
        if call_id in calls and calls[call_id].excluded:
            yield Fault("once", f"call {call_id!r} is trained, though it was recorded as excluded")
