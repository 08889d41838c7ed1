"""A request's history and tools as digests, which is all that a call keeps of old messages."""

from itertools import takewhile

from compaction.core import echoes


class Asked:
    def __init__(self, history: echoes.Transcript, tools_json: str) -> None:
        self.replies, self.thoughts = history.replies, history.thoughts
        self.prints, self.chain, self.tools_json = history.prints, history.chain, tools_json
        self.tools = echoes.digest(echoes.canonical(tools_json or "[]"))
        self.whole = echoes.digest(self.chain[-1], self.tools)
        leading = takewhile(lambda said: said.role in ("system", "developer"), history.messages)
        self.system_messages = len(list(leading))

    def prefix(self, at: int) -> bytes:
        return echoes.with_thought(self.chain[at], self.thoughts.get(at))

    def reply(self, at: int) -> bytes:
        return echoes.with_thought(self.prints[at], self.thoughts.get(at))

    def marker(self, at: int) -> bytes:
        """Of a prefix together with the tools."""
        return echoes.digest(self.chain[at], self.tools, b"tools")

    def reasoned(self, answered: bytes, at: int) -> bytes | None:
        """Of a prefix that ends in the reply `at`, with the reasoning before it, if any."""
        older = [b"%d:%b" % one for one in self.thoughts.items() if one[0] < at]
        return echoes.digest(answered, *older, b"reasoning") if older else None
