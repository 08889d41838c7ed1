"""Two replicas on one store, and ways to come between them and their database."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tests.support.postgres import connect
from tests.support.stack import Stack, running, wait_until


class Pair(NamedTuple):
    a: Stack
    b: Stack
    store: str

    @contextmanager
    def holding(self, lock):
        """Holds what the statement locks. Yields a function that waits for requests to queue."""
        blocked = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
        with connect(self.store) as holder, connect(self.store) as watcher, holder.transaction():
            holder.execute(lock)
            yield lambda n: wait_until(lambda: watcher.execute(blocked).fetchone()[0] >= n)

    def in_turn(self, threads, lock, *jobs):
        """Starts each job once the one before is stuck behind `lock`, and then lets them all go."""
        futures = []
        with self.holding(lock) as queued:
            for job in jobs:
                futures.append(threads.submit(job))
                queued(len(futures))
        return [future.exception() or future.result() for future in futures]

    def rows(self, query):
        with connect(self.store) as db:
            return db.execute(query).fetchall()


@contextmanager
def two_replicas(engine, store, **settings):
    with (
        running(engine.model, engine, store, **settings) as a,
        running(engine.model, engine, store, **settings) as b,
    ):
        yield Pair(a, b, store)


class Proxy(socketserver.ThreadingTCPServer):
    """Forwards to a port on loopback. Once an answer holds `cut_at`, it hangs up instead, once."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self._target = self.server_address[1], port
        self.cut_at, self._clients = None, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.shutdown()
        self.server_close()
        for client in self._clients:
            _hang_up(client)

    def process_request(self, client, address):
        self._clients.append(client)  # Before it has a thread, so that `close` misses none.
        super().process_request(client, address)

    def finish_request(self, client, _):
        with socket.create_connection(("127.0.0.1", self._target)) as server:
            threading.Thread(target=self._copy, args=(client, server, False), daemon=True).start()
            self._copy(server, client, True)

    def _copy(self, source, sink, answers):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                if answers and self.cut_at and self.cut_at in data:
                    self.cut_at = None
                    break
                sink.sendall(data)
        _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
