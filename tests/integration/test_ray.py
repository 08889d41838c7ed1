"""The service, the pool and the dataset on a local Ray cluster."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import psutil
import pyarrow.parquet
import pytest
import ray
from ray.cluster_utils import Cluster

from compaction import (
    Client,
    GroupClosedError,
    HistoryFlagError,
    InvalidRequestError,
    UnauthenticatedError,
)
from compaction.cluster import RolloutPool, ServiceHandle, read_traces, start_service
from compaction.export.rows import SCHEMA, record_batches
from tests.support import docs
from tests.support.engine import Say, ScriptedEngine
from tests.support.models import ROOT
from tests.support.stack import wait_until
from tests.support.tls import certificate

# Workers get this file's functions as code, and need not import the test tools.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
SMALL = {"object_store_memory": 2**27}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks cloud metadata addresses where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray would leave loopback"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", "http://127.0.0.1:9")
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("RAY_enable_worker_prestart", "0")
        cluster = Cluster(True, head_node_args={"num_cpus": 8, "include_dashboard": False, **SMALL})
        try:
            ray.init(cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture(scope="module")
def engine(models):
    with ScriptedEngine(models("qwen3"), window=256) as engine:
        yield engine


@pytest.fixture(scope="module")
def settings(engine):
    return {"model": str(engine.model.folder), "engines": [engine.url]}


@pytest.fixture(scope="module")
def service(cluster, settings, tmp_path_factory):
    with start_service(**settings, store=tmp_path_factory.mktemp("store") / "ray.db") as service:
        yield service


@pytest.fixture(scope="module")
def client(service):
    with service.client() as client:
        yield client


@pytest.fixture(scope="module")
def pool(service):
    with RolloutPool(service, workers=2, concurrency=5) as pool:
        yield pool


@contextmanager
def holding(engine, replies):
    """The engine gives so many replies, and holds the rest until the block ends."""
    count, gate, held = itertools.count(), threading.Event(), []

    def answer(_):
        if next(count) >= replies and not gate.is_set():
            held.append(Say(hold=gate))
            return held[-1]
        return Say()

    engine.otherwise = answer
    try:
        yield held
    finally:
        gate.set()


def ask(text):
    return [{"role": "user", "content": str(text)}]


def three_turns(rollout, task):
    replies = [rollout.generate(ask(f"{task}.{turn}")) for turn in range(3)]
    got = [[*map(int, reply.token_ids), *map(float, reply.logprobs)] for reply in replies]
    rollout.finish(task, metadata={"got": got, "node": ray.get_runtime_context().get_node_id()})


def one_turn(rollout, task):
    rollout.generate(ask(task))
    return task


async def one_async_turn(rollout, task):
    await rollout.generate(ask(task))
    return task


def trained(trace):
    return [
        [*trace.token_ids[s.start : s.end], *trace.logprobs[s.start : s.end]] for s in trace.spans
    ]


def process_of(actor):
    return psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())))


def lose(cluster, node):
    """All at once, as a machine goes. Ray kills only the raylet, and its workers play on."""
    (raylet,) = node.all_processes["raylet"]
    workers = psutil.Process(raylet.process.pid).children(recursive=True)
    cluster.remove_node(node, allow_graceful=False)
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()


def test_the_docs_example_runs(cluster, settings, postgres, tmp_path):
    given = {"MODEL": settings["model"], "VLLM_URL": settings["engines"][0]}
    given |= {
        "POSTGRES_URL": postgres.database(),
        "tasks": [{"question": "How?", "answer": "Fine"}],
    }
    small = {"ray.init()": "", "workers=8": "workers=1", "/shared/exp": str(tmp_path)}
    docs.run(*docs.blocks("ray.md"), small, **given)
    assert pyarrow.parquet.read_table(tmp_path)["reward"].to_pylist() == [1.0] * 8


@pytest.mark.parametrize("episode", [one_turn, one_async_turn])
def test_each_task_becomes_a_whole_group_within_the_concurrency(
    pool, client, engine, threads, episode
):
    run, seen, tasks = episode.__name__, [], {"a": 1, "b": 2, "c": 3, "d": 4}
    with holding(engine, 0) as held:
        job = threads.submit(pool.run, episode, tasks, run=run, group_size=3, progress=seen.append)
        wait_until(lambda: len(held) >= 5, 120)
        time.sleep(0.5)
        assert len(list(client.list_rollouts(run))) == 5

    wanted = [(name, "completed", task, None) for name, task in tasks.items() for _ in range(3)]
    assert [(r.group_id, r.status, r.reward, r.error) for r in job.result()] == wanted
    groups = {group.group_id: [*group.rewards.values()] for group in client.list_groups(run)}
    assert groups == {name: [task] * 3 for name, task in tasks.items()}
    assert [progress.done for progress in seen] == [*range(1, 13)]
    assert str(seen[-1]) == "12 of 12 episodes: 12 completed"


def test_an_episode_that_goes_wrong_is_finished_as_such_and_spares_the_others(pool, client):
    def episode(rollout, task):
        rollout.generate(ask("Hello"))
        return {
            "works": lambda: 0.0,
            "finishes": lambda: rollout.finish(0.5, status="overlong"),
            "raises": lambda: 1 / 0,
            "exits": lambda: sys.exit(1),
            "stops": lambda: next(iter([])),
            "forgets": lambda: None,
            "nan": lambda: float("nan"),
            "overflows": lambda: rollout.generate(ask("word " * 300)),
            "hangs": lambda: time.sleep(600),
        }[task]()

    wanted = {
        "works": ("completed", 0.0, ""),
        "finishes": ("overlong", 0.5, ""),
        "raises": ("failed", None, "ZeroDivisionError"),
        "exits": ("failed", None, "SystemExit"),
        "stops": ("failed", None, "StopIteration"),
        "forgets": ("failed", None, "neither returned a reward"),
        "nan": ("failed", None, "finite"),
        "overflows": ("overlong", None, "ContextOverflowError"),
        "hangs": ("overlong", None, "TimeoutError"),
    }
    results = pool.run(episode, iter(wanted), run="wrong", timeout=10)

    for result, (status, reward, said) in zip(results, wanted.values(), strict=True):
        found = client.get_rollout(result.rollout_id)
        assert (result.status, result.reward) == (found.status, found.reward) == (status, reward)
        assert said in (result.error or "")
        assert said in found.metadata.get("error", "")
    assert len(list(client.list_groups("wrong"))) == len(wanted)


def test_an_async_episode_is_cancelled_when_its_time_is_up(pool, engine):
    held = engine.say(Say(hold=threading.Event()))
    (result,) = pool.run(one_async_turn, [1], timeout=8)
    assert result.status == "overlong"
    assert held.hung_up.wait(30)


def test_a_task_that_kills_its_workers_fails_and_the_run_goes_on(service, client):
    class Fatal:
        def __reduce__(self):
            return os._exit, (1,)

    with RolloutPool(service, workers=1, concurrency=1) as pool:
        results = pool.run(one_turn, [Fatal(), 2], run="fatal")
    assert [(result.status, result.reward) for result in results] == [
        ("failed", None),
        ("completed", 2),
    ]
    assert [group.complete for group in client.list_groups("fatal")] == [False, True]


def test_a_run_that_cannot_start_raises_and_leaves_nothing(pool, client):
    pool.run(one_turn, {"taken": 1}, run="refused")
    with pytest.raises(GroupClosedError):
        pool.run(one_turn, {"taken": 2}, run="refused")
    with pytest.raises(HistoryFlagError):
        pool.run(one_turn, [1], run="refused", chat_template_kwargs={"clear_thinking": True})
    for bad in [{"group_size": 0}, {"group_id": "g"}, {"timeout": 0}]:
        with pytest.raises(InvalidRequestError, match=next(iter(bad))):
            pool.run(one_turn, [1], run="refused", **bad)
    assert [found.reward for found in client.list_rollouts("refused")] == [1]
    assert pool.run(one_turn, []) == []


def test_an_interrupted_run_fails_the_rollouts_under_way(pool, client, engine):
    def interrupt(_):
        wait_until(lambda: len(held) == 2, 120)
        raise KeyboardInterrupt

    with holding(engine, 1) as held, pytest.raises(KeyboardInterrupt):
        pool.run(one_turn, [1], run="interrupted", group_size=3, progress=interrupt)
    statuses = Counter(found.status for found in client.list_rollouts("interrupted"))
    assert statuses == {"completed": 1, "failed": 2}


def test_the_dataset_has_the_exports_rows_and_the_same_ones_each_time(service, pool, client):
    assert read_traces(service, "data").schema().base_schema == SCHEMA
    strategy = {"trigger": {"every_calls": 2}, "steps": [{"drop_turns": {"keep": 1}}]}
    pool.run(three_turns, range(20), run="data", group_size=2, strategy=strategy)
    late = client.start_rollout(run="data")
    dataset, traces = read_traces(service, "data"), list(client.list_traces("data"))
    late.finish(1.0)

    def rows(batches):
        found = [row | {"cursor": ""} for batch in batches for row in batch.to_pylist()]
        return sorted(found, key=lambda row: (row["rollout_id"], row["trace_index"]))

    assert len(traces) == 80
    assert rows(dataset.iter_batches(batch_format="pyarrow")) == rows(record_batches(traces))
    assert sum(sum(row["loss_mask"]) for row in dataset.iter_rows()) == sum(
        trace.loss_mask.sum() for trace in traces
    )


def test_the_service_has_a_token_even_if_none_was_given(service):
    with Client(service.addresses(), token="") as stranger, pytest.raises(UnauthenticatedError):
        stranger.start_rollout()
    with ServiceHandle(service.addresses(), token=service.token).client() as outsider:
        outsider.start_rollout().finish(1.0)


def test_a_bad_service_is_refused_with_its_cause(cluster, settings, tmp_path):
    with pytest.raises(InvalidRequestError, match="cannot share SQLite"):
        start_service(**settings, replicas=2)
    with pytest.raises(InvalidRequestError, match="ServiceHandle"):
        RolloutPool("127.0.0.1:50051")
    with pytest.raises(InvalidRequestError, match=r"no tokenizer\.json"):
        start_service(model=tmp_path, store=tmp_path / "unused.db")


def test_one_replica_keeps_trying_to_come_back_on_its_own_store_and_stops_gently(
    cluster, settings, engine, tmp_path, monkeypatch, threads, capfd
):
    async def resume(service):
        async with service.async_client() as client:
            return (await client.resume_rollout("kept")).last_reply.content

    monkeypatch.chdir(tmp_path)
    public, key = certificate(tmp_path)
    service = start_service(**settings, tls_certificate=public, tls_key=key)
    with service, service.client() as client:
        rollout = client.start_rollout("kept")
        rollout.generate(ask("Hello"))
        away = key.rename(tmp_path / "away")
        process_of(*service.actors).send_signal(signal.SIGKILL)
        wait_until(lambda: "Cannot start yet" in capfd.readouterr().err, 120)
        away.rename(key)
        assert asyncio.run(resume(service)) == "Fine."

        with holding(engine, 0) as held:
            reply = threads.submit(rollout.generate, ask("Again"))
            wait_until(lambda: held)
            stopping = threads.submit(service.stop)
            time.sleep(1)
        assert reply.result().content == "Fine."
        stopping.result()
    assert (tmp_path / "compaction.db").exists()


def test_a_run_survives_the_loss_of_a_node_and_of_every_service_actor(
    cluster, settings, engine, postgres, threads
):
    def node_of(actor):
        return ray.get(actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()))

    node = cluster.add_node(num_cpus=8, **SMALL)
    with (
        start_service(**settings, store=postgres.database(), replicas=2) as service,
        RolloutPool(service, workers=2, concurrency=8) as pool,
        service.client() as client,
    ):
        lost, other = sorted(service.actors, key=lambda actor: node_of(actor) != node.node_id)
        assert node_of(lost) == node.node_id != node_of(other)
        follower = threads.submit(
            lambda: list(itertools.islice(client.list_groups("run", follow=True), 24))
        )
        before, victim = service.addresses(), process_of(other)
        with holding(engine, 60) as held:
            job = threads.submit(pool.run, three_turns, range(24), run="run", group_size=4)
            wait_until(lambda: len(held) == 8, 120)
            lose(cluster, node)
            victim.send_signal(signal.SIGKILL)
        results, groups = job.result(), follower.result()
        assert not {*before} & {*service.addresses()}
        assert node_of(lost) == node_of(other)

    statuses = Counter(result.status for result in results)
    print(f"After the losses: {dict(statuses)}")
    assert statuses == {"completed": 92, "failed": 4}
    assert {r.error for r in results if r.status == "failed"} == {"The episode's worker was lost."}
    read = sorted(pair for group in groups for pair in group.rewards.items())
    assert read == sorted((result.rollout_id, result.reward) for result in results)
    completed = [t for group in groups for t in group.traces if t.status == "completed"]
    assert [trained(trace) for trace in completed] == [t.metadata["got"] for t in completed]
    assert len(completed) == 92


def test_the_example_runs(cluster, settings, engine, tmp_path):
    engine.otherwise = lambda _: Say("<think>\nHm.\n</think>\n\n391<|im_end|>")
    command = [sys.executable, ROOT / "examples/ray_rollouts.py"]
    command += ["--model", settings["model"], "--engine", engine.url]
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "40 traces; 16 rewards, which add up to 4.0" in printed
