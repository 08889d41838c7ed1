"""The store's tables. A store at version n has had the first n migrations applied."""

import sqlite3

from compaction.core.errors import StoreFailedError

# Marks a SQLite file as ours: "cmpt".
_APPLICATION_ID = 0x636D7074

MIGRATIONS = [
    """
    -- Every call updates its rollout's row, so the large values live elsewhere. A key is never
    -- used twice, which lets caches hold on to it.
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
    CREATE INDEX rollouts_by_run ON rollouts (run, key);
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
    CREATE TABLE calls (
        rollout INTEGER NOT NULL REFERENCES rollouts ON DELETE CASCADE,
        number INTEGER NOT NULL,
        call_id TEXT NOT NULL,
        parent INTEGER NOT NULL,
        whole INTEGER NOT NULL,
        continues INTEGER NOT NULL,
        excluded INTEGER NOT NULL,
        sampled_tokens INTEGER NOT NULL,
        request_hash BLOB NOT NULL,
        record BLOB NOT NULL,
        UNIQUE (rollout, number),
        UNIQUE (rollout, call_id)
    );
    CREATE UNIQUE INDEX one_child_continues ON calls (rollout, parent) WHERE continues = 1;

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
    CREATE INDEX log_by_run ON log (run, position);
    CREATE INDEX log_turns ON log (run, turn) WHERE turn IS NOT NULL;
    INSERT INTO log (position, nonce, run, deletion) VALUES (0, randomblob(8), '', 0);

    CREATE TABLE counters (position INTEGER NOT NULL, deletions INTEGER NOT NULL);
    INSERT INTO counters VALUES (0, 0);

    -- One row. secret signs rollouts' keys, and engines is an EngineState.
    CREATE TABLE service (secret BLOB NOT NULL, engines BLOB NOT NULL);
    INSERT INTO service VALUES (randomblob(32), x'');
    """,
]


def migrate(connection: sqlite3.Connection) -> None:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    (owner,) = connection.execute("PRAGMA application_id").fetchone()
    if owner != _APPLICATION_ID and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise StoreFailedError("The store is another program's database. Pass another --store.")
    if version > len(MIGRATIONS):
        raise StoreFailedError(
            f"The store has format version {version}, and this release reads up to "
            f"{len(MIGRATIONS)}. Upgrade compaction."
        )
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        stamp = f"PRAGMA user_version = {number}; PRAGMA application_id = {_APPLICATION_ID};"
        connection.executescript(f"BEGIN IMMEDIATE; {script} {stamp} COMMIT;")
