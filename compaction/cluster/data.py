"""Traces as a Ray Data dataset."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray

from compaction.client.sync import Client
from compaction.client.traces import Trace
from compaction.cluster.handle import ServiceHandle, require_handle
from compaction.core.errors import NotFoundError
from compaction.export.rows import SCHEMA, record_batches

_MOST_TASKS, _FEWEST_ROLLOUTS = 200, 32


def read_traces(service: ServiceHandle, run: str | None = None) -> Any:
    """A row for each trace of the rollouts that are finished now, with export's columns.

    Which rollouts is settled here, so that a retried task and a second epoch read the same rows.
    """
    require_handle(service)
    with service.client() as client:
        ids, starts = [], []
        for found in client.list_rollouts(run):
            if found.finished_at is not None:
                ids.append(found.rollout_id)
                starts.append(found.started_at)
    if not ids:
        return ray.data.from_arrow(SCHEMA.empty_table())

    def read_rollouts(share: Any) -> Iterator[Any]:
        with service.client() as client:
            for batch in record_batches(_traces(client, share)):
                yield pa.Table.from_batches([batch])

    size = max(_FEWEST_ROLLOUTS, len(ids) // _MOST_TASKS + 1)
    shares = [
        pa.table({"rollout_id": ids[at : at + size], "started_at": starts[at : at + size]})
        for at in range(0, len(ids), size)
    ]
    dataset = ray.data.from_arrow(shares)
    return dataset.map_batches(read_rollouts, batch_format="pyarrow", batch_size=None)


def _traces(client: Client, share: Any) -> Iterator[Trace]:
    for wanted in share.to_pylist():
        traces = client.get_traces(wanted["rollout_id"])
        if traces[0].started_at != wanted["started_at"]:
            raise NotFoundError(f"Rollout {wanted['rollout_id']!r} was deleted, and its id reused.")
        yield from traces
