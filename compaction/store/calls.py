"""Queries on the tree of calls.

`rollout + 0` and `rollout * 1` choose indexes (see schema.py). SQLite uses such an index only if
the other side is no bare column, hence `+key`.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from compaction import v1 as pb
from compaction.core import tree
from compaction.core.context import holds_whole_prompt
from compaction.core.errors import NotFoundError
from compaction.core.limits import Limits
from compaction.core.tokens import WIDTH
from compaction.store import records, rollouts
from compaction.store.database import LOCK, Connection, essential
from compaction.store.rollouts import COLUMNS, Row


class RacedError(Exception):
    """Another replica committed a call with the same id first, or the parent is not the same."""


class Place(NamedTuple):
    """Where a request stands in the store."""

    rollout: Row
    # The number of its parent, or None if there is no such call.
    parent: int | None
    parent_nonce: int | None
    # The number and request hash of the call that has its id, if one was committed.
    number: int | None
    request_hash: bytes | None


def locate(db: Connection, rollout_id: str, call_id: str, parent_call_id: str) -> Place:
    by_id = "FROM calls WHERE rollout + 0 = +key AND call_id = ?"
    found = db.execute(
        f"SELECT {COLUMNS}, (SELECT number {by_id}), (SELECT nonce {by_id}),"
        f" (SELECT number {by_id}), (SELECT request_hash {by_id})"
        " FROM rollouts WHERE rollout_id = ?",
        (parent_call_id, parent_call_id, call_id, call_id, rollout_id),
    ).fetchone()
    if found is None:
        raise rollouts.missing(rollout_id)
    return Place(Row(*found[:-4]), *found[-4:])


def require_room(row: Row, limits: Limits, count: int = 1) -> None:
    row.require_open()
    limits.check("rollout_calls", row.calls + count, "Calls in the rollout")


def commit(
    db: Connection,
    place: Place,
    request: pb.CompactAndGenerateRequest,
    request_hash: bytes,
    made: Sequence[pb.CallRecord],
    limits: Limits,
    nonce: int,
) -> int:
    """Adds a request's calls, its summaries and then its action, and returns the last number."""
    row = rollouts.refresh(db, place.rollout, LOCK)
    if row != place.rollout:
        now = locate(db, row.rollout_id, request.call_id, request.parent_call_id)
        if now[1:] != place[1:]:
            raise RacedError
    require_room(row, limits, len(made))
    numbers = {request.parent_call_id: place.parent or 0}
    for number, record in enumerate(made, row.calls + 1):
        parent = numbers[record.call.parent_call_id]
        _insert(db, row, number, parent, record, (nonce, request_hash))
        numbers[record.call.call_id] = number
    _move_head(db, row, request)
    db.execute(
        "UPDATE rollouts SET calls = ?, active_at = ? WHERE key = ?", (number, time.time(), row.key)
    )
    return number


def _insert(
    db: Connection,
    row: Row,
    number: int,
    parent: int,
    record: pb.CallRecord,
    stamp: tuple[int, bytes],
) -> None:
    """Only here is it known whether a call is a branch, so this sets that boundary on `record`."""
    call, whole = record.call, holds_whole_prompt(record.call)
    extends = not whole and not call.HasField("boundary")
    if extends and parent != number - 1 and _is_continued(db, row, parent):
        before = call.usage.prompt_tokens - len(call.added_token_ids) // WIDTH
        call.boundary.kind = pb.BOUNDARY_KIND_BRANCH
        call.boundary.tokens_before, call.boundary.tokens_after = before, call.usage.prompt_tokens
    continues = extends and not call.HasField("boundary")
    shape = (row.key, number, call.call_id, parent, *map(int, (whole, continues, call.excluded)))
    db.execute(
        "INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (*shape, call.usage.sampled_tokens, *stamp, *records.columns(record)),
    )


def _move_head(db: Connection, row: Row, request: pb.CompactAndGenerateRequest) -> None:
    lost = [(row.key, call_id) for call_id in request.lost_call_ids]
    if lost:
        db.executemany("INSERT INTO lost_calls VALUES (?, ?) ON CONFLICT DO NOTHING", lost)
        _find_heads_again(db, row)
        return
    ids = {"key": row.key, "own": request.call_id, "parent": request.parent_call_id}
    wanted = "NOT EXISTS (SELECT 1 FROM lost_calls WHERE rollout = :key AND call_id = :own)"
    db.execute(f"DELETE FROM heads WHERE rollout = :key AND call_id = :parent AND {wanted}", ids)
    db.execute(f"INSERT INTO heads SELECT :key, :own WHERE {wanted}", ids)


@essential
def set_delivered(db: Connection, row: Row, call_id: str, delivered: bool) -> None:
    """Says whether a reply reached its agent. The call need not have committed yet."""
    row = rollouts.refresh(db, row, LOCK)
    row.require_open()
    query = (
        "DELETE FROM lost_calls WHERE rollout = ? AND call_id = ?"
        if delivered
        else "INSERT INTO lost_calls VALUES (?, ?) ON CONFLICT DO NOTHING"
    )
    if db.execute(f"{query} RETURNING 1", (row.key, call_id)).fetchall():
        _find_heads_again(db, row)


def _find_heads_again(db: Connection, row: Row) -> None:
    found = nodes(db, row)
    parents = {
        node.call_id: found[node.parent - 1].call_id if node.parent else "" for node in found
    }
    lost = db.execute("SELECT call_id FROM lost_calls WHERE rollout = ?", (row.key,)).fetchall()
    ids = tree.heads(parents, {call_id for (call_id,) in lost})
    db.execute("DELETE FROM heads WHERE rollout = ?", (row.key,))
    db.executemany("INSERT INTO heads VALUES (?, ?)", [(row.key, call_id) for call_id in ids])


def _is_continued(db: Connection, row: Row, parent: int) -> bool:
    query = "SELECT 1 FROM calls WHERE rollout * 1 = ? AND parent = ? AND continues = 1"
    return db.execute(query, (row.key, parent)).fetchone() is not None


def number_of(db: Connection, row: Row, call_id: str) -> int:
    query = "SELECT number FROM calls WHERE rollout + 0 = ? AND call_id = ?"
    if "\0" in call_id or (found := db.execute(query, (row.key, call_id)).fetchone()) is None:
        raise missing(row, call_id)
    return int(found[0])


def missing(row: Row, call_id: str) -> NotFoundError:
    return NotFoundError(f"Rollout {row.rollout_id!r} has no call {call_id!r}.")


def nodes(db: Connection, row: Row) -> list[tree.Node]:
    query = f"SELECT {', '.join(tree.Node._fields)} FROM calls WHERE rollout = ? ORDER BY number"
    return list(map(tree.Node._make, db.execute(query, (row.key,)).fetchall()))


def heads(db: Connection, row: Row) -> dict[str, int]:
    """Their numbers by their ids, in commit order."""
    found = db.execute(
        "SELECT call_id, (SELECT number FROM calls WHERE rollout + 0 = +heads.rollout"
        " AND call_id = heads.call_id) AS number FROM heads WHERE rollout = ? ORDER BY number",
        (row.key,),
    )
    return dict(found.fetchall())
