"""Queries that write the log: finishing rollouts, closing groups, and deleting both."""

import hashlib
import math
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress

from compaction import v1 as pb
from compaction.core.copies import copied
from compaction.core.errors import InvalidRequestError, NotFoundError, RolloutFinishedError
from compaction.core.tree import HTTP_SUFFIX
from compaction.store import calls, groups, images, rollouts
from compaction.store.database import LOCK, Connection, batches, essential, marks
from compaction.store.rollouts import Row

_ROLLOUTS_IN_A_DELETE = 32


@essential
def finish(
    db: Connection, rollout_id: str, outcome: pb.Outcome, clock: float = 0
) -> tuple[Row, list[int]]:
    """Returns the rollout and the numbers of the calls that the outcome names."""
    row, digest = _lock(db, rollouts.find(db, rollout_id)), _digest(outcome)
    row.require_clock(clock)
    if row.finished_at is not None:
        _require_same(db, row, digest)
        return row, []
    outcome, given = copied(outcome), outcome.HasField("received")
    heads = calls.heads(db, row)
    outcome.received.call_ids.extend(h for h in heads if not given or h.endswith(HTTP_SUFFIX))
    named = {*outcome.call_rewards, *outcome.excluded_call_ids, *outcome.received.call_ids}
    numbers = [calls.number_of(db, row, call_id) for call_id in named]
    db.execute("UPDATE rollouts SET finished_at = ? WHERE key = ?", (time.time(), row.key))
    db.execute(
        "INSERT INTO outcomes VALUES (?, ?, ?)", (row.key, digest, outcome.SerializeToString())
    )
    group = groups.Key(row.run, row.group_id)
    # Being abandoned is no sign of life, so it does not make the group wait all over again.
    active_at = row.active_at if outcome.status == pb.ROLLOUT_STATUS_ABANDONED else time.time()
    closes = row.group_id and groups.count_finish(db, group, active_at)
    _append(db, row.run, rollout=row.key, whole=not row.group_id)
    if closes:
        _close(db, group)
    return row, numbers


@essential
def close_idle_groups(db: Connection, since: float) -> None:
    for group in groups.lock_idle(db, since):
        _close(db, group)


def _lock(db: Connection, row: Row) -> Row:
    if row.group_id:
        groups.lock(db, groups.Key(row.run, row.group_id))
    return rollouts.refresh(db, row, LOCK)


def _close(db: Connection, group: groups.Key) -> None:
    _append(db, group.run, group_id=group.group_id)
    groups.mark_closed(db, group)


def _append(
    db: Connection,
    run: str,
    rollout: int | None = None,
    group_id: str | None = None,
    whole: bool = True,
) -> None:
    """`whole`: the entry is one that readers of groups get.

    A counter that is raised inside the transaction makes positions commit in order. Every finish
    waits for it, so nothing is fetched between here and the commit.
    """
    db.execute("UPDATE counters SET position = position + 1")
    turn = "(SELECT coalesce(max(turn) + 1, 0) FROM log WHERE run = :run AND turn IS NOT NULL)"
    db.execute(
        "INSERT INTO log VALUES ((SELECT position FROM counters), :nonce, :run, :rollout,"
        f" :group_id, {turn if whole else 'NULL'}, NULL)",
        {"nonce": secrets.token_bytes(8), "run": run, "rollout": rollout, "group_id": group_id},
    )


@essential
def abandon(db: Connection, row: Row) -> None:
    """Finishes the rollout with no reward, unless it has changed since `row` was read."""
    with suppress(NotFoundError):
        if _lock(db, row) == row:
            finish(db, row.rollout_id, pb.Outcome(status=pb.ROLLOUT_STATUS_ABANDONED))


def _digest(outcome: pb.Outcome) -> bytes:
    """Without `received`, which a resumed worker may work out differently."""
    compared = copied(outcome)
    compared.ClearField("received")
    return hashlib.sha256(compared.SerializeToString(deterministic=True)).digest()


def _require_same(db: Connection, row: Row, digest: bytes) -> None:
    query = "SELECT 1 FROM outcomes WHERE rollout = ? AND request_hash = ?"
    if db.execute(query, (row.key, digest)).fetchone() is None:
        stored = rollouts.outcome(db, row)
        status = pb.RolloutStatus.Name(stored.status).removeprefix("ROLLOUT_STATUS_").lower()
        reward = stored.reward if stored.HasField("reward") else None
        raise RolloutFinishedError(
            f"Rollout {row.rollout_id!r} already has another outcome ({status}, reward {reward})."
        )


def deletable(db: Connection, request: pb.DeleteRolloutsRequest) -> list[Sequence[int]]:
    """The keys that the request matches, in batches small enough not to hold other writes up."""
    before = request.finished_before if request.HasField("finished_before") else math.inf
    if math.isnan(before):
        raise InvalidRequestError("finished_before is not a number.")
    query = (
        # A finished member is still owed to whoever reads its group.
        "SELECT key FROM rollouts WHERE finished_at < ? AND (SELECT 1 FROM groups WHERE"
        " run = rollouts.run AND group_id = rollouts.group_id"
        " AND (position IS NULL OR active_at >= ?)) IS NULL"
    )
    values: list[object] = [before, before]
    if request.run:
        # With ids, coalesce keeps a database from walking the whole run instead.
        query += " AND coalesce(run, '') = ?" if request.rollout_ids else " AND run = ?"
        values.append(request.run)
    found = [] if request.rollout_ids else db.execute(query, values).fetchall()
    for ids in batches(request.rollout_ids):
        found += db.execute(f"{query} AND rollout_id IN ({marks(ids)})", [*values, *ids]).fetchall()
    return batches(sorted({key for (key,) in found}), _ROLLOUTS_IN_A_DELETE)


@essential
def delete(db: Connection, keys: Sequence[int]) -> int:
    these = f"IN ({marks(keys)})"
    query = f"SELECT run, group_id FROM rollouts WHERE key {these} ORDER BY key {LOCK}"
    deleted = db.execute(query, keys).fetchall()
    digests = images.lock_used_by(db, keys)
    db.execute(f"DELETE FROM rollouts WHERE key {these}", keys)
    images.delete_unused(db, digests)
    db.execute("UPDATE counters SET deletions = deletions + 1")
    mark = "UPDATE log SET deletion = (SELECT deletions FROM counters)"
    db.execute(f"{mark}, rollout = NULL WHERE rollout {these}", keys)
    # A group that lacks a member would give a wrong baseline, so it is a gap from now on.
    db.executemany(
        f"{mark} WHERE deletion IS NULL"
        " AND position = (SELECT position FROM groups WHERE run = ? AND group_id = ?)",
        {(run, group_id) for run, group_id in deleted if group_id},
    )
    return len(deleted)
