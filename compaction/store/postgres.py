"""PostgreSQL, which replicas share. Each thread has a connection, and each query a transaction."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psycopg

from compaction.core.errors import CompactionError, StoreFailedError, UnavailableError
from compaction.store.database import DISK_FULL, Connection, P, Query, T
from compaction.store.postgres_session import Session, parse_url
from compaction.store.schema import migrate_postgres

# Readers have threads of their own, so that long reads do not hold calls up.
_WRITERS, _READERS = 12, 4
_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# Beginnings of the error codes that a later try may not get: connection, deadlock, too many
# connections, lock timeout, shutdown, a read-only former primary, and an idle transaction.
_PASSING = ("08", "40", "53300", "55P03", "57", "25006", "25P03")


class Postgres:
    shared = True

    def __init__(self, url: str) -> None:
        self._options = parse_url(url)
        self._sessions: dict[int, Session] = {}
        self._lost_at, self._away, self._asking = 0.0, "", threading.Lock()
        self._closing = False
        try:
            session = Session(self._options)
            try:
                session.run(_WRITE, migrate_postgres)
            finally:
                session.close()
        except psycopg.Error as error:
            raise StoreFailedError(f"Cannot open the store: {_cause(error)}") from None
        self._writers = ThreadPoolExecutor(_WRITERS, "store")
        self._readers = ThreadPoolExecutor(_READERS, "store-reader")

    async def write(self, query: Query[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        done = self._submit(self._writers, _WRITE, lambda db: query(db, *args, **kwargs))
        try:
            return await asyncio.shield(done)
        except asyncio.CancelledError:
            await asyncio.wait([done])  # Or the caller's next write could overtake this one.
            raise

    async def read(self, query: Query[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._submit(self._readers, _READ, lambda db: query(db, *args, **kwargs))

    async def peek(self, query: Query[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._submit(self._writers, None, lambda db: query(db, *args, **kwargs))

    async def close(self) -> None:
        self._closing = True
        for threads in (self._writers, self._readers):
            await asyncio.to_thread(threads.shutdown)
        for session in self._sessions.values():
            session.close()

    def _submit(
        self, threads: ThreadPoolExecutor, begin: str | None, query: Callable[[Connection], T]
    ) -> asyncio.Future[T]:
        if self._closing:
            raise UnavailableError("The service is shutting down.")
        return asyncio.get_running_loop().run_in_executor(threads, self._run, begin, query)

    def _run(self, begin: str | None, query: Callable[[Connection], Any]) -> Any:
        session = self._session()
        try:
            return session.run(begin, query)
        except psycopg.Error as error:
            if session.broken or error.sqlstate == "25006":
                self._lost_at = time.monotonic()
            session.close()
            raise _typed(error) from None

    def _session(self) -> Session:
        """When one connection is lost the others most likely are too, so all are made anew."""
        thread = threading.get_ident()
        if session := self._sessions.get(thread):
            if session.opened_at > self._lost_at and not session.closed:
                return session
            session.close()
        session = self._sessions[thread] = self._connect()
        return session

    def _connect(self) -> Session:
        """While the server is away one thread waits for it, and other queries fail at once."""
        if (away := self._away) and not self._asking.acquire(blocking=False):
            raise UnavailableError(away)
        try:
            session, self._away = Session(self._options), ""
            return session
        except psycopg.Error as error:
            self._away = cause = f"The store is away: {_cause(error)}"
            raise UnavailableError(cause) from None
        finally:
            if away:
                self._asking.release()


def _typed(error: psycopg.Error) -> CompactionError:
    code = error.sqlstate
    if code == "53100":
        return StoreFailedError(DISK_FULL)
    if code.startswith(_PASSING) if code else isinstance(error, psycopg.OperationalError):
        return UnavailableError(f"The store is away: {_cause(error)}")
    return StoreFailedError(f"The store failed: {_cause(error)}")


def _cause(error: psycopg.Error) -> str:
    """Without the lines of detail, which can quote a row."""
    return str(error).partition("\n")[0]
