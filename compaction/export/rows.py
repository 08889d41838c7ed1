"""The Arrow schema of a trace, and traces as rows of it. docs/export.md describes the columns."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from compaction import v1 as pb
from compaction.client.traces import Image, Span, Trace
from compaction.client.views import Boundary, readers

Row = dict[str, Any]

BATCH_BYTES = 8 * 2**20
# About what the Python objects of a row, or of one of its spans, take.
_OBJECT_BYTES = 2048

_SCALARS = {
    FieldDescriptor.TYPE_BOOL: pa.bool_(),
    FieldDescriptor.TYPE_DOUBLE: pa.float64(),
    FieldDescriptor.TYPE_ENUM: pa.string(),
    FieldDescriptor.TYPE_INT64: pa.int64(),
    FieldDescriptor.TYPE_STRING: pa.string(),
    FieldDescriptor.TYPE_UINT32: pa.int64(),
}


def _struct(message: Message) -> Any:
    """All of the message's fields, so that the proto stays its only schema."""
    fields = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        kind = _struct(value.add()) if field.message_type else _SCALARS[field.type]
        fields[field.name] = pa.list_(kind) if hasattr(value, "append") else kind
    return pa.struct(fields)


_SPAN = {
    "start": pa.int64(),
    "end": pa.int64(),
    "excluded": pa.bool_(),
    "call_id": pa.string(),
    "purpose": pa.string(),
    "finish_reason": pa.string(),
    "reward": pa.float64(),
    "sampling": _struct(pb.Sampling()),
    "logprob_mode": pa.string(),
    "weight_versions": pa.list_(_struct(pb.WeightVersion())),
}


def _schema(image_data: Any) -> Any:
    image = {"data": image_data, "start": pa.int64(), "end": pa.int64()}
    return pa.schema(
        {
            "run": pa.string(),
            "group_id": pa.string(),
            "group_size": pa.int64(),
            "rollout_id": pa.string(),
            "status": pa.string(),
            "reward": pa.float64(),
            "metadata_json": pa.string(),
            "call_count": pa.int64(),
            "started_at": pa.float64(),
            "finished_at": pa.float64(),
            "rollout_trained_tokens": pa.int64(),
            "trace_count": pa.int64(),
            "trace_index": pa.int64(),
            "cursor": pa.string(),
            "conversation_id": pa.string(),
            "conversation_name": pa.string(),
            "boundary": _struct(pb.Boundary()),
            "token_ids": pa.list_(pa.int32()),
            "loss_mask": pa.list_(pa.int8()),
            "logprobs": pa.list_(pa.float32()),
            "spans": pa.list_(pa.struct(_SPAN)),
            "images": pa.list_(pa.struct(image)),
            "image_options_json": pa.string(),
            # Flat, because readers turn nested lists into an object for each token and layer.
            "routed_experts": pa.list_(pa.int16()),
            "routed_experts_shape": pa.list_(pa.int64()),
        }
    )


SCHEMA = _schema(pa.binary())
# JSON has no bytes, so there an image is base64 text.
JSONL_SCHEMA = _schema(pa.string())
_COLUMNS = SCHEMA.names
_PLAIN = {type(None), bool, int, float, str, bytes, np.ndarray}


def to_row(trace: Trace) -> Row:
    """Plain Python values, but NumPy arrays for what has a value for each token."""
    experts = trace.routed_experts
    made = {
        "metadata_json": json.dumps(trace.metadata),
        "image_options_json": json.dumps(trace.image_options),
        "routed_experts": None if experts is None else experts.astype("int16").ravel(),
        "routed_experts_shape": None if experts is None else list(experts.shape),
    }
    return {name: made[name] if name in made else _plain(getattr(trace, name)) for name in _COLUMNS}


def record_batches(traces: Iterable[Trace], batch_bytes: int = BATCH_BYTES) -> Iterator[Any]:
    """Batches of SCHEMA. Each ends with the row that takes it past `batch_bytes`."""
    rows, size = list[Row](), 0
    for trace in traces:
        rows.append(to_row(trace))
        if (size := size + _size(rows[-1])) >= batch_bytes:
            yield pa.RecordBatch.from_pylist(rows, SCHEMA)
            rows, size = [], 0
    if rows:
        yield pa.RecordBatch.from_pylist(rows, SCHEMA)


def _plain(value: Any) -> Any:
    """Views and messages as dicts, at any depth."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Span | Image):
        names = _SPAN if isinstance(value, Span) else ("data", "start", "end")
        return {name: _plain(getattr(value, name)) for name in names}
    message: Any = value.proto if isinstance(value, Boundary) else value
    return {name: _plain(read(message)) for name, read in readers(message.__class__).items()}


def _size(row: Row) -> int:
    arrays: int = sum(getattr(value, "nbytes", 0) for value in row.values())
    images = sum(len(image["data"]) for image in row["images"])
    return arrays + images + len(row["metadata_json"]) + _OBJECT_BYTES * (1 + len(row["spans"]))
