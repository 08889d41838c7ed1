"""Queries on what calls hold. A record is stored as its piece of a trace, and the rest."""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from compaction import v1 as pb
from compaction.core import traces
from compaction.core.copies import copied
from compaction.core.traces import Piece
from compaction.store import rollouts
from compaction.store.database import Connection
from compaction.store.rollouts import PAGE_BYTES, Row

_PIECE = ", ".join(Piece._fields)
COLUMNS = f"{_PIECE}, rest"


def columns(record: pb.CallRecord) -> tuple[bytes, ...]:
    rest = copied(record)
    return (*traces.take_piece(rest.call), rest.SerializeToString())


def from_columns(values: Sequence[bytes]) -> pb.CallRecord:
    record = pb.CallRecord.FromString(values[-1])
    traces.put_back(record.call, Piece(*values[:-1]))
    return record


def one(db: Connection, row: Row, number: int) -> pb.CallRecord:
    query = f"SELECT {COLUMNS} FROM calls WHERE rollout = ? AND number = ?"
    if (found := db.execute(query, (row.key, number)).fetchone()) is None:
        raise rollouts.missing(row.rollout_id)
    return from_columns(found)


def path(db: Connection, row: Row, number: int) -> list[pb.CallRecord]:
    """The call and its ancestors, oldest first, back to the nearest that has its whole prompt."""
    return list(map(from_columns, _along_path(db, row, number, COLUMNS)))


def pieces(db: Connection, row: Row, number: int) -> list[Piece]:
    """Of the call's path."""
    return list(map(Piece._make, _along_path(db, row, number, _PIECE)))


def _along_path(db: Connection, row: Row, number: int, wanted: str) -> list[Any]:
    found = db.execute(
        f"""
        WITH RECURSIVE up (at) AS (
            SELECT CAST(:number AS BIGINT) UNION ALL
            SELECT (SELECT parent FROM calls WHERE rollout = :key AND number = at AND whole = 0)
            FROM up WHERE at > 0
        )
        SELECT at, {wanted} FROM up LEFT JOIN calls ON rollout = :key AND number = at WHERE at > 0
        """,
        {"key": row.key, "number": number},
    ).fetchall()
    if found[0][1] is None:
        raise rollouts.missing(row.rollout_id)
    return [values[1:] for values in sorted(found)]


def page(db: Connection, row: Row, after: int, size: int) -> list[pb.Call]:
    between = "FROM calls WHERE rollout = ? AND number > ? AND number <= ? ORDER BY number"
    length = " + ".join(f"length({name})" for name in COLUMNS.split(", "))
    lengths = db.execute(f"SELECT {length} {between}", (row.key, after, after + size))
    filled = list(accumulate(length for (length,) in lengths.fetchall()))
    last = after + min(size, bisect(filled, PAGE_BYTES) + 1)
    found = db.execute(f"SELECT {COLUMNS} {between}", (row.key, after, last)).fetchall()
    return [from_columns(values).call for values in found]
