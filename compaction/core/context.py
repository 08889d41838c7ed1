"""The context: what the model has seen once a call is over."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from compaction import v1 as pb
from compaction.core.copies import copied
from compaction.core.tokens import WIDTH, Prompt, unpack

History = tuple[pb.Entry, ...]

# What a message costs in memory beyond its bytes: a Python wrapper and a protobuf arena.
_ENTRY_OVERHEAD = 1024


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


class Context(msgspec.Struct, frozen=True):
    """Immutable, and a pure function of the stored calls. The default precedes a first call."""

    tokens: Prompt = msgspec.field(default_factory=Prompt)
    history: History = ()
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
        if record.HasField("history"):
            history, tools_json = tuple(record.history.entries), tools_of(record.history)
        else:
            history = self.history + entries_of(call.messages, task=not call.parent_call_id)
            tools_json = self.tools_json
        return Context(
            tokens=tokens,
            history=() if record.raw else _with_reply(history, record),
            images=base.images + _added_images(call),
            tools_json=tools_json,
            raw=record.raw,
            conversation_id=call.conversation_id,
            conversation_name=call.conversation_name,
            progress=copied(record.progress),  # A part would keep the whole record in memory.
            stored_bytes=base.stored_bytes + record.ByteSize(),
        )

    @property
    def memory_bytes(self) -> int:
        return 2 * self.stored_bytes + _ENTRY_OVERHEAD * (len(self.history) + 1)


def holds_whole_prompt(call: pb.Call) -> bool:
    return len(call.added_token_ids) == call.usage.prompt_tokens * WIDTH


def entries_of(messages: Sequence[pb.Message], *, task: bool = False) -> History:
    return tuple(pb.Entry(message=message, task=task) for message in messages)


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


def _with_reply(history: History, record: pb.CallRecord) -> History:
    if record.goes_on:
        return (*history[:-1], reply_entry(record, history[-1].token_ids))
    return (*history, reply_entry(record))


def _added_images(call: pb.Call) -> tuple[Placed, ...]:
    if not call.images:
        return ()
    added = call.added_token_ids
    first = call.usage.prompt_tokens - len(added) // WIDTH
    return tuple(
        Placed(i.digest, i.start, added[(i.start - first) * WIDTH : (i.end - first) * WIDTH])
        for i in call.images
    )
