"""What a worker and a reader must remember between requests. Nothing here waits."""

import itertools
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from compaction import v1 as pb
from compaction.client import requests
from compaction.client.traces import Trace
from compaction.client.views import Call, Reply
from compaction.core import errors, tree

Request = pb.CompactAndGenerateRequest
# After these the call may have been committed all the same.
_UNKNOWN_OUTCOME = (errors.UnavailableError, errors.RequestTimeoutError)


@dataclass
class Ledger:
    """One worker's account of a rollout."""

    rollout_id: str
    clock: float
    # Numbered call ids make seeded rollouts repeatable. A resumed worker needs a prefix of its own.
    prefix: str = "c"
    # The last call that was received on each branch.
    received: set[str] = field(default_factory=set)
    # Calls that were given up on, until the service has been told.
    lost: set[str] = field(default_factory=set)
    named: dict[str, "Line"] = field(default_factory=dict)
    _count: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    @classmethod
    def resumed(
        cls, found: pb.GetRolloutResponse, call_id: str | None, calls: Sequence[Call]
    ) -> "Ledger":
        """With a `call_id`, all of `calls` that were committed after it count as never received."""
        ledger = cls(found.rollout.rollout_id, found.settings.clock, f"{secrets.token_hex(4)}-")
        names = {head.call_id: head.conversation_name for head in found.heads}
        if call_id:
            names, ledger.lost = _rewound(ledger.rollout_id, names.keys(), call_id, calls)
        ledger.received = set(names)
        # The dead worker's generations go on, and nobody will get their replies.
        ledger.lost |= set(found.pending_call_ids) - ledger.received
        for head, name in names.items():
            ledger.line(name).heads.append(head)
        if call_id:
            ledger.line(names[call_id]).heads = [call_id]
        return ledger

    def line(self, name: str, tools: requests.Tools | None = None) -> "Line":
        line = self.named.setdefault(name, Line(self, name))
        line.tools = line.tools if tools is None else tools
        return line

    def next_call_id(self) -> str:
        return f"{self.prefix}{next(self._count)}"


def _rewound(
    rollout_id: str, heads: Iterable[str], call_id: str, calls: Sequence[Call]
) -> tuple[dict[str, str], set[str]]:
    """The heads as they were when `call_id` was committed, with their conversations' names, and
    the calls that came later."""
    parents = {call.call_id: call.parent_call_id for call in calls}
    if call_id not in parents:
        raise errors.NotFoundError(f"Rollout {rollout_id!r} has no call {call_id!r}.")
    ids = list(parents)
    later, received = set(ids[ids.index(call_id) + 1 :]), {*heads, call_id}
    for one in reversed(ids):
        if one in received:
            received.add(parents[one])
    then = {*tree.heads(parents, later | (parents.keys() - received)), call_id}
    return {call.call_id: call.conversation_name for call in calls if call.call_id in then}, later


@dataclass
class Line:
    """A place in a conversation, which moves on with each reply."""

    ledger: Ledger
    name: str = ""
    tools: requests.Tools | None = None
    # The call to go on from. Only a resume can find several.
    heads: list[str] = field(default_factory=list)
    last_reply: Reply | None = None
    _unanswered: Request | None = None
    _busy: threading.Lock = field(default_factory=threading.Lock)

    @property
    def head(self) -> str:
        if len(self.heads) > 1:
            raise errors.InvalidRequestError(
                f"The conversation has several branches, ending in {', '.join(self.heads[:8])}. "
                "Go on from one with branch(call_id)."
            )
        return self.heads[0] if self.heads else ""

    def branch(self, at: Reply | str | None) -> "Line":
        if isinstance(at, Reply) and at.rollout_id != self.ledger.rollout_id:
            raise errors.InvalidRequestError(f"That reply belongs to rollout {at.rollout_id!r}.")
        head = at.call_id if isinstance(at, Reply) else at or self.head
        return Line(self.ledger, self.name, self.tools, [head] if head else [])

    @contextmanager
    def sending(
        self, messages: requests.Messages, options: requests.GenerateOptions
    ) -> Iterator[Request]:
        if not self._busy.acquire(blocking=False):
            raise errors.InvalidRequestError(
                "The conversation is already generating. Wait for that reply, or use branch()."
            )
        request = None
        try:
            yield (request := self._request(messages, options))
        except BaseException as error:
            refused = isinstance(error, errors.CompactionError) and not error.retried
            if request is not None and (not refused or isinstance(error, _UNKNOWN_OUTCOME)):
                self._unanswered = request
            raise
        finally:
            self._busy.release()

    def receive(self, request: Request, response: pb.CompactAndGenerateResponse) -> Reply:
        self.ledger.received.add(request.call_id)
        self.ledger.received.discard(request.parent_call_id)
        self.ledger.lost.difference_update([request.call_id, *request.lost_call_ids])
        self.heads = [request.call_id]
        self.last_reply = Reply(self.ledger.rollout_id, request.call_id, response)
        return self.last_reply

    def _request(self, messages: requests.Messages, options: requests.GenerateOptions) -> Request:
        place = {"parent_call_id": self.head} if self.head else {"conversation_name": self.name}
        if not self.head and options.get("tools") is None:
            options = {**options, "tools": self.tools}
        request = requests.generate(messages, options, rollout_id=self.ledger.rollout_id, **place)
        request.clock = self.ledger.clock
        earlier, self._unanswered = self._unanswered, None
        if earlier is not None and _repeats(request, earlier):
            return earlier  # Asking again after a timeout joins the generation that is under way.
        if earlier is not None:
            self.ledger.lost.add(earlier.call_id)
        request.call_id = request.call_id or self.ledger.next_call_id()
        request.lost_call_ids.extend(sorted(self.ledger.lost - {request.call_id}))
        return request


def _repeats(request: Request, earlier: Request) -> bool:
    same = Request(call_id=earlier.call_id, lost_call_ids=earlier.lost_call_ids)
    same.MergeFrom(request)
    return same == earlier


class Reading:
    """A reader's place in the log. It lets no trace out until its rollout or group is whole."""

    def __init__(self, **fields: object) -> None:
        if fields.get("rollout_id", "unset") in ("", None):  # That would read every rollout.
            raise errors.InvalidRequestError("rollout_id is required.")
        self._request = requests.build(pb.ListTracesRequest, **fields)
        self._held: list[pb.ListTracesResponse] = []

    def restart(self) -> pb.ListTracesRequest:
        self._held = []
        return self._request

    def add(self, message: pb.ListTracesResponse) -> list[Trace]:
        self._request.cursor = message.cursor
        self._held.append(message)
        if not message.last:
            return []
        whole, self._held = self._held, []
        firsts = {part.rollout.rollout_id: part.rollout for part in whole if not part.trace_index}
        return [Trace(part, firsts[part.rollout.rollout_id]) for part in whole]
