"""Queries on groups: who may join one, and when it is ready to close."""

import time
from typing import NamedTuple

from compaction.core.errors import GroupClosedError, InvalidRequestError
from compaction.store.database import LOCK, Connection

_WHERE = "WHERE run = ? AND group_id = ?"


class Key(NamedTuple):
    run: str
    group_id: str


def lock(db: Connection, key: Key) -> None:
    db.execute(f"SELECT 1 FROM groups {_WHERE} {LOCK}", key).fetchall()


def create(db: Connection, key: Key, size: int) -> None:
    """Unless it exists. Either way it is then locked."""
    query = "INSERT INTO groups VALUES (?, ?, ?, 0, 0, ?, NULL) ON CONFLICT DO NOTHING"
    db.execute(query, (*key, size, time.time()))
    lock(db, key)


def join(db: Connection, key: Key, size: int) -> None:
    found = db.execute(f"SELECT size, started, position FROM groups {_WHERE}", key)
    pinned, started, position = found.fetchone()
    if position is not None or 0 < pinned == started:
        state = "is closed" if position else f"has all of its {pinned} members"
        raise GroupClosedError(
            f"Group {key.group_id!r} of run {key.run!r} {state}. Give each round of a task a "
            "group_id of its own."
        )
    if size != pinned:
        raise InvalidRequestError(f"Group {key.group_id!r} has group_size {pinned}, not {size}.")
    db.execute(
        f"UPDATE groups SET started = started + 1, active_at = ? {_WHERE}", (time.time(), *key)
    )


def count_finish(db: Connection, key: Key, active_at: float) -> bool:
    """Returns whether that was the group's last member."""
    (whole,) = db.execute(
        "UPDATE groups SET finished = finished + 1,"
        f" active_at = CASE WHEN active_at > ? THEN active_at ELSE ? END {_WHERE}"
        " RETURNING finished = size",
        (active_at, active_at, *key),
    ).fetchone()
    return bool(whole)


def lock_idle(db: Connection, since: float) -> list[Key]:
    """Open groups whose missing members never started."""
    found = db.execute(
        "SELECT run, group_id FROM groups WHERE position IS NULL AND active_at < ?"
        f" AND finished = started ORDER BY active_at, run, group_id {LOCK}",
        (since,),
    )
    return list(map(Key._make, found.fetchall()))


def mark_closed(db: Connection, key: Key) -> None:
    """At the log's newest entry."""
    query = f"UPDATE groups SET position = (SELECT position FROM counters), active_at = ? {_WHERE}"
    db.execute(query, (time.time(), *key))
