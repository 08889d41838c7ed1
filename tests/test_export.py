"""`compaction export`, read back by Hugging Face datasets."""

import base64
import json
import sys
from functools import cached_property

import numpy as np
import pyarrow.parquet as pq
import pytest

from compaction import Boundary, InvalidRequestError, Span, Trace, UnavailableError
from compaction.client.views import Field
from compaction.export import rows
from compaction.export.files import write
from tests.support.commands import command
from tests.support.engine import routing
from tests.support.images import WHOLE, png, seeing, showing
from tests.support.stack import user

STRATEGY = {"trigger": {"every_calls": 2}, "steps": [{"drop_turns": {"keep": 1}}]}
METADATA = {"z": 5, "text": "naïve \0 \u2028 \n", "deep": [{"a": None}]}


@pytest.fixture
def export(qwen, capsys):
    return command(capsys, "export", qwen.address)


@pytest.fixture
def load(tmp_path_factory, monkeypatch):
    import datasets

    # Unless it is offline, it reports each load to its makers.
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def load(path, **options):
        if path.suffix == ".jsonl":
            options["features"] = datasets.Features.from_arrow_schema(rows.JSONL_SCHEMA)
        kind = {".jsonl": "json", ".parquet": "parquet"}[path.suffix]
        cache = tmp_path_factory.mktemp("datasets")
        return datasets.load_dataset(kind, data_files=str(path), cache_dir=cache, **options)[
            "train"
        ]

    return load


def play(client, name, **options):
    rollout = client.start_rollout(name, strategy=STRATEGY, **options)
    for call_id in "abc":
        rollout.generate([user(f"Question {call_id}.")], call_id=call_id)
    rollout.finish(0.25, metadata=METADATA, call_rewards={"b": 2.0}, exclude=["a"])


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_datasets_loads_what_the_sdk_reads(qwen, export, load, tmp_path, name):
    qwen.client.fail_rollout("empty")  # The first row leaves null all that can be.
    play(qwen.client, "r", group_id=name, group_size=1, sampling={"seed": 1, "stop": ["x"]})
    assert "2 rollouts, 2 traces" in export(tmp_path / name)
    empty, first, second = loaded = load(
        tmp_path / name, **{"chunksize": 64} if "json" in name else {}
    )

    for row, trace in zip(loaded, qwen.client.list_traces(), strict=True):
        for column, value in row.items():
            if isinstance(expected := getattr(trace, column, ()), np.ndarray):
                assert value == expected.tolist()
            elif isinstance(expected, str | int | float | None):
                assert value == expected
        assert json.loads(row["metadata_json"]) == trace.metadata
        for stored, span in zip(row["spans"], trace.spans, strict=True):
            assert type(span.sampling)(**stored.pop("sampling")) == span.sampling
            assert stored.pop("weight_versions") == [
                {"version": "default", "start": 0, "end": span.end - span.start}
            ]
            assert stored == {key: getattr(span, key) for key in stored}
    assert (empty["trace_count"], empty["token_ids"], empty["reward"]) == (0, [], None)
    assert [(s["excluded"], s["reward"]) for s in first["spans"]] == [(True, None), (False, 2.0)]
    assert json.loads(second["metadata_json"]) == METADATA
    assert second["boundary"]["kind"] == "compaction"
    assert second["boundary"]["steps"][0]["removed"][0]["preview"] == "Fine."


