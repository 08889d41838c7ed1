"""A request's history and tools as digests, which is all that is kept of old messages."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from compaction.core import echoes

# A `p` holds a digest or nothing.
_MARK = struct.Struct("16s16s17p17p")
_SYSTEM, _REPLY, _OTHER = b"s", b"r", b"-"
_ROLES = {"system": _SYSTEM, "developer": _SYSTEM, "assistant": _REPLY}


class Mark(NamedTuple):
    """A message's digests. The first two leave reasoning out."""

    alone: bytes = b""
    # Of the prefix that it ends.
    chain: bytes = b""
    # Of its own reasoning, and of all that the prefix holds. Each is empty if there is none.
    thought: bytes = b""
    thoughts: bytes = b""

    @property
    def prefix(self) -> bytes:
        return echoes.with_thought(self.chain, self.thought)

    @property
    def reply(self) -> bytes:
        return echoes.with_thought(self.alone, self.thought)

    def then(self, said: echoes.Said) -> "Mark":
        alone = echoes.fingerprint(said)
        chain, thought = echoes.digest(self.chain, alone), echoes.thought(said)
        thoughts = echoes.digest(self.thoughts, chain, thought) if thought else self.thoughts
        return Mark(alone, chain, thought, thoughts)

    def reasoned(self, reply: "Mark") -> bytes | None:
        """Of the prefix and the reply after it, with the reasoning before that, if any."""
        return echoes.digest(reply.chain, self.thoughts, b"reasoning") if self.thoughts else None


class Asked(NamedTuple):
    """It is packed, so that a long history is small and one copy extends it."""

    tools_json: str
    tools: bytes
    # One byte for each message.
    roles: bytes = b""
    marks: bytes = b""

    @classmethod
    def with_tools(cls, tools_json: str) -> "Asked":
        return cls(tools_json, echoes.digest(echoes.canonical(tools_json or "[]")))

    def then(self, messages: Iterable[echoes.Said]) -> "Asked":
        mark, roles, marks = self.last, bytearray(self.roles), bytearray(self.marks)
        for said in messages:
            mark = mark.then(said)
            roles += _ROLES.get(said.role, _OTHER)
            marks += _MARK.pack(*mark)
        return Asked(self.tools_json, self.tools, bytes(roles), bytes(marks))

    def mark(self, at: int) -> Mark:
        """At -1 it is that of no messages."""
        return Mark._make(_MARK.unpack_from(self.marks, at * _MARK.size)) if at >= 0 else Mark()

    def marker(self, mark: Mark) -> bytes:
        """Of a prefix together with the tools."""
        return echoes.digest(mark.chain, self.tools, b"tools")

    @property
    def length(self) -> int:
        return len(self.roles)

    @property
    def last(self) -> Mark:
        return self.mark(self.length - 1)

    @property
    def whole(self) -> bytes:
        return echoes.digest(self.last.chain, self.tools)

    @property
    def replies(self) -> list[int]:
        return [at for at, role in enumerate(self.roles) if role == ord(_REPLY)]

    @property
    def last_reply(self) -> int:
        """-1 if there is none."""
        return self.roles.rfind(_REPLY)

    @property
    def system_messages(self) -> int:
        return self.length - len(self.roles.lstrip(_SYSTEM))
