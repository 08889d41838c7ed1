"""Queries on what HTTP requests held, by digest: how a full history finds its calls."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

from compaction.store.database import Connection, batches, marks
from compaction.store.rollouts import Row


class Kind(IntEnum):
    # A prefix of the call's request.
    PREFIX = 0
    # All of the request, with its tools.
    REQUEST = 1
    # The request and then the reply.
    ANSWERED = 2
    # The same, once a later request has gone on from there.
    FOLLOWED = 3
    # The reply alone.
    REPLY = 4


class Hit(NamedTuple):
    digest: bytes
    kind: int
    number: int
    call_id: str
    head: bool
    lost: bool


def find(db: Connection, row: Row, digests: Sequence[bytes]) -> list[Hit]:
    among = "(SELECT 1 FROM {} WHERE rollout = hit.rollout AND call_id = hit.call_id) IS NOT NULL"
    hits = []
    for some in batches(digests):
        hits += db.execute(
            "SELECT digest, kind, number, call_id,"
            f" {among.format('heads')}, {among.format('lost_calls')}"
            " FROM (SELECT *, (SELECT call_id FROM calls WHERE rollout = p.rollout"
            " AND number = p.number) AS call_id"
            f" FROM prefixes p WHERE rollout = ? AND digest IN ({marks(some)})) hit",
            (row.key, *some),
        ).fetchall()
    return sorted(map(Hit._make, hits), key=lambda hit: hit.number)


def add(db: Connection, row: Row, number: int, digests: Iterable[tuple[bytes, Kind]]) -> None:
    rows = [(row.key, digest, number, int(kind)) for digest, kind in dict(digests).items()]
    # One statement, as each lets go of the interpreter's lock and must then wait for it.
    for some in batches(rows, 16):
        values = ", ".join(["(?, ?, ?, ?)"] * len(some))
        db.execute(f"INSERT INTO prefixes VALUES {values}", [*chain(*some)])


def mark_followed(db: Connection, row: Row, number: int, digest: bytes) -> None:
    query = "UPDATE prefixes SET kind = ? WHERE rollout = ? AND digest = ? AND number = ?"
    db.execute(query, (int(Kind.FOLLOWED), row.key, digest, number))
