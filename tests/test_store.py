"""What the store promises that no client can see short of a power cut or a lucky race."""

import asyncio
import math
import random
import threading

import pytest

from compaction import InvalidRequestError, NotFoundError
from compaction import v1 as pb
from compaction.store import cursors, log, rollouts
from compaction.store.sqlite import Sqlite
from tests.support.stack import user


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
        queued = threading.Event()
        writes = [db.write(start, f"r{n}") if n != 50 else db.write(fail) for n in range(100)]
        # The writer is kept busy, or it could keep up with them one by one.
        done = asyncio.gather(db.write(lambda _: queued.wait()), *writes, return_exceptions=True)
        asyncio.get_running_loop().call_soon(queued.set)
        _, *results = await done
        return results, await db.read(rollouts.page, "", 0, 1000)

    results, page = with_database(tmp_path, job)
    assert isinstance(results[50], KeyError)
    assert [r.rollout_id for r in page.rollouts] == [f"r{n}" for n in range(100) if n != 50]
    assert statements.count("COMMIT") <= 4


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


def test_a_follower_searches_deleted_entries_only_once(tmp_path):
    def steps_of_two_reads(db):
        cursor, steps = cursors.open_cursor(db, pb.ListTracesRequest()), []
        seen = cursors.Mark(cursor.position, cursor.nonce)
        db.set_progress_handler(lambda: steps.__setitem__(-1, steps[-1] + 1), 1)
        for _ in range(2):
            steps.append(0)
            entries, seen = cursors.after(db, cursor, seen)
            assert not entries
        db.set_progress_handler(None, 1)
        return steps

    def finish_and_delete(db):
        for name in map(str, range(500)):
            start(db, name)
            log.delete(db, [log.finish(db, name, pb.Outcome())[0].key])

    async def job(db):
        await db.write(finish_and_delete)
        return await db.read(steps_of_two_reads)

    first, second = with_database(tmp_path, job)
    assert second < 200 < 500 < first


@pytest.mark.parametrize(
    ("send", "error"),
    [
        (lambda client, _: client.start_rollout("a\0"), InvalidRequestError),
        (lambda client, _: client.start_rollout(run="a\0"), InvalidRequestError),
        (lambda client, _: client.start_rollout(group_id="a\0"), InvalidRequestError),
        (lambda client, _: client.get_rollout("a\0"), InvalidRequestError),
        (lambda client, _: list(client.list_traces("a\0")), InvalidRequestError),
        (lambda client, _: list(client.list_rollouts("a\0")), InvalidRequestError),
        (lambda client, _: client.delete_rollouts(run="a\0"), InvalidRequestError),
        (lambda client, _: client.delete_rollouts(rollout_ids=["a\0"]), InvalidRequestError),
        (lambda client, _: client.delete_rollouts(finished_before=math.nan), InvalidRequestError),
        (lambda client, r: client.get_traces(f"{r.rollout_id}\0"), NotFoundError),
        (lambda client, r: client.get_call(r.rollout_id, "c1\0"), NotFoundError),
        (lambda _, r: r.generate([user("V")], call_id="c\0"), InvalidRequestError),
        (lambda _, r: r.branch("c1\0").generate([user("V")]), InvalidRequestError),
        (lambda _, r: r.finish(exclude=["c1\0"]), NotFoundError),
        (lambda _, r: r.finish(call_rewards={"c1\0": 1.0}), NotFoundError),
    ],
)
def test_values_that_the_databases_would_read_differently_are_refused(qwen, send, error):
    rollout = qwen.client.start_rollout()
    rollout.generate([user("U")])
    with pytest.raises(error):
        send(qwen.client, rollout)


def test_ids_and_messages_are_stored_as_they_are(qwen):
    name = "'; --?:run %s $1 \\x00 é🙂" + random.Random(0).randbytes(235).hex()
    rollout = qwen.client.start_rollout(name, run=name, group_id=name, group_size=1)
    rollout.generate([user("a\0b")], call_id=name)
    rollout.finish(1.0)
    (group,) = qwen.client.list_groups(name)
    assert (group.group_id, group.rewards) == (name, {name: 1.0})
    assert qwen.client.get_call(name, name).messages == [user("a\0b")]
    assert qwen.client.delete_rollouts(run=name, rollout_ids=[name, *map(str, range(1200))]) == 1
