"""The store's tables. A store at version n has had the first n migrations applied.

They are written for SQLite, and `_ON_POSTGRES` has the few words that differ. What stands in
`/* */` is for PostgreSQL alone.

When PostgreSQL's statistics are missing or old, all indexes that a query could use look alike to
it, even one that has to be read in full. So an index that shares a column with another has an
expression or a condition, which only the queries that are meant for it match.
"""

import re
import secrets
import sqlite3
from collections.abc import Callable
from functools import partial

from compaction.core.errors import StoreFailedError
from compaction.store.database import Connection

# Marks a SQLite file as ours, and is the lock under which PostgreSQL migrates: "cmpt".
_APPLICATION_ID = 0x636D7074
_ON_POSTGRES = {
    "AUTOINCREMENT": "GENERATED ALWAYS AS IDENTITY",
    "BLOB": "BYTEA",
    "INTEGER": "BIGINT",
    "REAL": "DOUBLE PRECISION",
    "TEXT": 'TEXT COLLATE "C"',
    "WITHOUT ROWID": "",
    "/*": "",
    "*/": "",
}

MIGRATIONS = [
    """
    -- Every call updates its rollout's row, so the large values live elsewhere.
    CREATE TABLE rollouts (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        rollout_id TEXT NOT NULL UNIQUE,
        run TEXT NOT NULL,
        group_id TEXT NOT NULL,
        group_size INTEGER NOT NULL,
        request_hash BLOB NOT NULL,
        started_at REAL NOT NULL,
        active_at REAL NOT NULL,
        calls INTEGER NOT NULL DEFAULT 0,
        finished_at REAL
    );
    CREATE INDEX rollouts_by_run ON rollouts (run, key) /* WHERE run IS NOT NULL */;
    CREATE INDEX rollouts_by_group ON rollouts (run, group_id) WHERE group_id != '';
    CREATE INDEX open_rollouts ON rollouts (key) WHERE finished_at IS NULL;

    -- size is 0 if no member gave it. position is that of its closing, in the log. A row
    -- outlives its members, so that a late one cannot open the group a second time.
    CREATE TABLE groups (
        run TEXT NOT NULL,
        group_id TEXT NOT NULL,
        size INTEGER NOT NULL,
        started INTEGER NOT NULL,
        finished INTEGER NOT NULL,
        active_at REAL NOT NULL,
        position INTEGER,
        PRIMARY KEY (run, group_id)
    );
    CREATE INDEX open_groups ON groups (active_at) WHERE position IS NULL;

    CREATE TABLE settings (
        rollout INTEGER PRIMARY KEY REFERENCES rollouts ON DELETE CASCADE,
        record BLOB NOT NULL
    );
    CREATE TABLE outcomes (
        rollout INTEGER PRIMARY KEY REFERENCES rollouts ON DELETE CASCADE,
        request_hash BLOB NOT NULL,
        record BLOB NOT NULL
    );

    -- number counts a rollout's calls from 1 in commit order; parent is 0 on a first call.
    -- whole: the record holds its whole prompt. continues: it is in its parent's trace.
    -- nonce is random: a database that lost its latest commits gives numbers out again.
    -- The last four columns are the record. See records.py.
    CREATE TABLE calls (
        rollout INTEGER NOT NULL REFERENCES rollouts ON DELETE CASCADE,
        number INTEGER NOT NULL,
        call_id TEXT NOT NULL,
        parent INTEGER NOT NULL,
        whole INTEGER NOT NULL,
        continues INTEGER NOT NULL,
        excluded INTEGER NOT NULL,
        sampled_tokens INTEGER NOT NULL,
        nonce INTEGER NOT NULL,
        request_hash BLOB NOT NULL,
        added_token_ids BLOB NOT NULL,
        sampled_token_ids BLOB NOT NULL,
        fields BLOB NOT NULL,
        rest BLOB NOT NULL,
        UNIQUE (rollout, number)
    );
    CREATE UNIQUE INDEX calls_by_id ON calls ((rollout + 0), call_id);
    CREATE UNIQUE INDEX one_child_continues ON calls ((rollout * 1), parent) WHERE continues = 1;

    -- The last call of each branch, so that a resume or a finish need not read the tree.
    CREATE TABLE heads (
        rollout INTEGER NOT NULL REFERENCES rollouts ON DELETE CASCADE,
        call_id TEXT NOT NULL,
        PRIMARY KEY (rollout, call_id)
    ) WITHOUT ROWID;
    -- A call that its client gave up on may commit later, and must not become a head then.
    CREATE TABLE lost_calls (
        rollout INTEGER NOT NULL REFERENCES rollouts ON DELETE CASCADE,
        call_id TEXT NOT NULL,
        PRIMARY KEY (rollout, call_id)
    );

    -- For calls that came over HTTP: digests of what a later request may repeat. See prefixes.py.
    CREATE TABLE prefixes (
        rollout INTEGER NOT NULL REFERENCES rollouts ON DELETE CASCADE,
        digest BLOB NOT NULL,
        number INTEGER NOT NULL,
        kind INTEGER NOT NULL,
        PRIMARY KEY (rollout, digest, number)
    ) WITHOUT ROWID;

    -- Each image once, by the SHA-256 of its file. It goes with the last rollout that uses it.
    CREATE TABLE images (digest BLOB PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE image_uses (
        rollout INTEGER NOT NULL REFERENCES rollouts ON DELETE CASCADE,
        digest BLOB NOT NULL REFERENCES images,
        PRIMARY KEY (rollout, digest)
    ) WITHOUT ROWID;
    CREATE INDEX image_users ON image_uses (digest);

    -- One entry for each finish of a rollout, and for each closing of a group (with group_id).
    -- turn counts a run's groups, a rollout in none being one, so that readers can share them.
    -- An entry outlives what it lists, with the number of the deletion, so that a cursor on it
    -- still works and a cursor before it sees the gap.
    CREATE TABLE log (
        position INTEGER PRIMARY KEY,
        nonce BLOB NOT NULL,
        run TEXT NOT NULL,
        rollout INTEGER UNIQUE,
        group_id TEXT,
        turn INTEGER,
        deletion INTEGER
    );
    CREATE INDEX log_by_run ON log (run, position) /* WHERE run IS NOT NULL */;
    CREATE INDEX log_turns ON log (run, turn) WHERE turn IS NOT NULL;

    CREATE TABLE counters (position INTEGER NOT NULL, deletions INTEGER NOT NULL);
    INSERT INTO counters VALUES (0, 0);

    -- One row. secret signs rollouts' keys, and engines is an EngineState.
    CREATE TABLE service (secret BLOB NOT NULL, engines BLOB NOT NULL);
    """,
]


