"""Queries on rollouts: starting, finding and listing them."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from compaction import v1 as pb
from compaction.core.errors import (
    NotFoundError,
    RolloutExistsError,
    RolloutFinishedError,
    UnavailableError,
)
from compaction.store import groups
from compaction.store.database import Connection, essential, in_order

# A page ends early past this, so that it fits a client's default 4 MiB limit.
PAGE_BYTES = 2**20


class Row(NamedTuple):
    key: int
    rollout_id: str
    run: str
    group_id: str
    group_size: int
    request_hash: bytes
    started_at: float
    active_at: float
    calls: int
    finished_at: float | None

    @property
    def identity(self) -> tuple[int, float]:
        """A database that has lost its latest commits gives a key out again."""
        return self.key, self.started_at

    def require_clock(self, clock: float) -> None:
        """A deleted rollout's id can be used again, and its old worker may still be alive."""
        if clock and clock != self.started_at:
            raise missing(self.rollout_id)

    def require_open(self) -> None:
        if self.finished_at is not None:
            raise RolloutFinishedError(
                f"Rollout {self.rollout_id!r} was finished, or abandoned after lying idle, and "
                "takes no more calls."
            )


COLUMNS = ", ".join(f"rollouts.{name}" for name in Row._fields)


def start(
    db: Connection, request: pb.StartRolloutRequest, digest: bytes, pinned: pb.RolloutSettings
) -> pb.RolloutSettings:
    group = groups.Key(request.run or "default", request.group_id)
    if request.group_id:
        groups.create(db, group, request.group_size)
    ids = (request.rollout_id, *group, request.group_size)
    inserted = db.execute(
        "INSERT INTO rollouts (rollout_id, run, group_id, group_size, request_hash, started_at,"
        " active_at) VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING key",
        (*ids, digest, pinned.clock, pinned.clock),
    ).fetchone()
    if inserted is None:
        if (stored := started(db, request, digest)) is None:
            raise UnavailableError(f"Rollout {request.rollout_id!r} was being deleted.")
        return stored
    if request.group_id:
        groups.join(db, group, request.group_size)
    (key,) = inserted
    db.execute("INSERT INTO settings VALUES (?, ?)", (key, pinned.SerializeToString()))
    return pinned


def started(
    db: Connection, request: pb.StartRolloutRequest, digest: bytes
) -> pb.RolloutSettings | None:
    """What this very request pinned earlier, or None if its id is free."""
    try:
        row = find(db, request.rollout_id)
    except NotFoundError:
        return None
    used = row.calls or row.finished_at is not None
    if row.request_hash != digest or (used and not request.request_id):
        raise RolloutExistsError(
            f"Rollout {row.rollout_id!r} exists already. Resume it, or start one with another id."
        )
    return settings(db, row)


def find(db: Connection, rollout_id: str, lock: str = "") -> Row:
    if "\0" in rollout_id:  # No id holds one, and PostgreSQL cannot be asked for it.
        raise missing(rollout_id)
    found = db.execute(f"SELECT {COLUMNS} FROM rollouts WHERE rollout_id = ? {lock}", (rollout_id,))
    if (values := found.fetchone()) is None:
        raise missing(rollout_id)
    return Row(*values)


def refresh(db: Connection, row: Row, lock: str = "") -> Row:
    """The row as it is now. Its id may have been deleted and used again since."""
    fresh = find(db, row.rollout_id, lock)
    if fresh.identity != row.identity:
        raise missing(row.rollout_id)
    return fresh


def missing(rollout_id: str) -> NotFoundError:
    return NotFoundError(f"There is no rollout {rollout_id!r}: it was never started, or deleted.")


def settings(db: Connection, row: Row) -> pb.RolloutSettings:
    found = db.execute("SELECT record FROM settings WHERE rollout = ?", (row.key,)).fetchone()
    if found is None:
        raise missing(row.rollout_id)
    return pb.RolloutSettings.FromString(found[0])


def outcome(db: Connection, row: Row) -> pb.Outcome:
    found = db.execute("SELECT record FROM outcomes WHERE rollout = ?", (row.key,)).fetchone()
    return pb.Outcome.FromString(found[0]) if found else pb.Outcome(status=pb.ROLLOUT_STATUS_OPEN)


def describe(row: Row, ended: pb.Outcome) -> pb.Rollout:
    return pb.Rollout(
        rollout_id=row.rollout_id,
        run=row.run,
        group_id=row.group_id,
        group_size=row.group_size,
        status=ended.status,
        reward=ended.reward if ended.HasField("reward") else None,
        metadata_json=ended.metadata_json,
        call_count=row.calls,
        started_at=row.started_at,
        finished_at=row.finished_at,
    )


def page(db: Connection, run: str, after: int, size: int) -> pb.ListRolloutsResponse:
    rows = db.execute(
        f"SELECT {COLUMNS} FROM rollouts WHERE {in_order('rollouts', 'key', run)}",
        {"after": after, "run": run, "most": size + 1},
    ).fetchall()
    response, filled = pb.ListRolloutsResponse(), 0
    for row in map(Row._make, rows):
        if len(response.rollouts) == size or filled > PAGE_BYTES:
            response.next_page_token = str(after)
            break
        response.rollouts.append(describe(row, outcome(db, row)))
        filled, after = filled + response.rollouts[-1].ByteSize(), row.key
    return response


def members(db: Connection, group: groups.Key) -> list[Row]:
    query = f"SELECT {COLUMNS} FROM rollouts WHERE run = ? AND group_id = ? AND group_id != ''"
    return sorted(map(Row._make, db.execute(query, group).fetchall()))


def idle(db: Connection, since: float) -> list[Row]:
    query = f"SELECT {COLUMNS} FROM rollouts WHERE finished_at IS NULL AND active_at < ?"
    return list(map(Row._make, db.execute(query, (since,)).fetchall()))


@essential
def touch(db: Connection, rows: Iterable[Row]) -> None:
    query = "UPDATE rollouts SET active_at = ? WHERE key = ?"
    db.executemany(query, [(time.time(), row.key) for row in sorted(rows)])
