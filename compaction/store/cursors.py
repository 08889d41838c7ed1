"""Queries that read the log, and the cursors that point into it."""

import base64
from typing import NamedTuple

from google.protobuf.message import DecodeError

from compaction import v1 as pb
from compaction.core.errors import CursorInvalidError
from compaction.store import groups, rollouts
from compaction.store.database import Connection, in_order
from compaction.store.rollouts import COLUMNS, Row

_ENTRIES_IN_A_READ = 64
_FILTER = ("run", "groups", "rank", "world_size")


class Mark(NamedTuple):
    """A place in the log. After a restore, the same position has another nonce."""

    position: int
    nonce: bytes


class Entry(NamedTuple):
    position: int
    nonce: bytes
    # One rollout, or a group's members. Empty once any of them has been deleted.
    rollouts: list[Row]


def open_cursor(db: Connection, request: pb.ListTracesRequest) -> pb.Cursor:
    """The request's cursor, checked against this store, or the start of the log."""
    wanted = {name: getattr(request, name) for name in _FILTER}
    if not request.cursor:
        query = "SELECT nonce, deletions FROM log, counters WHERE log.position = 0"
        nonce, deletions = db.execute(query).fetchone()
        return pb.Cursor(nonce=nonce, deletions=deletions, **wanted)
    try:
        cursor = pb.Cursor.FromString(base64.urlsafe_b64decode(request.cursor))
        if max(cursor.position, cursor.deletions) >= 2**63:
            raise ValueError
    except (ValueError, DecodeError):
        raise CursorInvalidError("This is not a cursor that ListTraces gave out.") from None
    _require_entry(db, Mark(cursor.position, cursor.nonce))
    for name, value in wanted.items():
        if (held := getattr(cursor, name)) != value:
            raise CursorInvalidError(f"The cursor reads {name}={held!r}, not {name}={value!r}.")
    return cursor


def cursor_text(cursor: pb.Cursor) -> str:
    return base64.urlsafe_b64encode(cursor.SerializeToString()).decode()


def after(db: Connection, cursor: pb.Cursor, seen: Mark) -> tuple[list[Entry], Mark]:
    """The next entries, and how far the log has now been searched.

    What was deleted before the reader began is no gap, and is left out.
    """
    _require_entry(db, seen)
    kind = "turn % :readers = :rank" if cursor.groups else "log.group_id IS NULL"
    found = db.execute(
        f"SELECT position, nonce, deletion, log.run, log.group_id, {COLUMNS}"
        # Given `=`, PostgreSQL may read every rollout for each entry, if it thinks they are few.
        " FROM log LEFT JOIN rollouts ON key BETWEEN rollout AND rollout"
        f" WHERE {kind} AND (deletion IS NULL OR deletion > :deletions)"
        f" AND {in_order('log', 'position', cursor.run)}",
        {
            "after": seen.position,
            "run": cursor.run,
            "readers": cursor.world_size or 1,
            "rank": cursor.rank,
            "deletions": cursor.deletions,
            "most": _ENTRIES_IN_A_READ,
        },
    )
    entries = []
    for position, nonce, deletion, run, group_id, *row in found.fetchall():
        rows = rollouts.members(db, groups.Key(run, group_id)) if group_id else [Row(*row)]
        entries.append(Entry(position, nonce, [] if deletion else rows))
    return entries, Mark(*entries[-1][:2]) if len(entries) == _ENTRIES_IN_A_READ else end(db)


def end(db: Connection) -> Mark:
    query = "SELECT position, nonce FROM log ORDER BY position DESC LIMIT 1"
    return Mark(*db.execute(query).fetchone())


def finished(db: Connection, first: Mark, last: Mark) -> list[str]:
    """The ids of the rollouts that finished after one place and up to another."""
    found = db.execute(
        "SELECT (SELECT rollout_id FROM rollouts WHERE key = rollout) FROM log"
        " WHERE position > ? AND position <= ?",
        (first.position, last.position),
    )
    return [rollout_id for (rollout_id,) in found.fetchall() if rollout_id]


def _require_entry(db: Connection, mark: Mark) -> None:
    found = db.execute("SELECT nonce FROM log WHERE position = ?", (mark.position,))
    if found.fetchone() != (mark.nonce,):
        raise CursorInvalidError(
            "The cursor is not from this store, or the store was restored to a time before it. "
            "Read again without a cursor."
        )
