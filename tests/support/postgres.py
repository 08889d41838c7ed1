"""A real PostgreSQL server on loopback."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.environments import programs
from tests.support.stack import free_port, wait_until

USER, PASSWORD = "compaction", "not-to-be-shown"


class Postgres:
    """`with Postgres() as server:` and then `server.database()` is the URL of an empty database.

    `settings` are postgresql.conf's. The files lie in a temporary folder within `parent`.
    """

    def __init__(self, parent=None, **settings):
        self.bin = programs("postgres", "postgresql=18.6")
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-", dir=parent))
        self.port, self.process = free_port(), None
        self._settings = {"port": self.port, "listen_addresses": "127.0.0.1"}
        self._settings |= {"unix_socket_directories": "", "max_connections": 200, **settings}
        self._numbers = itertools.count()
        self._as = []
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            # Popen's own `user` would fork, which gRPC's threads in this process may not survive.
            ids = [f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}"]
            self._as = ["setpriv", *ids, "--clear-groups"]

    def __enter__(self):
        (self.folder / "password").write_text(PASSWORD)
        options = ["-U", USER, "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
        command = [self.bin / "initdb", "-D", "data", "--no-sync", "--no-locale", *options]
        subprocess.run(
            [*self._as, *command], check=True, stdout=subprocess.DEVNULL, cwd=self.folder
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self.folder)

    def start(self):
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        with (self.folder / "log").open("a") as log:
            command = [*self._as, self.bin / "postgres", "-D", "data", *options]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)
        wait_until(self._answers, 120)

    def stop(self, crash=False):
        """After a `crash` the next start has to replay the write-ahead log."""
        self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self.process.wait()

    def url(self, database="postgres"):
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def database(self, options=""):
        name = f"store_{next(self._numbers)}"
        with connect(self.url()) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def dump(self, url):
        command = [self.bin / "pg_dump", "--format=custom", "--schema=compaction", url]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout

    def restore(self, url, dump):
        command = [self.bin / "pg_restore", "--clean", "--single-transaction", "--dbname", url]
        subprocess.run(command, check=True, input=dump)

    def log(self):
        return (self.folder / "log").read_text()

    def _answers(self):
        assert self.process.poll() is None, self.log()
        try:
            connect(self.url()).close()
        except psycopg.OperationalError:
            return False
        return True


def connect(url):
    """A connection that sees the store's tables."""
    return psycopg.connect(url, autocommit=True, options="-c search_path=compaction")
