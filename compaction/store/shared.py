"""Queries on the service as a whole, which all replicas share."""

import secrets
from collections.abc import Collection

from compaction import v1 as pb
from compaction.store.database import Connection, essential


def secret(db: Connection) -> bytes:
    return bytes(db.execute("SELECT secret FROM service").fetchone()[0])


def engines(db: Connection) -> pb.EngineState:
    return pb.EngineState.FromString(db.execute("SELECT engines FROM service").fetchone()[0])


@essential
def update_engines(
    db: Connection, request: pb.UpdateEnginesRequest, restored: Collection[str] = ()
) -> None:
    # An update that changes nothing locks the row.
    locked = db.execute("UPDATE service SET engines = engines RETURNING engines")
    state = pb.EngineState.FromString(locked.fetchone()[0])
    if request.WhichOneof("weights"):
        state.updating = request.updating
    if request.HasField("weight_version"):
        state.weight_version, state.epoch = request.weight_version, secrets.token_hex(8)
    added, removed = set(request.add_urls), set(request.remove_urls)
    state.added_urls[:] = sorted({*state.added_urls, *added} - removed)
    state.removed_urls[:] = sorted({*state.removed_urls, *removed} - {*added, *restored})
    db.execute("UPDATE service SET engines = ?", (state.SerializeToString(),))


def open_rollouts(db: Connection) -> int:
    return int(db.execute("SELECT count(*) FROM rollouts WHERE finished_at IS NULL").fetchone()[0])
