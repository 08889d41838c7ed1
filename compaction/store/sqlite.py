"""SQLite, with durable writes that share their commits."""

import asyncio
import logging
import queue
import sqlite3
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from compaction.core.errors import StoreFailedError, UnavailableError
from compaction.store.database import DISK_FULL, Connection, P, Query, T
from compaction.store.reserve import Reserve
from compaction.store.schema import migrate_sqlite

logger = logging.getLogger(__name__)

_READERS = 4
_MOST_IN_A_COMMIT = 256
# Some builds overwrite what is deleted, which would take as much room in the log as it frees.
_PRAGMAS = ("synchronous = FULL", "foreign_keys = ON", "temp_store = MEMORY", "secure_delete = 0")
# A quota or a limit on file size shows as a failed write.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class _Write(NamedTuple):
    run: Callable[[Connection], Any]
    done: asyncio.Future[Any]
    essential: bool


class Sqlite:
    shared = False

    def __init__(self, path: str) -> None:
        self._path = Path(path).resolve()
        self._connections: list[sqlite3.Connection] = []
        self._lock = filelock.FileLock(f"{self._path}.lock", timeout=0, thread_local=False)
        try:
            self._writer = self._open()
        except BaseException:
            self._release()
            raise
        self._loop = asyncio.get_running_loop()
        self._local = threading.local()
        self._readers = ThreadPoolExecutor(_READERS, "store-reader")
        self._writes: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._closing = False
        self._thread = threading.Thread(target=self._write_forever, name="store", daemon=True)
        self._thread.start()

    async def write(self, query: Query[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self._closing:
            raise UnavailableError("The service is shutting down.")
        done: asyncio.Future[T] = self._loop.create_future()
        essential = hasattr(query, "essential")
        self._writes.put(_Write(lambda db: query(db, *args, **kwargs), done, essential))
        return await done

    async def read(self, query: Query[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        def run() -> T:
            with _failures(), self._reader() as connection:
                connection.execute("BEGIN")
                return query(connection, *args, **kwargs)

        return await self._loop.run_in_executor(self._readers, run)

    async def peek(self, query: Query[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs in place, which costs less than the trip to a thread would."""
        with _failures():
            return query(self._reader(), *args, **kwargs)

    async def close(self) -> None:
        self._closing = True
        self._writes.put(None)
        await asyncio.to_thread(self._thread.join)
        await asyncio.to_thread(self._readers.shutdown)
        self._reserve.release()
        self._release()

    def _open(self) -> sqlite3.Connection:
        try:
            self._lock.acquire()
            self._reserve = Reserve(self._path)
            connection = self._connect()
            migrate_sqlite(connection)
            connection.execute("PRAGMA journal_mode = WAL")
            self._reserve.is_there(connection)
        except filelock.Timeout:
            raise StoreFailedError(f"Another process is serving {self._path}.") from None
        except (OSError, sqlite3.Error) as error:
            raise StoreFailedError(f"Cannot open the store {self._path}: {error}") from None
        return connection

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        self._connections.append(connection)
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        return connection

    def _reader(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            self._local.connection = self._connect()
        connection: sqlite3.Connection = self._local.connection
        return connection

    def _release(self) -> None:
        for connection in self._connections:
            connection.close()
        self._lock.release()

    def _write_forever(self) -> None:
        """Whatever arrives during one commit's fsync shares the next."""
        while True:
            batch = [self._writes.get()]
            while len(batch) < _MOST_IN_A_COMMIT and not self._writes.empty():
                batch.append(self._writes.get())
            writes = [write for write in batch if write is not None]
            self._loop.call_soon_threadsafe(_answer, writes, self._commit(writes))
            if batch[-1] is None:
                return

    def _commit(self, writes: list[_Write], again: bool = False) -> list[Any]:
        try:
            allowed = not again and self._reserve.is_there(self._writer)
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                return [
                    self._attempt(one) if allowed or one.essential else StoreFailedError(DISK_FULL)
                    for one in writes
                ]
        except sqlite3.Error as error:
            if again or getattr(error, "sqlite_errorcode", None) not in _NO_ROOM:
                return [_typed(error) for _ in writes]
            logger.error("Could not write to %s: %s", self._path, error)
        with suppress(OSError, sqlite3.Error):
            self._reserve.release()
            self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return self._commit(writes, again=True)

    def _attempt(self, write: _Write) -> Any:
        self._writer.execute("SAVEPOINT write")
        try:
            result = write.run(self._writer)
        except sqlite3.Error:
            raise  # SQLite may have rolled the whole transaction back, so every write in it fails.
        except Exception as error:
            self._writer.execute("ROLLBACK TO write")
            result = error
        self._writer.execute("RELEASE write")
        return result


def _answer(writes: list[_Write], results: list[Any]) -> None:
    for write, result in zip(writes, results, strict=True):
        if write.done.cancelled():
            continue
        if isinstance(result, Exception):
            write.done.set_exception(result)
        else:
            write.done.set_result(result)


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise _typed(error) from error


def _typed(error: sqlite3.Error) -> StoreFailedError:
    return StoreFailedError(f"The store failed: {error}.")
