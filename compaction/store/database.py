"""What queries and the service need of a database. sqlite.py and postgres.py each provide it.

A query is a plain function whose first argument is a connection. Its SQL is what both databases
take, with `?` or `:name` for values. On PostgreSQL writes run side by side, and each statement
sees the latest commits. So a write first locks the rows that it decides by, in this order: group,
rollout, image, counter.

Look-ups by key are written as subqueries where a join would let a database, which guesses at the
length of a rollout, start from the wrong side.
"""

import asyncio
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from compaction.core.errors import InvalidRequestError

P = ParamSpec("P")
T = TypeVar("T")
Values = Sequence[Any] | Mapping[str, Any]

# Ends a SELECT whose rows are to be locked. SQLite has one writer, and reads it as a comment.
LOCK = "/* FOR UPDATE */"
DISK_FULL = (
    "The store's disk is full, so this request was not recorded. Nothing earlier is lost. Delete "
    "rollouts (`compaction prune`), or make room."
)


class Rows(Protocol):
    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    """Only fetching waits for PostgreSQL, so a statement whose rows go unread costs no trip."""

    def execute(self, sql: str, values: Values = ..., /) -> Rows: ...

    def executemany(self, sql: str, values: Iterable[Values], /) -> object: ...


Query = Callable[Concatenate[Connection, P], T]


class Database(Protocol):
    # Whether other replicas may be writing to it.
    shared: bool

    async def write(self, query: Query[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns once the query is on disk. Cancelling the caller does not stop it.

        If it raises it has changed nothing, except that after UnavailableError nobody knows.
        """

    async def read(self, query: Query[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs the query on one snapshot, in a thread. The snapshot ends before this returns."""

    async def peek(self, query: Query[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For a small look-up by key, which needs no snapshot."""

    async def close(self) -> None: ...


def essential(query: T) -> T:
    """Marks a write that may use the room which is kept back for a full disk."""
    vars(query)["essential"] = True
    return query


def batches(values: Sequence[T], size: int = 500) -> list[Sequence[T]]:
    """By default, as many as one `IN (...)` should be given."""
    return [values[start : start + size] for start in range(0, len(values), size)]


def marks(values: Sequence[Any]) -> str:
    return ", ".join("?" * len(values))


def in_order(table: str, column: str, run: str) -> str:
    """Ends a WHERE: the rows past `:after` in `column`, of `:run` if there is one, `:most` at most.

    Given `run = :run`, PostgreSQL takes a new run for one like the earlier ones, and looks for its
    rows by walking the whole table. This form leaves it only the index that begins with the run.
    """
    of_run = f"AND {table}.run IN (:run, :run) ORDER BY {table}.run," if run else "ORDER BY"
    return f"{column} > :after {of_run} {column} LIMIT :most"


async def open_database(store: str) -> Database:
    if store.startswith(("postgresql://", "postgres://")):
        try:
            from compaction.store.postgres import Postgres
        except ImportError:
            raise InvalidRequestError(
                "A PostgreSQL store needs `pip install 'compaction-service[postgres]'`."
            ) from None
        return await asyncio.to_thread(Postgres, store)
    if re.search(r"://|^postgres(ql)?:|^:memory:$|\b(host|dbname|password) *=", store):
        raise InvalidRequestError(
            "The store must be the path of a SQLite file, or a postgresql:// URL."
        )
    from compaction.store.sqlite import Sqlite

    return Sqlite(store)
