"""One connection to PostgreSQL, which takes the queries' SQL and sends it in few round trips."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import psycopg
from psycopg.conninfo import conninfo_to_dict

from compaction.core.errors import InvalidRequestError
from compaction.store.database import LOCK, Connection, Rows, T, Values

# The URL can change these. A server that has gone silent is given up after about 30 seconds.
_DEFAULTS = {
    "fallback_application_name": "compaction",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}
_SETTINGS = """
    SET search_path = compaction;
    -- A replica that hangs, or whose machine is gone, must not keep its locks.
    SET idle_in_transaction_session_timeout = '60s';
    SET tcp_keepalives_idle = 40;
    SET tcp_keepalives_interval = 5;
    SET tcp_keepalives_count = 4;
    -- A reply is answered only once it is on disk, whatever the server's default.
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off';
    -- Every query follows indexes, and a plan that was made for small tables is kept as they grow.
    SET enable_seqscan = off;
    SET enable_bitmapscan = off;
    SET enable_hashjoin = off;
    SET enable_mergejoin = off;
    SET jit = off;
"""


def parse_url(url: str) -> dict[str, Any]:
    """libpq's errors quote the URL, or the part of a password that it took for the host."""
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        given = None
    if given is None or re.search(r"[@/].*@", url.partition("://")[2]):
        raise InvalidRequestError(
            "The store's URL is not valid. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "with any @, / or % in a part percent-encoded, or set PGPASSWORD."
        )
    return _DEFAULTS | given | {"client_encoding": "utf8"}


class Session:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.opened_at = time.monotonic()
        self._connection = psycopg.connect(
            autocommit=True, cursor_factory=psycopg.RawCursor, **options
        )
        self._pipeline: psycopg.Pipeline | None = None
        self._connection.execute(_SETTINGS)

    @property
    def closed(self) -> bool:
        return self._connection.closed

    @property
    def broken(self) -> bool:
        return self._connection.broken

    def close(self) -> None:
        self._connection.close()

    def run(self, begin: str | None, query: Callable[[Connection], T]) -> T:
        """After an error of psycopg's, the session must be closed."""
        if begin is None:
            return query(self)
        try:
            with self._connection.pipeline() as self._pipeline:
                self.execute(begin)
                result = query(self)
                self.execute("COMMIT")
            return result
        except psycopg.Error:
            raise
        except BaseException:
            self._connection.rollback()
            raise
        finally:
            self._pipeline = None

    def execute(self, sql: str, values: Values = (), /) -> Rows:
        text, names = _translate(sql)
        ordered = [values[name] for name in names] if isinstance(values, Mapping) else values
        cursor = self._connection.execute(text, ordered, prepare=True, binary=True)
        return _Pending(cursor, self._pipeline) if self._pipeline else cursor

    def executemany(self, sql: str, values: Iterable[Values], /) -> None:
        for one in values:
            self.execute(sql, one)


class _Pending(NamedTuple):
    """psycopg would fetch without a sync, and the server times only a synced session as idle."""

    cursor: Rows
    pipeline: psycopg.Pipeline

    def fetchone(self) -> Any:
        self.pipeline.sync()
        return self.cursor.fetchone()

    def fetchall(self) -> list[Any]:
        self.pipeline.sync()
        return self.cursor.fetchall()


@lru_cache(1024)
def _translate(sql: str) -> tuple[bytes, list[str]]:
    """The statement with $1, $2 and so on for its values, and their names in that order."""
    names: list[str] = []

    def number(mark: re.Match[str]) -> str:
        name = mark[1] or f"?{len(names)}"
        if name not in names:
            names.append(name)
        return f"${names.index(name) + 1}"

    return re.sub(r"\?|:(\w+)", number, sql.replace(LOCK, "FOR UPDATE")).encode(), names
