"""The context: what the model has seen once a call is over."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from compaction import v1 as pb
from compaction.core.copies import copied
from compaction.core.history import PackedHistory, entries_of
from compaction.core.tokens import WIDTH, Prompt, unpack

# What a message costs in memory beyond its bytes, and what a context does.
_ENTRY_OVERHEAD, _OVERHEAD = 64, 2048


class Placed(NamedTuple):
    """An image among some tokens."""

    digest: bytes
    start: int
    # Its expanded placeholder, packed. So an image that is kept is never looked at again.
    token_ids: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids) // WIDTH

    def moved(self, by: int) -> "Placed":
        return self._replace(start=self.start + by)


class Context(msgspec.Struct, frozen=True, gc=False):
    """Immutable, and a pure function of the stored calls. The default precedes a first call."""

    tokens: Prompt = msgspec.field(default_factory=Prompt)
    history: PackedHistory = msgspec.field(default_factory=PackedHistory)
    images: tuple[Placed, ...] = ()
    tools_json: str | None = None
    raw: bool = False
    conversation_id: str = ""
    conversation_name: str = ""
    progress: pb.Progress = msgspec.field(default_factory=pb.Progress)
    # Of the calls since the last whole prompt. No trace through them is larger on the wire.
    stored_bytes: int = 0

    @classmethod
    def of(cls, records: Sequence[pb.CallRecord]) -> "Context":
        """The context after a chain of calls whose first holds its whole prompt."""
        context = cls()
        for record in records:
            context = context.after(record)
        return context

    def after(self, record: pb.CallRecord, tokens: Prompt | None = None) -> "Context":
        """`tokens` saves encoding the call's prompt and reply again, if the caller has them."""
        call = record.call
        base = Context() if holds_whole_prompt(call) else self
        if tokens is None:
            tokens = base.tokens.extend(unpack(call.added_token_ids + call.reply.token_ids))
        return Context(
            tokens=tokens,
            history=_history_after(self.history, record),
            images=base.images + _added_images(call),
            tools_json=tools_of(record.history) if record.HasField("history") else self.tools_json,
            raw=record.raw,
            conversation_id=call.conversation_id,
            conversation_name=call.conversation_name,
            progress=copied(record.progress),  # A part would keep the whole record in memory.
            stored_bytes=base.stored_bytes + record.ByteSize(),
        )

    @property
    def memory_bytes(self) -> int:
        return 2 * self.stored_bytes + _ENTRY_OVERHEAD * len(self.history) + _OVERHEAD


def holds_whole_prompt(call: pb.Call) -> bool:
    return len(call.added_token_ids) == call.usage.prompt_tokens * WIDTH


def tools_of(holder: pb.History | pb.Call | pb.CompactAndGenerateRequest) -> str | None:
    return holder.tools_json if holder.HasField("tools_json") else None


def reply_entry(record: pb.CallRecord, begun: bytes = b"") -> pb.Entry:
    reply = record.call.reply
    entry = pb.Entry(
        token_ids=begun + reply.token_ids,
        opening=record.opening,
        cut=reply.finish_reason == pb.FINISH_REASON_LENGTH,
    )
    entry.message.CopyFrom(reply.message)
    entry.written.CopyFrom(record.written)
    return entry


def _history_after(history: PackedHistory, record: pb.CallRecord) -> PackedHistory:
    if record.raw:
        return PackedHistory()
    if record.HasField("history"):
        history, new = PackedHistory(), tuple(record.history.entries)
    else:
        new = entries_of(record.call.messages, task=not record.call.parent_call_id)
    if not record.goes_on:
        return history.then([*new, reply_entry(record)])
    history = history.then(new)
    return history.then([reply_entry(record, history[-1].token_ids)], kept=-1)


def _added_images(call: pb.Call) -> tuple[Placed, ...]:
    if not call.images:
        return ()
    added = call.added_token_ids
    first = call.usage.prompt_tokens - len(added) // WIDTH
    return tuple(
        Placed(i.digest, i.start, added[(i.start - first) * WIDTH : (i.end - first) * WIDTH])
        for i in call.images
    )