def migrate_sqlite(db: sqlite3.Connection) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    (owner,) = db.execute("PRAGMA application_id").fetchone()
    if owner != _APPLICATION_ID and db.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise StoreFailedError("The store is another program's database. Pass another --store.")
    if version != len(MIGRATIONS):
        with db:
            db.execute("BEGIN IMMEDIATE")
            _migrate(db, version, lambda statement: statement)
            db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")


def migrate_postgres(db: Connection) -> None:
    """Within a transaction. Of replicas that start at once, one migrates and the rest wait."""
    (encoding,) = db.execute("SELECT current_setting('server_encoding')").fetchone()
    if encoding != "UTF8":
        raise StoreFailedError(f"The store's database has encoding {encoding}. It must be UTF8.")
    db.execute(f"SELECT pg_advisory_xact_lock({_APPLICATION_ID})")
    # An administrator may have made the schema, for a user who is not allowed to.
    if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'compaction'").fetchone():
        db.execute("CREATE SCHEMA compaction")
    tables = db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'compaction'")
    if ("store_format",) not in (found := tables.fetchall()):
        if found:
            raise StoreFailedError("The schema `compaction` is another program's.")
        db.execute("CREATE TABLE store_format AS SELECT 0 AS version")
    (version,) = db.execute("SELECT version FROM store_format").fetchone()
    if version != len(MIGRATIONS):
        words = re.compile("|".join(map(re.escape, _ON_POSTGRES)))
        _migrate(db, version, partial(words.sub, lambda word: _ON_POSTGRES[word[0]]))
        db.execute("UPDATE store_format SET version = ?", (len(MIGRATIONS),))


def _migrate(db: Connection, version: int, translate: Callable[[str], str]) -> None:
    if version > len(MIGRATIONS):
        raise StoreFailedError(
            f"The store has format version {version}, and this release reads up to "
            f"{len(MIGRATIONS)}. Upgrade compaction."
        )
    for script in MIGRATIONS[version:]:
        for statement in re.sub("--.*", "", script).split(";")[:-1]:
            db.execute(translate(statement))
    if not version:
        first = "INSERT INTO log (position, nonce, run, deletion) VALUES (0, ?, '', 0)"
        db.execute(first, (secrets.token_bytes(8),))
        db.execute("INSERT INTO service VALUES (?, ?)", (secrets.token_bytes(32), b""))
