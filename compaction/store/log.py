"""Queries that write the log: finishing rollouts, closing groups, and deleting both."""

import hashlib
import json
import secrets
import time

from compaction import v1 as pb
from compaction.core.errors import RolloutFinishedError
from compaction.core.tree import HTTP_SUFFIX
from compaction.store import calls, groups, images, rollouts
from compaction.store.database import Connection
from compaction.store.rollouts import COLUMNS, Row

_ROLLOUTS_IN_A_DELETE = 32


def finish(
    db: Connection, rollout_id: str, outcome: pb.Outcome, clock: float = 0
) -> tuple[Row, list[int]]:
    """Returns the rollout and the numbers of the calls that the outcome names."""
    row, digest = rollouts.find(db, rollout_id), _digest(outcome)
    row.require_clock(clock)
    if row.finished_at is not None:
        _require_same(db, row, digest)
        return row, []
    given = outcome.HasField("received")
    heads = calls.heads(db, row)
    outcome.received.call_ids.extend(h for h in heads if not given or h.endswith(HTTP_SUFFIX))
    named = {*outcome.call_rewards, *outcome.excluded_call_ids, *outcome.received.call_ids}
    numbers = [calls.number_of(db, row, call_id) for call_id in named]
    db.execute("UPDATE rollouts SET finished_at = ? WHERE key = ?", (time.time(), row.key))
    db.execute(
        "INSERT INTO outcomes VALUES (?, ?, ?)", (row.key, digest, outcome.SerializeToString())
    )
    _append(db, row.run, rollout=row.key, whole=not row.group_id)
    group = groups.Key(row.run, row.group_id)
    # Being abandoned is no sign of life, so it does not make the group wait all over again.
    active_at = row.active_at if outcome.status == pb.ROLLOUT_STATUS_ABANDONED else time.time()
    if row.group_id and groups.count_finish(db, group, active_at):
        _close(db, group)
    return row, numbers


def close_idle_groups(db: Connection, since: float) -> None:
    for group in groups.idle(db, since):
        _close(db, group)


def _close(db: Connection, group: groups.Key) -> None:
    groups.mark_closed(db, group, _append(db, group.run, group_id=group.group_id))


def _append(
    db: Connection,
    run: str,
    rollout: int | None = None,
    group_id: str | None = None,
    whole: bool = True,
) -> int:
    """`whole`: the entry is one that readers of groups get."""
    # A counter that is raised inside the transaction makes positions commit in order.
    counted = db.execute("UPDATE counters SET position = position + 1 RETURNING position")
    position: int = counted.fetchone()[0]
    query = "SELECT coalesce(max(turn) + 1, 0) FROM log WHERE run = ? AND turn IS NOT NULL"
    turn = db.execute(query, (run,)).fetchone()[0] if whole else None
    entry = (position, secrets.token_bytes(8), run, rollout, group_id, turn)
    db.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?, ?, NULL)", entry)
    return position


def abandon(db: Connection, row: Row) -> None:
    """Finishes the rollout with no reward, unless it has changed since `row` was read."""
    found = db.execute(f"SELECT {COLUMNS} FROM rollouts WHERE key = ?", (row.key,)).fetchone()
    if found == row:
        finish(db, row.rollout_id, pb.Outcome(status=pb.ROLLOUT_STATUS_ABANDONED))


def _digest(outcome: pb.Outcome) -> bytes:
    """Without `received`, which a resumed worker may work out differently."""
    compared = pb.Outcome()
    compared.CopyFrom(outcome)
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


def deletable(db: Connection, request: pb.DeleteRolloutsRequest) -> list[list[int]]:
    """The keys that the request matches, in batches small enough not to hold other writes up."""
    owed = "position IS NULL" + " OR active_at >= :before" * request.HasField("finished_before")
    conditions = {
        # With ids, "+" keeps SQLite from walking the whole run instead.
        f"{'+' * bool(request.rollout_ids)}run = :run": bool(request.run),
        "rollout_id IN (SELECT value FROM json_each(:ids))": bool(request.rollout_ids),
        "finished_at < :before": request.HasField("finished_before"),
        "finished_at IS NOT NULL": True,
        # A finished member is still owed to whoever reads its group.
        "NOT EXISTS (SELECT 1 FROM groups WHERE run = rollouts.run"
        f" AND group_id = rollouts.group_id AND ({owed}))": True,
    }
    where = " AND ".join(condition for condition, wanted in conditions.items() if wanted)
    ids = json.dumps(list(request.rollout_ids))
    values = {"run": request.run, "ids": ids, "before": request.finished_before}
    keys = [key for (key,) in db.execute(f"SELECT key FROM rollouts WHERE {where}", values)]
    return [keys[n : n + _ROLLOUTS_IN_A_DELETE] for n in range(0, len(keys), _ROLLOUTS_IN_A_DELETE)]


def delete(db: Connection, keys: list[int]) -> int:
    counted = db.execute("UPDATE counters SET deletions = deletions + 1 RETURNING deletions")
    (deletion,) = counted.fetchone()
    digests = images.used_by(db, keys)
    query = "DELETE FROM rollouts WHERE key = ? RETURNING run, group_id"
    deleted = [groups.Key(*found) for key in keys for found in db.execute(query, (key,)).fetchall()]
    images.delete_unused(db, digests)
    marks = [(deletion, key) for key in keys]
    db.executemany("UPDATE log SET rollout = NULL, deletion = ? WHERE rollout = ?", marks)
    for group in {group for group in deleted if group.group_id}:
        # A group that lacks a member would give a wrong baseline, so it is a gap from now on.
        query = "UPDATE log SET deletion = ? WHERE position = ? AND deletion IS NULL"
        db.execute(query, (deletion, groups.position(db, group)))
    return len(deleted)
