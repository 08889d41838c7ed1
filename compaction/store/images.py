"""Queries on images, which calls name by their digests."""

from collections.abc import Iterable, Mapping

from compaction.store import rollouts
from compaction.store.database import Connection
from compaction.store.rollouts import Row


def add(db: Connection, row: Row, files: Mapping[bytes, bytes]) -> None:
    for digest, data in sorted(files.items()):
        db.execute("INSERT INTO images VALUES (?, ?) ON CONFLICT DO NOTHING", (digest, data))
        db.execute("INSERT INTO image_uses VALUES (?, ?) ON CONFLICT DO NOTHING", (row.key, digest))


def data(db: Connection, row: Row, digest: bytes) -> bytes:
    """A rollout reads only images that it brought itself."""
    query = "SELECT data FROM image_uses NATURAL JOIN images WHERE rollout = ? AND digest = ?"
    if (found := db.execute(query, (row.key, digest)).fetchone()) is None:
        raise rollouts.missing(row.rollout_id)
    return bytes(found[0])


def used_by(db: Connection, keys: Iterable[int]) -> set[bytes]:
    query = "SELECT digest FROM image_uses WHERE rollout = ?"
    return {digest for key in keys for (digest,) in db.execute(query, (key,)).fetchall()}


def delete_unused(db: Connection, digests: Iterable[bytes]) -> None:
    db.executemany(
        "DELETE FROM images WHERE digest = ?"
        " AND NOT EXISTS (SELECT 1 FROM image_uses WHERE image_uses.digest = images.digest)",
        [(digest,) for digest in sorted(digests)],
    )
