"""Stores on a small filesystem that really fills. Mounting it takes root, or sudo."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from compaction import Client, StoreFailedError
from compaction.cli.main import main
from tests.support.engine import ScriptedEngine
from tests.support.postgres import Postgres, connect
from tests.support.stack import running
from tests.test_store import with_database


@pytest.fixture
def disk():
    sudo = ["sudo", "--non-interactive"] if os.getuid() else []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*sudo, "mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", folder], check=True
        )
        try:
            yield Path(folder)
        finally:
            subprocess.run([*sudo, "umount", "--lazy", folder], check=True)


@pytest.fixture
def engine(models):
    with ScriptedEngine(models("qwen3"), window=10**6) as engine:
        yield engine


def call(rollout, tokens=100_000):
    """It stores four bytes a token, which compress poorly."""
    ids = np.random.default_rng(0).integers(100, 40_000, tokens)
    return rollout.rollout_id, rollout.generate(token_ids=ids, replace_history=True).call_id


def call_until_refused(rollouts):
    answered = []
    with pytest.raises(StoreFailedError, match=r"disk is full.*compaction prune"):  # noqa: PT012
        for rollout in rollouts * 100:
            answered.append(call(rollout))
    return answered


def fill(disk):
    with suppress(OSError), (disk / "other").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(2**20))
    assert not shutil.disk_usage(disk).free


def stored(client):
    found = client.list_rollouts()
    return sorted((r.rollout_id, c.call_id) for r in found for c in client.list_calls(r.rollout_id))


def trained(client):
    return sorted((t.rollout_id, span.call_id) for t in client.list_traces() for span in t.spans)


def prune(stack):
    assert main(["prune", "--run", "default", "--yes", "--address", stack.address]) == 0
    assert not list(stack.client.list_rollouts())


def test_a_store_that_fills_its_disk_refuses_calls_until_it_is_pruned(engine, disk):
    with running(engine.model, engine, disk / "a.db") as stack:
        for _ in range(2):
            rollouts = [stack.client.start_rollout() for _ in range(100)]
            answered = sorted(call_until_refused(rollouts[:20]))
            assert len(answered) > 50
            assert stored(stack.client) == answered
            for rollout in rollouts:
                rollout.finish(1.0)
            assert trained(stack.client) == answered
            prune(stack)


def test_a_disk_that_another_program_fills_can_be_finished_on_and_restarted_on(engine, disk):
    with running(engine.model, engine, disk / "a.db") as stack:
        first, second = map(stack.client.start_rollout, "ab")
        answered = [call(first), call(second)]
        fill(disk)
        first.finish(1.0)
        assert not call_until_refused([second])
    with running(engine.model, engine, disk / "a.db") as stack:
        stack.client.resume_rollout("b").finish(1.0)
        assert trained(stack.client) == answered
        prune(stack)
        with pytest.raises(StoreFailedError, match="disk is full"):
            stack.client.start_rollout()
        (disk / "other").unlink()
        call(stack.client.start_rollout())


def test_one_write_that_is_too_large_for_the_disk_does_not_stop_the_next(disk):
    def add(connection, size):
        connection.execute("INSERT INTO images VALUES (?, zeroblob(?))", (b"digest", size))

    async def job(db):
        with pytest.raises(StoreFailedError, match="disk is full"):
            await db.write(add, 80 * 2**20)
        await db.write(add, 10 * 2**20)

    with_database(disk, job)


@pytest.fixture
def postgres():
    """After autovacuum has visited the catalogs, a new connection must write a file to open."""
    with Postgres(autovacuum="off") as server:
        yield server


def test_postgres_with_full_tables_refuses_calls_clearly_and_loses_nothing(engine, disk, postgres):
    (disk / "tables").mkdir()
    os.chown(disk / "tables", postgres.folder.stat().st_uid, -1)
    with connect(postgres.url()) as admin:
        admin.execute(f"CREATE TABLESPACE small LOCATION '{disk}/tables'")
        store = postgres.database("TABLESPACE small")
        try:
            with running(engine.model, engine, store) as stack, Client(stack.address) as client:
                client.start_rollout("earlier").finish()
                rollouts = [client.start_rollout() for _ in range(8)]
                (disk / "other").write_bytes(bytes(shutil.disk_usage(disk).free - 8 * 2**20))
                answered = sorted(call_until_refused(rollouts))
                assert stored(client) == answered
                for rollout in rollouts:  # These fit into pages that the tables have already.
                    rollout.finish(1.0)
                assert trained(client) == answered
                prune(stack)
                os.truncate(disk / "other", (disk / "other").stat().st_size - 2**17)
                with connect(store) as db:  # This frees the rest, but needs some room itself.
                    db.execute("VACUUM calls")
                assert len(call_until_refused([client.start_rollout()])) > len(answered) / 2
        finally:
            admin.execute(f"DROP DATABASE {store.rpartition('/')[2]} WITH (FORCE)")
            admin.execute("DROP TABLESPACE small")
