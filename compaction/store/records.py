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
from compaction.store.database import Connection, batches, marks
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
    return from_columns(_select(db, row, COLUMNS, [number])[0])


def path(db: Connection, row: Row, number: int) -> list[pb.CallRecord]:
    """The call and its ancestors, oldest first, back to the nearest that has its whole prompt."""
    return list(map(from_columns, _select(db, row, COLUMNS, _path_numbers(db, row, number))))


def pieces(db: Connection, row: Row, chain: Sequence[int]) -> list[Piece]:
    """Of the path that ends in the calls of `chain`."""
    numbers = [*_path_numbers(db, row, chain[0]), *chain[1:]]
    return list(map(Piece._make, _select(db, row, _PIECE, numbers)))


def _path_numbers(db: Connection, row: Row, number: int) -> list[int]:
    found = db.execute(
        """
        WITH RECURSIVE up (at) AS (
            SELECT CAST(:number AS BIGINT) UNION ALL
            SELECT (SELECT parent FROM calls WHERE rollout = :key AND number = at AND whole = 0)
            FROM up WHERE at > 0
        )
        SELECT at FROM up WHERE at > 0 ORDER BY at
        """,
        {"key": row.key, "number": number},
    )
    return [at for (at,) in found.fetchall()]


def _select(db: Connection, row: Row, wanted: str, numbers: Sequence[int]) -> list[Any]:
    found = []
    for some in batches(numbers):
        these = f"rollout = ? AND number IN ({marks(some)}) ORDER BY number"
        found += db.execute(
            f"SELECT {wanted} FROM calls WHERE {these}", (row.key, *some)
        ).fetchall()
    if len(found) != len(numbers):
        raise rollouts.missing(row.rollout_id)
    return found


def page(db: Connection, row: Row, after: int, size: int) -> list[pb.Call]:
    between = "FROM calls WHERE rollout = ? AND number > ? AND number <= ? ORDER BY number"
    length = " + ".join(f"length({name})" for name in COLUMNS.split(", "))
    lengths = db.execute(f"SELECT {length} {between}", (row.key, after, after + size))
    filled = list(accumulate(length for (length,) in lengths.fetchall()))
    last = after + min(size, bisect(filled, PAGE_BYTES) + 1)
    found = db.execute(f"SELECT {COLUMNS} {between}", (row.key, after, last)).fetchall()
    return [from_columns(values).call for values in found]
