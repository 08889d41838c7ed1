"""Queries on images, which calls name by their digests."""

from collections.abc import Iterable, Mapping, Sequence

from compaction.core.errors import NotFoundError
from compaction.store.database import LOCK, Connection, batches, marks
from compaction.store.rollouts import Row


def add(db: Connection, row: Row, files: Mapping[bytes, bytes]) -> None:
    """Call it with the rollout locked."""
    # An update that matches nothing still locks the image, so that no delete can take it now.
    query = (
        "INSERT INTO images VALUES (?, ?) ON CONFLICT (digest) DO UPDATE SET data = '' WHERE false"
    )
    for digest, data in sorted(files.items()):
        db.execute(query, (digest, data))
        db.execute("INSERT INTO image_uses VALUES (?, ?) ON CONFLICT DO NOTHING", (row.key, digest))


def data(db: Connection, row: Row, digest: bytes) -> bytes:
    """A rollout reads only images that it brought itself."""
    query = "SELECT data FROM image_uses NATURAL JOIN images WHERE rollout = ? AND digest = ?"
    if (found := db.execute(query, (row.key, digest)).fetchone()) is None:
        raise NotFoundError(f"Rollout {row.rollout_id!r} has no image {digest[:32].hex()}.")
    return bytes(found[0])


def lock_used_by(db: Connection, keys: Sequence[int]) -> list[tuple[bytes]]:
    query = f"SELECT digest FROM image_uses WHERE rollout IN ({marks(keys)})"
    used = sorted(set(db.execute(query, keys).fetchall()))
    for some in batches([digest for (digest,) in used]):
        query = f"SELECT 1 FROM images WHERE digest IN ({marks(some)}) ORDER BY digest {LOCK}"
        db.execute(query, some).fetchall()
    return used


def delete_unused(db: Connection, locked: Iterable[tuple[bytes]]) -> None:
    db.executemany(
        "DELETE FROM images WHERE digest = ?"
        " AND NOT EXISTS (SELECT 1 FROM image_uses WHERE image_uses.digest = images.digest)",
        locked,
    )