def test_every_attribute_of_a_trace_has_a_column():
    def attributes(view):
        found = {name: getattr(view, name) for name in dir(view) if not name.startswith("_")}
        return {k for k, v in found.items() if isinstance(v, Field | property | cached_property)}

    assert attributes(Trace) - set(rows.SCHEMA.names) == {
        "metadata",
        "image_options",
        "oldest_version",
    }
    assert attributes(Span) == {f.name for f in rows.SCHEMA.field("spans").type.value_type}
    assert attributes(Boundary) <= {f.name for f in rows.SCHEMA.field("boundary").type}


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_images_and_routed_experts_come_back(load, tmp_path, capsys, name):
    files = [png(0), png(1, (40, 90)), png(2, kind="JPEG")]
    with seeing(tmp_path / "a.db", experts=(3, 2)) as stack:
        strategy = {"trigger": {"images": 2}, "steps": [{"drop_images": {"keep": 1}}]}
        rollout = stack.client.start_rollout(strategy=strategy, sampling={"routed_experts": True})
        for data in files:
            rollout.generate([showing("Look.", data)])
        rollout.finish(1.0)
        command(capsys, "export", stack.address)(tmp_path / name)
        traces = list(stack.client.list_traces())

    unpack = base64.b64decode if "json" in name else bytes
    loaded = load(tmp_path / name)
    assert [[unpack(i["data"]) for i in row["images"]] for row in loaded] == [files[:2], files[::2]]
    for row, trace in zip(loaded, traces, strict=True):
        places = [(image["start"], image["end"]) for image in row["images"]]
        assert places == [(image.start, image.end) for image in trace.images]
        assert json.loads(row["image_options_json"]) == WHOLE
        experts = np.reshape(row["routed_experts"], row["routed_experts_shape"])
        assert np.array_equal(experts, routing(row["token_ids"][:-1], 3, 2))


def test_a_run_ids_a_limit_and_a_cursor_choose_whole_rollouts(qwen, export, tmp_path):
    for name, run in zip("abcd", "xyxx", strict=True):
        play(qwen.client, name, run=run)
    path = tmp_path / "a.parquet"

    def exported(*arguments):
        printed = export(path, *arguments, "--overwrite")
        return "".join(pq.read_table(path)["rollout_id"].to_pylist()), printed.split()[-1]

    assert exported("d", "b", "d")[0] == "ddbb"
    ids, cursor = exported("--run", "x", "--limit", 2)
    assert ids == "aacc"
    ids, cursor = exported("--run", "x", cursor)
    assert ids == "dd"
    assert "no finished rollout" in export(tmp_path / "b.jsonl", "--run", "x", cursor, status=2)
    assert list(tmp_path.iterdir()) == [path]


def test_a_pruned_run_exports_what_is_left_and_a_cursor_skips_no_gap_unasked(
    qwen, export, tmp_path
):
    for name in "abcd":
        play(qwen.client, name)
    cursor = export(tmp_path / "a.jsonl", "--limit", 1).split()[-1]
    qwen.client.delete_rollouts(rollout_ids=["b"])
    assert "3 rollouts" in export(tmp_path / "b.jsonl")
    assert "deleted" in export(tmp_path / "c.jsonl", cursor, status=2)
    assert "2 rollouts" in export(tmp_path / "c.jsonl", cursor, "--skip-deleted")


def test_a_file_is_never_replaced_unasked_or_left_half_written(qwen, export, tmp_path):
    play(qwen.client, "r")
    (path := tmp_path / "a.parquet").write_text("mine")
    assert "--overwrite" in export(path, status=2)
    assert "'nope'" in export(path, "r", "nope", "--overwrite", status=2)
    assert "No such file" in export(tmp_path / "no" / "a.jsonl", status=2)
    assert ".parquet or .jsonl" in export(tmp_path / "a.csv", status=2)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "mine")

    def traces(meanwhile):
        yield from qwen.client.get_traces("r")
        assert not path.exists()
        meanwhile()

    def lose_the_service():
        raise UnavailableError

    path.unlink()
    with pytest.raises(UnavailableError):
        write(traces(lose_the_service), path)
    with pytest.raises(InvalidRequestError, match="exists"):
        write(traces(lambda: path.write_text("theirs")), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "theirs")


def test_batches_are_made_as_the_traces_arrive(qwen):
    play(qwen.client, "r")
    traces = iter(qwen.client.get_traces("r") * 100)
    assert 1 < next(rows.record_batches(traces, 50_000)).num_rows == 200 - len(list(traces)) < 20


def test_a_missing_extra_is_named(export, monkeypatch):
    for name in ("cli.export", "export.files", "export.rows"):
        monkeypatch.delitem(sys.modules, f"compaction.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "compaction-service[export]" in export("a.parquet", status=2)
