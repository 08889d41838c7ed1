"""Reading: traces for trainers, and rollouts and calls for inspection."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from compaction import v1 as pb
from compaction.core import traces, tree
from compaction.core.errors import (
    CursorGapError,
    InvalidRequestError,
    NotFoundError,
    UnavailableError,
)
from compaction.store import calls, cursors, images, records, rollouts
from compaction.store.database import Connection, Database
from compaction.store.rollouts import Row


class _Plan(NamedTuple):
    outcome: pb.Outcome
    trained: set[str]
    rewards: dict[str, float]
    trained_tokens: int
    chains: list[list[tree.Node]]


class TraceReader:
    """Invariant 6: a cursor moves only past a whole rollout, or a whole group."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._grown = asyncio.Event()
        self._stopped = False

    def wake(self) -> None:
        self._grown.set()
        self._grown = asyncio.Event()

    def stop(self) -> None:
        self._stopped = True
        self.wake()

    async def stream(self, request: pb.ListTracesRequest) -> AsyncIterator[pb.ListTracesResponse]:
        cursor = await self._db.read(cursors.open_cursor, request)
        seen = cursors.Mark(cursor.position, cursor.nonce)
        while not self._stopped:
            grown = self._grown  # Taken before the read, so no finish falls between the two.
            entries, seen = await self._db.read(cursors.after, cursor, seen)
            for entry in entries:
                before = cursors.cursor_text(cursor)
                cursor.position, cursor.nonce = entry.position, entry.nonce
                if entry.rollouts:
                    async for message in self._send(
                        entry.rollouts, before, cursors.cursor_text(cursor)
                    ):
                        yield message
                elif not request.skip_deleted:
                    raise CursorGapError(
                        "A rollout after the cursor was deleted before it was read. Set "
                        "skip_deleted to go on without it."
                    )
            if not entries and not request.follow:
                return
            if not entries:
                await grown.wait()
        raise UnavailableError("The service is shutting down.")

    async def one(self, rollout_id: str) -> AsyncIterator[pb.ListTracesResponse]:
        async for message in self._send([await self._db.peek(rollouts.find, rollout_id)], "", ""):
            yield message

    async def _send(
        self, rows: list[Row], before: str, after: str
    ) -> AsyncIterator[pb.ListTracesResponse]:
        """Each trace is a read of its own, so no transaction is open while one is sent."""
        try:
            for row in rows:
                plan, message = await self._db.read(_first, row)
                count = max(len(plan.chains), 1)
                for index in range(count):
                    if index:
                        message = await self._db.read(_message, row, plan, index)
                    message.last = row is rows[-1] and index == count - 1
                    message.cursor = after if message.last else before
                    yield message
        except NotFoundError:
            # Reading again from the last cursor meets the gap, and treats it as was asked.
            raise UnavailableError(f"Rollout {row.rollout_id!r} was deleted meanwhile.") from None


def _first(db: Connection, row: Row) -> tuple[_Plan, pb.ListTracesResponse]:
    plan = _plan(db, row)
    return plan, _message(db, row, plan, 0)


def _plan(db: Connection, row: Row) -> _Plan:
    rollouts.refresh(db, row)
    outcome, nodes = rollouts.outcome(db, row), calls.nodes(db, row)
    if outcome.status == pb.ROLLOUT_STATUS_OPEN:
        outcome.received.call_ids.extend(calls.heads(db, row))
    trained = tree.trained(nodes, outcome)
    tokens = sum(node.sampled_tokens for node in nodes if node.call_id in trained)
    return _Plan(outcome, trained, dict(outcome.call_rewards), tokens, tree.chains(nodes, trained))


def _message(db: Connection, row: Row, plan: _Plan, index: int) -> pb.ListTracesResponse:
    message = pb.ListTracesResponse(
        rollout=rollouts.describe(row, plan.outcome),
        trace_index=index,
        trace_count=len(plan.chains),
        rollout_trained_tokens=plan.trained_tokens,
    )
    if index:
        message.rollout.ClearField("metadata_json")
    if plan.chains:
        trace, chain = message.trace, plan.chains[index]
        path = records.pieces(db, row, [node.number for node in chain])
        traces.lay_out(trace, path, chain, plan.trained, plan.rewards)
        for image in trace.images:
            image.data = images.data(db, row, image.digest)
        if trace.images:
            trace.image_options_json = rollouts.settings(db, row).image_options_json
    return message


def get_rollout(db: Connection, request: pb.GetRolloutRequest) -> pb.GetRolloutResponse:
    row = rollouts.find(db, request.rollout_id)
    response = pb.GetRolloutResponse(
        rollout=rollouts.describe(row, rollouts.outcome(db, row)),
        settings=rollouts.settings(db, row),
    )
    if request.call_id:
        number = calls.number_of(db, row, request.call_id)
        *before, own = records.pieces(db, row, [number])
        response.calls.append(records.one(db, row, number).call)
        response.prompt_token_ids = traces.token_ids(before) + own.added_token_ids
    elif request.page_size:
        after = page_position(request.page_token)
        response.calls.extend(records.page(db, row, after, request.page_size))
        if (last := after + len(response.calls)) < row.calls:
            response.next_page_token = str(last)
    else:
        response.heads.extend(_head(db, row, n) for n in calls.heads(db, row).values())
    return response


def _head(db: Connection, row: Row, number: int) -> pb.Head:
    call = records.one(db, row, number).call
    return pb.Head(
        call_id=call.call_id,
        conversation_id=call.conversation_id,
        conversation_name=call.conversation_name,
    )


def page_position(token: str) -> int:
    if token and not (token.isascii() and token.isdigit() and len(token) < 19):
        raise InvalidRequestError("page_token is not one that the service gave out.")
    return int(token or 0)
