"""What survives the end of a server process, and what the store refuses."""

import resource
import sqlite3
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from compaction import Client, InvalidRequestError, SettingsMismatchError, StoreFailedError
from compaction.client.replicas import Replicas
from tests.support.engine import Say, ScriptedEngine
from tests.support.models import TEMPLATE_FILES
from tests.support.stack import free_port, running, serve_process, user, wait_until

STRATEGY = {"trigger": {"every_calls": 4}, "steps": [{"drop_turns": {"keep": 2}}]}


@pytest.fixture
def engine(models):
    with ScriptedEngine(models("qwen3")) as engine:
        yield engine


@pytest.fixture
def serve(engine, tmp_path):
    """Starts `compaction serve`, each time on the same port and store."""
    options = ["--model", engine.model.folder, "--engine", engine.url, "--store", tmp_path / "a.db"]
    port = free_port()
    return lambda: serve_process(*options, "--port", port)


def test_after_kill_9_rollouts_go_on_and_no_answered_call_is_missing(serve, engine, threads):
    answered, stop = {}, threading.Event()

    def work(client, name):
        rollout = client.start_rollout(name, strategy=STRATEGY)
        while not stop.is_set():
            reply = rollout.generate([user(f"{name} {len(answered)}")])
            answered[name, reply.call_id] = reply
        rollout.finish(reward=1.0)

    with serve() as first, Client(first.address) as client:
        follower = threads.submit(lambda: next(client.list_traces(follow=True)))
        workers = [threads.submit(work, client, f"r{number}") for number in range(8)]
        wait_until(lambda: len(answered) > 100)
        first.kill()
        first.wait()
        before = len(answered)
        with serve():
            wait_until(lambda: len(answered) > before + 100)
            stop.set()
            assert [worker.result() for worker in workers] == [None] * 8
            traces = list(client.list_traces())
            assert follower.result().rollout_id == traces[0].rollout_id

    sampled = {tuple(logged.logprobs): logged for logged in engine.log}
    spans = [(trace, span) for trace in traces for span in trace.spans]
    assert sorted((t.rollout_id, s.call_id) for t, s in spans) == sorted(answered)
    for trace, span in spans:
        logged = sampled[tuple(answered[trace.rollout_id, span.call_id].logprobs.tolist())]
        assert trace.token_ids[: span.end].tolist() == logged.prompt + logged.ids
        assert trace.logprobs[span.start : span.end].tolist() == logged.logprobs
    assert all(len(t.spans) == 4 for t in traces if t.trace_index < t.trace_count - 1)


def test_a_generation_that_sigterm_cuts_off_is_made_again_after_the_restart(serve, engine, threads):
    slow = engine.say(Say("Never.<|im_end|>", hold=threading.Event()))
    with serve() as first, Client(first.address) as client:
        call = threads.submit(client.start_rollout().generate, [user("U")])
        assert slow.started.wait(10)
        first.terminate()
        assert first.wait() == 0
        with serve():
            assert call.result().content == "Fine."


def test_a_call_that_cannot_be_written_is_not_answered_and_loses_nothing(serve, tmp_path):
    with serve() as process, Client(process.address) as client:
        rollout = client.start_rollout()
        rollout.generate([user("U")])
        server, unlimited = psutil.Process(process.pid), resource.RLIM_INFINITY
        server.rlimit(resource.RLIMIT_FSIZE, ((tmp_path / "a.db-wal").stat().st_size, unlimited))
        with pytest.raises(StoreFailedError):
            rollout.generate([user("NOT STORED")])
        server.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
        rollout.generate([user("V")])
        calls = client.list_calls(rollout.rollout_id)
        assert [call.messages for call in calls] == [[user("U")], [user("V")]]


def test_after_the_template_changes_calls_are_refused_but_finishing_works(engine, tmp_path):
    with running(engine.model, engine, tmp_path / "a.db") as stack:
        stack.client.start_rollout("r").generate([user("U")])
    other = str(TEMPLATE_FILES / "qwen2_5.jinja")
    with running(engine.model, engine, tmp_path / "a.db", chat_template=other) as stack:
        rollout = stack.client.resume_rollout("r")
        with pytest.raises(SettingsMismatchError, match="template_digest"):
            rollout.generate([user("V")])
        rollout.finish(reward=1.0)
        assert [len(trace.spans) for trace in stack.traces(rollout)] == [1]


def test_a_second_server_takes_neither_the_store_nor_the_port(engine, tmp_path):
    with running(engine.model, engine, tmp_path / "a.db") as stack:
        port = int(stack.address.split(":")[1])
        with pytest.raises(StoreFailedError, match="Another process"):
            running(engine.model, engine, tmp_path / "a.db").__enter__()
        with pytest.raises(InvalidRequestError, match="port in use"):
            running(engine.model, engine, tmp_path / "b.db", port=port).__enter__()


def test_a_backup_that_is_taken_while_serving_can_be_served(engine, tmp_path):
    with running(engine.model, engine, tmp_path / "a.db") as stack:
        stack.client.start_rollout("r").generate([user("U")])
        with closing(sqlite3.connect(tmp_path / "a.db")) as db:
            db.execute("VACUUM INTO ?", [str(tmp_path / "backup.db")])
    with running(engine.model, engine, tmp_path / "backup.db") as stack:
        stack.client.resume_rollout("r").generate([user("V")])
        assert stack.client.get_rollout("r").call_count == 2


@pytest.mark.parametrize(
    ("script", "cause"),
    [("PRAGMA user_version = 99", "format version 99"), ("CREATE TABLE t (a)", "another program")],
)
def test_a_newer_or_foreign_database_is_refused_untouched(engine, tmp_path, script, cause):
    with closing(sqlite3.connect(tmp_path / "a.db")) as db:
        db.executescript(script)
    before = (tmp_path / "a.db").read_bytes()
    with pytest.raises(StoreFailedError, match=cause):
        running(engine.model, engine, tmp_path / "a.db").__enter__()
    assert (tmp_path / "a.db").read_bytes() == before


def test_an_idle_follower_gets_its_whole_patience_for_each_outage(serve, threads, monkeypatch):
    patience, skipped, streams, call = 60, [], [], Replicas.call
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped))
    monkeypatch.setattr("compaction.client.transport.time", clock)
    monkeypatch.setattr(Replicas, "call", lambda *a: streams.append(one := call(*a)) or one)

    def idle_and_kill(process):
        wait_until(lambda: streams and streams[-1].initial_metadata())
        streams.clear()
        skipped.append(patience)
        process.kill()
        process.wait()

    with serve() as first, Client(first.address, retry_seconds=patience) as client:
        follower = threads.submit(lambda: next(client.list_traces(follow=True)))
        idle_and_kill(first)
        with serve() as second:
            idle_and_kill(second)
        with serve():
            client.start_rollout("r").finish()
            assert follower.result().rollout_id == "r"


def test_more_calls_than_the_usual_limit_of_open_files_can_be_in_flight(serve):
    usual, most = 1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (usual, most))
    try:
        with serve() as process:
            assert psutil.Process(process.pid).rlimit(resource.RLIMIT_NOFILE) == (most, most)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
