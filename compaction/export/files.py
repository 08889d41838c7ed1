"""Writes traces to a file, which appears whole or not at all."""

import base64
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow.parquet as pq

from compaction.client.traces import Trace
from compaction.core.errors import InvalidRequestError
from compaction.export.rows import SCHEMA, record_batches, to_row


def write(traces: Iterable[Trace], path: Path, *, overwrite: bool = False) -> None:
    """The name's ending chooses the format."""
    writer = {".parquet": _parquet, ".jsonl": _jsonl}.get(path.suffix)
    if writer is None:
        raise InvalidRequestError(f"The name {str(path)!r} must end in .parquet or .jsonl.")
    try:
        with _atomic(path, overwrite) as file:
            writer(traces, file)
    except FileExistsError:
        raise InvalidRequestError(f"{str(path)!r} exists. --overwrite replaces it.") from None
    except OSError as error:
        cause = error.strerror or error
        raise InvalidRequestError(f"Cannot write {str(path)!r}: {cause}.") from None


@contextmanager
def _atomic(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError
    # Hidden, so that a reader of the whole folder passes over it.
    partial = path.with_name(f".compaction-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        # Unlike a rename, a link fails if another program has taken the name meanwhile.
        (os.replace if overwrite else os.link)(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _parquet(traces: Iterable[Trace], file: BinaryIO) -> None:
    with pq.ParquetWriter(file, SCHEMA, compression="zstd") as writer:
        for batch in record_batches(traces):
            writer.write_batch(batch)


def _jsonl(traces: Iterable[Trace], file: BinaryIO) -> None:
    for trace in traces:
        file.write(json.dumps(to_row(trace), separators=(",", ":"), default=_json).encode() + b"\n")


def _json(value: Any) -> Any:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value.tolist()
