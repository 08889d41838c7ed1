"""What the store promises that no client can see short of a power cut or a lucky race."""

import asyncio

import pytest

from compaction import v1 as pb
from compaction.store import log, rollouts
from compaction.store.sqlite import Sqlite


def with_database(tmp_path, job):
    async def run():
        db = Sqlite(str(tmp_path / "a.db"))
        try:
            return await job(db)
        finally:
            await db.close()

    return asyncio.run(run())


def start(connection, name):
    rollouts.start(connection, pb.StartRolloutRequest(rollout_id=name), b"", pb.RolloutSettings())


def test_writes_are_synced_to_a_write_ahead_log(tmp_path):
    def settings(connection):
        return [
            connection.execute(f"PRAGMA {n}").fetchone()[0] for n in ("journal_mode", "synchronous")
        ]

    assert with_database(tmp_path, lambda db: db.write(settings)) == ["wal", 2]


def test_writes_share_commits_and_one_that_fails_takes_only_itself_back(tmp_path):
    statements = []

    def fail(connection):
        start(connection, "failed")
        raise KeyError

    async def job(db):
        await db.write(lambda connection: connection.set_trace_callback(statements.append))
        writes = [db.write(start, f"r{n}") if n != 50 else db.write(fail) for n in range(100)]
        results = await asyncio.gather(*writes, return_exceptions=True)
        return results, await db.read(rollouts.page, "", 0, 1000)

    results, page = with_database(tmp_path, job)
    assert isinstance(results[50], KeyError)
    assert [r.rollout_id for r in page.rollouts] == [f"r{n}" for n in range(100) if n != 50]
    assert statements.count("COMMIT") < 50


@pytest.mark.parametrize("called", [False, True])
def test_a_rollout_is_not_abandoned_if_a_call_came_since_it_was_found_idle(tmp_path, called):
    async def job(db):
        await db.write(start, "r")
        (idle,) = await db.read(rollouts.idle, 1.0)
        await db.write(
            lambda connection: connection.execute("UPDATE rollouts SET calls = ?", [called])
        )
        await db.write(log.abandon, idle)
        return await db.read(rollouts.find, "r")

    assert (with_database(tmp_path, job).finished_at is None) == called
