"""`compaction export`."""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from compaction import InvalidRequestError, Trace
from compaction.cli.reading import connect, named_rollouts
from compaction.export.files import write
from compaction.show.text import count


@dataclass
class _Tally:
    rollouts: int = 0
    traces: int = 0
    tokens: int = 0
    cursor: str = ""

    def of(self, traces: Iterable[Trace], limit: int | None) -> Iterator[Trace]:
        for trace in traces:
            self.traces += bool(trace.trace_count)
            self.tokens += len(trace.token_ids)
            self.rollouts += trace.trace_index + 1 >= trace.trace_count
            self.cursor = trace.cursor
            yield trace
            if self.rollouts == limit:
                return
        if not self.rollouts:
            raise InvalidRequestError("There is no finished rollout to export, so no file.")


def run(arguments: argparse.Namespace) -> int:
    ids, tally = named_rollouts(arguments), _Tally()
    if ids and arguments.cursor:
        raise InvalidRequestError("Give rollouts or --cursor, not both.")
    with connect(arguments.address) as client:
        traces = (
            (trace for rollout_id in ids for trace in client.get_traces(rollout_id))
            if ids
            else client.list_traces(
                arguments.run, cursor=arguments.cursor, skip_deleted=arguments.skip_deleted
            )
        )
        path = Path(arguments.file)
        write(tally.of(traces, arguments.limit), path, overwrite=arguments.overwrite)
    print(
        f"Wrote {path}: {count(tally.rollouts, 'rollout')}, {count(tally.traces, 'trace')}, "
        f"{count(tally.tokens, 'token')}."
    )
    if tally.cursor:
        print(f"To go on from here: --cursor={tally.cursor}")
    return 0
