"""Turns a full history into a parent call and new messages.

It takes the longest prefix that ends in a known reply. If the history also departs from what
followed that reply before, or changes the tools, it is a rewrite.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from compaction import v1 as pb
from compaction.chat.chat import Chat
from compaction.core import echoes, tree
from compaction.core.asked import Asked
from compaction.core.context import Context, reply_entry
from compaction.service import prompts
from compaction.service.prompts import Draft
from compaction.store import calls, prefixes, records
from compaction.store.database import Connection
from compaction.store.prefixes import Hit, Kind
from compaction.store.rollouts import Row

_ANSWERED = (Kind.ANSWERED, Kind.FOLLOWED)


@dataclass
class Match:
    asked: Asked
    # Earlier calls for this very request.
    repeats: list[Hit]
    # The call whose reply ends the known prefix, and where the messages after it start.
    known: Hit | None = None
    start: int = 0
    # With no known prefix, a rewrite hangs from the last call of the conversation that it changes.
    parent_call_id: str = ""
    boundary: pb.Boundary | None = None
    # Of a rewrite: the known replies from `start` on, with their sampled ids, by their places.
    sampled: dict[int, pb.Entry] = field(default_factory=dict)

    @property
    def replaces(self) -> bool:
        """The whole prompt must be written anew."""
        return self.boundary is not None and (self.known is None or self.boundary.tools_changed)

    @property
    def first(self) -> int:
        """Where the messages that the call records begin."""
        return 0 if self.replaces else self.start

    def draft(self, chat: Chat, parent: Context, messages: Sequence[pb.Message]) -> Draft:
        assert self.boundary is not None
        entries = tuple(
            self.sampled.get(at) or pb.Entry(message=message)
            for at, message in enumerate(messages[self.start - self.first :], self.start)
        )
        if not self.replaces:
            return prompts.diverged(chat, parent, messages, entries, self.boundary)
        kept = parent.history[:] if self.known else ()
        return prompts.replaced(chat, parent, messages, kept + entries, self.boundary)

    def record(self, db: Connection, row: Row, number: int, sent: pb.Reply) -> None:
        """Lets later requests find the call that answered this one."""
        asked, last = self.asked, self.asked.last
        reply = last.then(echoes.Said.of(sent))
        digests = [(asked.mark(at).prefix, Kind.PREFIX) for at in range(self.start, asked.length)]
        if self.known is None:
            digests.append((asked.marker(asked.mark(0)), Kind.PREFIX))
        digests += [(asked.whole, Kind.REQUEST), (asked.marker(reply), Kind.PREFIX)]
        if reasoned := last.reasoned(reply):
            digests.append((reasoned, Kind.PREFIX))
        digests += [(reply.chain, Kind.ANSWERED), (reply.prefix, Kind.ANSWERED)]
        digests += [(reply.alone, Kind.REPLY), (reply.reply, Kind.REPLY)]
        prefixes.add(db, row, number, digests)
        if self.known:
            prefixes.mark_followed(db, row, self.known.number, self.known.digest)


def match_append(db: Connection, row: Row, asked: Asked) -> Match | None:
    """The usual case, in one small query: the history only adds to the last reply."""
    if (at := asked.last_reply) < 0:
        return None
    reply = asked.mark(at)
    reasoned = asked.mark(at - 1).reasoned(reply)
    digests = [reply.chain, reply.prefix, asked.marker(reply), asked.whole]
    hits = _find(db, row, [*digests, reasoned] if reasoned else digests)
    if reasoned and not hits[reasoned]:
        return None  # Older reasoning is not as it came last time: some may have been edited.
    found = _known_prefix(asked, hits, [at])
    return found if found.known and not _changes(found, hits) else None


def match(db: Connection, row: Row, asked: Asked) -> Match:
    count, replies = asked.length, asked.replies
    marks = list(map(asked.mark, range(count)))
    digests = [asked.whole, asked.marker(marks[0]), *(mark.prefix for mark in marks)]
    for at in replies:
        digests += [marks[at].reply, marks[at].chain, asked.marker(marks[at])]
    hits = _find(db, row, digests)
    # A digest leaves earlier reasoning out, so it proves nothing past reasoning that is new.
    new = (at for at, m in enumerate(marks) if m.thought and not (hits[m.prefix] or hits[m.reply]))
    if (end := next(new, count)) < count:
        hits[asked.whole].clear()
    found = _known_prefix(asked, hits, [at for at in replies if at < end])
    shared = next((at + 1 for at in reversed(range(end)) if _live(hits[marks[at].prefix])), 0)
    sampled = _sampled_replies(found, hits)
    if found.known:
        edited, new_tools = _departs(found.known), _has_new_tools(found, hits)
    elif related := _related(asked, hits, shared, sampled):
        found.parent_call_id = _last_call(db, row, related)
        new_tools = bool(shared) and not hits[asked.marker(marks[0])]
        edited = shared < count or not new_tools
    else:
        return found
    if _live(found.repeats):
        found.boundary = pb.Boundary(kind=pb.BOUNDARY_KIND_BRANCH, tools_changed=new_tools)
    elif edited or new_tools:
        found.boundary = pb.Boundary(kind=pb.BOUNDARY_KIND_REWRITE, tools_changed=new_tools)
        if edited:
            found.boundary.first_changed_message = max(shared, found.start)
    for at, hit in sampled.items():
        found.sampled[at] = reply_entry(records.one(db, row, hit.number))
    return found


Hits = defaultdict[bytes, list[Hit]]


def _find(db: Connection, row: Row, digests: list[bytes]) -> Hits:
    hits: Hits = defaultdict(list)
    for hit in prefixes.find(db, row, list(set(digests))):
        hits[hit.digest].append(hit)
    return hits


def _known_prefix(asked: Asked, hits: Hits, replies: list[int]) -> Match:
    for at in reversed(replies):
        reply = asked.mark(at)
        equal = {hit.number for hit in hits[reply.prefix] if hit.kind in _ANSWERED}
        # Only the digest without reasoning says whether the reply was followed.
        if answered := [hit for hit in hits[reply.chain] if hit.number in equal]:
            # Of equal replies, take one that arrived and that nothing has gone on from yet.
            known = max(answered, key=lambda hit: (not hit.lost, not _departs(hit), hit.number))
            return Match(asked, hits[asked.whole], known, at + 1, known.call_id)
    return Match(asked, hits[asked.whole])


def _departs(known: Hit) -> bool:
    """A reply that arrived has followed this one already, and the history does not hold it."""
    return known.kind == Kind.FOLLOWED and not known.head


def _has_new_tools(found: Match, hits: Hits) -> bool:
    assert found.known is not None
    same = hits[found.asked.marker(found.asked.mark(found.start - 1))]
    return all(hit.number != found.known.number for hit in same)


def _changes(found: Match, hits: Hits) -> bool:
    assert found.known is not None
    return _has_new_tools(found, hits) or (_departs(found.known) and not _live(found.repeats))


def _live(hits: list[Hit]) -> list[Hit]:
    return [hit for hit in hits if not hit.lost]


def _sampled_replies(found: Match, hits: Hits) -> dict[int, Hit]:
    """The known replies after the prefix, by their place. Equal ones are taken in call order."""
    sampled, number = {}, found.known.number if found.known else 0
    live = cache(lambda digest: _live(hits[digest]))
    for at in found.asked.replies:
        if at >= found.start and (equal := live(found.asked.mark(at).reply)):
            later = bisect(equal, number, key=lambda hit: hit.number)
            sampled[at] = equal[min(later, len(equal) - 1)]
            number = sampled[at].number
    return sampled


def _related(asked: Asked, hits: Hits, shared: int, sampled: dict[int, Hit]) -> Hit | None:
    """A call of the conversation that the history changes, or None if it starts its own."""
    if sampled:
        return sampled[max(sampled)]
    if not shared:
        return None
    only_system = shared <= asked.system_messages
    # With other tools and another task, one system message does not make it the same agent.
    digest = asked.marker(asked.mark(0)) if only_system else asked.mark(shared - 1).prefix
    related = _live(hits[digest])
    return related[-1] if related else None


def _last_call(db: Connection, row: Row, related: Hit) -> str:
    below = tree.descendants(calls.nodes(db, row), related.number)
    heads = [call_id for call_id, number in calls.heads(db, row).items() if number in below]
    return heads[-1] if heads else related.call_id
