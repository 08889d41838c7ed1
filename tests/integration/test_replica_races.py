"""Each race that the store has a rule for, between two replicas on one PostgreSQL.

Where the order matters a test holds a lock of the database's, so that requests queue in that order.
"""

import itertools
import threading
import time
from functools import partial

import grpc
import pytest

from compaction import (
    Client,
    ContextOverflowError,
    CursorGapError,
    CursorInvalidError,
    GroupClosedError,
    IdReusedError,
    RolloutExistsError,
    RolloutFinishedError,
)
from compaction import v1 as pb
from compaction.store import images, rollouts
from compaction.store.postgres_session import Session, parse_url
from tests.support.engine import ScriptedEngine
from tests.support.postgres import connect
from tests.support.replicas import Proxy, two_replicas
from tests.support.stack import running, user, wait_until
from tests.test_races import lose_a_reply, request, time_out

ROLLOUTS = "SELECT 1 FROM rollouts FOR UPDATE"
COUNTER = "SELECT 1 FROM counters FOR UPDATE"


@pytest.fixture(scope="module")
def engine(models):
    with ScriptedEngine(models("qwen3"), window=4096) as engine:
        yield engine


@pytest.fixture
def pair(engine, postgres):
    engine.script.clear()
    engine.log.clear()
    with two_replicas(engine, postgres.database()) as pair:
        yield pair


def finish(stack, rollout_id, **outcome):
    sent = pb.FinishRolloutRequest(rollout_id=rollout_id, outcome=outcome)
    return partial(stack.stub.FinishRollout, sent)


def names(traces):
    return [trace.rollout_id for trace in traces]


def test_a_generation_outlives_a_timeout_and_either_replica_gives_its_reply(pair):
    a, b, _ = pair
    slow, call = a.engine.held(), request(a.client.start_rollout("r"))
    for _ in range(2):
        time_out(slow, a.stub.CompactAndGenerate, call)
    slow.hold.set()
    wait_until(lambda: b.client.get_rollout("r").call_count)

    assert b.stub.CompactAndGenerate(call).reply.message.content == "Slow."
    assert len(a.engine.log) == 1
    assert not a.engine.script


def test_finishing_on_one_replica_cancels_a_generation_on_the_other(pair, threads):
    a, b, _ = pair
    slow, other = a.engine.held(), a.engine.held()
    call = threads.submit(a.client.start_rollout("r").generate, [user("U")])
    assert slow.started.wait(10)
    spared = threads.submit(a.client.start_rollout().generate, [user("U")])
    assert other.started.wait(10)
    finish(b, "r")()

    assert isinstance(call.exception(10), RolloutFinishedError)
    assert slow.hung_up.wait(10)
    other.hold.set()
    assert spared.result().content == "Slow."


def test_of_two_replicas_with_one_call_id_the_loser_returns_the_stored_reply(pair, threads):
    a, b, _ = pair
    a.engine.say("FIRST<|im_end|>", "SECOND<|im_end|>")
    call = request(a.client.start_rollout("r"))
    sends = [partial(one.stub.CompactAndGenerate, call) for one in (a, b)]
    won, lost = pair.in_turn(threads, ROLLOUTS, *sends)
    assert won == lost
    assert len(a.engine.log) == 2

    rollout = b.client.resume_rollout("r")
    rollout.generate([user("V")])
    rollout.finish()
    assert "FIRST" in a.engine.prompt()
    assert "SECOND" not in a.engine.prompt()
    assert [len(trace.spans) for trace in a.traces(rollout)] == [2]


def test_of_two_children_that_commit_at_once_one_continues_the_trace(pair, threads):
    a, b, _ = pair
    a.client.start_rollout("r").generate([user("U")])
    sends = [partial(one.client.resume_rollout("r").generate, [user("V")]) for one in (a, b)]
    first, second = pair.in_turn(threads, ROLLOUTS, *sends)
    assert (first.boundary, second.boundary.kind) == (None, "branch")


def test_a_call_id_with_another_body_is_refused_even_as_both_commit(pair, threads):
    a, b, _ = pair
    rollouts = [a.client.start_rollout("r"), b.client.resume_rollout("r")]
    sends = [partial(r.generate, [user(str(n))], call_id="c") for n, r in enumerate(rollouts)]
    won, lost = pair.in_turn(threads, ROLLOUTS, *sends)
    assert won.call_id == "c"
    assert isinstance(lost, IdReusedError)
    assert [call.messages for call in b.client.list_calls("r")] == [[user("0")]]


@pytest.mark.parametrize("second", [1.0, 0.0])
def test_two_finishes_at_once_are_one_and_another_reward_is_refused(pair, threads, second):
    a, b, _ = pair
    a.client.start_rollout("r", group_id="g", group_size=2)
    both = finish(a, "r", reward=1.0), finish(b, "r", reward=second)
    _, late = pair.in_turn(threads, ROLLOUTS, *both)

    assert ("another outcome" in str(late)) == isinstance(late, Exception) == (second != 1.0)
    assert [trace.reward for trace in b.client.list_traces()] == [1.0]
    assert not list(b.client.list_groups())


@pytest.mark.parametrize("group", [{}, {"group_id": "g", "group_size": 1}])
@pytest.mark.parametrize("second", ["retry", "restart"])
def test_a_second_start_at_once_is_refused_unless_it_is_a_retry(pair, threads, group, second):
    starts = [
        partial(
            one.stub.StartRollout, pb.StartRolloutRequest(rollout_id="r", request_id=i, **group)
        )
        for one, i in [(pair.a, "retry"), (pair.b, second)]
    ]
    first, late = pair.in_turn(threads, "LOCK TABLE settings IN SHARE MODE", *starts)
    assert late == first if second == "retry" else "exists already" in late.details()
    assert pair.rows("SELECT started FROM groups") == [(1,)] * bool(group)


def test_a_restarted_worker_must_resume_on_the_other_replica_too(pair):
    a, b, _ = pair
    a.client.start_rollout("r").generate([user("U")])
    with pytest.raises(RolloutExistsError):
        b.client.start_rollout("r")
    rollout = b.client.resume_rollout("r")
    rollout.generate([user("V")])
    rollout.finish()
    assert [len(trace.spans) for trace in a.traces(rollout)] == [2]


def test_a_reply_that_never_reached_the_agent_is_not_trained(pair):
    rollout = pair.a.client.start_rollout("r")
    received = rollout.generate([user("U")])
    lose_a_reply(pair.a, rollout)
    finish(pair.b, "r", received={"call_ids": [received.call_id]})()
    (trace,) = pair.b.traces(rollout)
    assert (trace.call_count, [span.call_id for span in trace.spans]) == (2, [received.call_id])


def test_a_late_commit_on_one_replica_is_not_resumed_from_once_given_up_on_the_other(pair):
    a, b, _ = pair
    slow, call = a.engine.held("LOST<|im_end|>"), request(a.client.start_rollout("r"))
    time_out(slow, a.stub.CompactAndGenerate, call)
    call.call_id, call.lost_call_ids[:] = "d", ["c"]
    b.stub.CompactAndGenerate(call)
    slow.hold.set()
    wait_until(lambda: b.client.get_rollout("r").call_count == 2)
    assert b.client.resume_rollout("r").last_reply.call_id == "d"


@pytest.mark.parametrize("first", ["call", "finish"])
def test_a_call_that_commits_as_its_rollout_finishes_is_in_the_trace_or_refused(
    pair, threads, first
):
    rollout = pair.a.client.start_rollout("r")
    jobs = {"call": partial(rollout.generate, [user("U")]), "finish": finish(pair.b, "r")}
    order = sorted(jobs, key=lambda name: name != first)
    results = dict(zip(order, pair.in_turn(threads, ROLLOUTS, *map(jobs.get, order)), strict=True))

    assert isinstance(results["call"], RolloutFinishedError) == (first == "finish")
    (trace,) = pair.b.traces(rollout)
    assert len(trace.spans) == trace.call_count == (first == "call")


def test_generations_hold_no_connection(pair, threads):
    says = [pair.a.engine.held() for _ in range(15)]
    calls = [threads.submit(pair.a.client.start_rollout().generate, [user("U")]) for _ in says]
    assert says[-1].started.wait(30)
    assert not pair.rows("SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction'")
    pair.a.client.start_rollout().finish()
    for say in says:
        say.hold.set()
    assert {call.result().content for call in calls} == {"Slow."}


def test_a_finish_that_is_slow_to_commit_is_not_overtaken_in_the_log(pair, threads):
    a, b, store = pair
    with connect(store) as db:
        db.execute("""
            CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS
                'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
            CREATE TRIGGER stall AFTER INSERT ON log FOR EACH ROW WHEN (NEW.position = 1)
                EXECUTE FUNCTION stall()
        """)
    slow, quick = a.client.start_rollout("slow"), b.client.start_rollout("quick")
    followed = threads.submit(names, itertools.islice(b.client.list_traces(follow=True), 2))
    pair.in_turn(threads, "SELECT pg_advisory_xact_lock(1)", slow.finish, quick.finish)
    assert followed.result(10) == ["slow", "quick"]


def test_followers_see_each_finish_and_group_once_whichever_replica_took_it(pair, threads):
    clients = [pair.a.client, pair.b.client]

    def play(n):
        clients[n % 2].start_rollout(f"r{n}", group_id=f"g{n // 4}", group_size=4).finish(n)

    traces = [itertools.islice(client.list_traces(follow=True), 200) for client in clients]
    ranks = [c.list_groups(follow=True, rank=n, world_size=2) for n, c in enumerate(clients)]
    reads = [threads.submit(list, one) for one in traces + [itertools.islice(r, 25) for r in ranks]]
    list(threads.map(play, range(200)))

    on_a, on_b, *groups = (read.result(30) for read in reads)
    assert names(on_a) == names(on_b)
    assert sorted(trace.reward for trace in on_a) == list(range(200))
    assert sorted(r for rank in groups for g in rank for r in g.rewards.values()) == list(
        range(200)
    )


def test_a_follower_is_woken_by_the_other_replica_alone(pair):
    pair.b.client.start_rollout("first").finish()
    following = pair.a.client.list_traces(follow=True)
    assert next(following).rollout_id == "first"
    threading.Timer(0.3, pair.b.client.start_rollout("second").finish).start()
    assert next(following).rollout_id == "second"


def test_a_stream_that_breaks_inside_a_group_goes_on_at_the_other_replica(pair):
    a, b, _ = pair
    for group, member in itertools.product("gh", "12"):
        rollout = a.client.start_rollout(group + member, group_id=group, group_size=2)
        rollout.generate([user("Some words. " * 900)])
        for n in range(8):
            rollout.branch("c1").generate([user(f"{n}")])
        rollout.finish(1.0, metadata={"mark": f"in {group}{member}"})
    with (
        Proxy(int(a.address.rpartition(":")[2])) as first,
        Client([f"127.0.0.1:{first.port}", b.address.replace("127.0.0.1", "localhost")]) as client,
    ):
        first.cut_at = b"in h2"
        groups = list(client.list_groups())
        assert first.cut_at is None
    assert [names(g.traces) for g in groups] == [[f"{g}1"] * 8 + [f"{g}2"] * 8 for g in "gh"]


def test_idle_rollouts_and_groups_close_once_but_not_one_that_generates(engine, postgres, threads):
    # A replica has a quarter of the idle time, at the least, to vouch for "busy".
    with two_replicas(engine, postgres.database(), limits={"idle_seconds": 8}) as (a, b, _):
        slow = a.engine.held()
        busy = threads.submit(a.client.start_rollout("busy").generate, [user("U")])
        assert slow.started.wait(10)
        time.sleep(4)  # By the time that "dead" goes, both replicas have passed "busy" over.
        dead = b.client.start_rollout("dead", group_id="g", group_size=3)
        a.client.start_rollout("done", group_id="g", group_size=3).finish(1.0)

        group = next(b.client.list_groups(follow=True))
        assert (group.complete, group.rewards) == (False, {"dead": None, "done": 1.0})
        with pytest.raises(GroupClosedError):
            a.client.start_rollout(group_id="g", group_size=3)
        with pytest.raises(RolloutFinishedError):
            dead.finish(1.0)
        slow.hold.set()
        assert busy.result().content == "Slow."
        assert names(a.client.list_traces()) == ["done", "dead"]
        assert len(list(a.client.list_groups())) == 1


def test_of_two_members_that_want_a_groups_last_place_one_is_refused(pair, threads):
    group = {"group_id": "g", "group_size": 2}
    pair.a.client.start_rollout(**group)
    starts = [partial(one.client.start_rollout, **group) for one in pair[:2]]
    _, surplus = pair.in_turn(threads, "SELECT 1 FROM groups FOR UPDATE", *starts)
    assert isinstance(surplus, GroupClosedError)
    assert len(list(pair.b.client.list_rollouts())) == 2


def test_a_cursor_moves_between_replicas_but_not_over_a_gap_or_to_another_store(pair, postgres):
    a, b, _ = pair
    for name in ("read", "pruned", "last"):
        a.client.start_rollout(name).finish()
    cursor = next(a.client.list_traces()).cursor
    assert names(b.client.list_traces(cursor=cursor)) == ["pruned", "last"]
    with pytest.raises(CursorInvalidError, match="run="):
        list(b.client.list_traces("other", cursor=cursor))
    a.client.delete_rollouts(rollout_ids=["read", "pruned"])
    with pytest.raises(CursorGapError):
        list(b.client.list_traces(cursor=cursor))
    with running(a.model, a.engine, postgres.database()) as swapped:
        swapped.client.start_rollout("read").finish()
        with pytest.raises(CursorInvalidError, match="not from this store"):
            list(swapped.client.list_traces(cursor=cursor))


def test_a_store_that_is_restored_under_a_follower_is_an_error(pair, postgres):
    a, b, store = pair
    a.client.start_rollout("kept").finish()
    backup = postgres.dump(store)
    a.client.start_rollout("undone").finish()
    with Client([a.address, b.address]) as client:
        following = client.list_traces(follow=True)
        assert names(itertools.islice(following, 2)) == ["kept", "undone"]
        postgres.restore(store, backup)
        for name in ("new", "newer"):
            client.start_rollout(name).finish()
        with pytest.raises(CursorInvalidError, match="restored"):
            next(following)
        assert names(client.list_traces()) == ["kept", "new", "newer"]


def test_passes_are_spaced_alike_when_replicas_take_turns(pair):
    strategy = {"trigger": {"tokens": 400}, "steps": [{"drop_turns": {"keep": 12}}]}

    def passes(rollout_id, replicas):
        pair.a.client.start_rollout(rollout_id, strategy=strategy)
        turns = itertools.islice(itertools.cycle(replicas), 30)
        replies = [r.client.resume_rollout(rollout_id).generate([user("a " * 25)]) for r in turns]
        return [n for n, reply in enumerate(replies) if reply.boundary]

    found = passes("both", pair[:2])
    assert found == passes("one", [pair.a])
    assert len(found) > 2
    assert all(after - n > 1 for n, after in itertools.pairwise(found))


def test_a_context_that_cannot_fit_commits_nothing_and_the_rollout_still_finishes(pair):
    pair.a.client.start_rollout("r").generate([user("U")])
    with pytest.raises(ContextOverflowError):
        pair.b.client.resume_rollout("r").generate([user("word " * 5000)])
    pair.a.client.resume_rollout("r").finish(status="overlong")
    assert [(t.status, t.call_count) for t in pair.b.client.list_traces()] == [("overlong", 1)]


def test_a_slow_reader_holds_no_transaction_open(pair):
    a, b, store = pair
    for _ in range(24):
        a.client.start_rollout().finish(metadata={"padding": "x" * 900_000})
    with grpc.insecure_channel(a.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        stream = type(a.stub)(channel).ListTraces(pb.ListTracesRequest())
        next(stream)
        with connect(store) as db, db.transaction():  # This waits for any reader's transaction.
            db.execute("SET lock_timeout = '10s'; LOCK TABLE outcomes")
        assert b.client.delete_rollouts(finished_before=float("inf")) == 24
        with pytest.raises(grpc.RpcError, match="deleted meanwhile"):
            list(stream)


@pytest.mark.parametrize("first", ["commit", "delete"])
def test_an_image_outlives_a_delete_that_races_a_new_use_of_it(pair, threads, first):
    def use(name, db):
        images.add(db, rollouts.find(db, name), {b"digest": b"picture"})
        db.execute("UPDATE counters SET position = position")  # Stalls it, as it does a delete.

    def commit(name):
        session = Session(parse_url(pair.store))
        session.run("BEGIN", partial(use, name))
        session.close()

    old, _ = pair.a.client.start_rollout("old"), pair.a.client.start_rollout("new")
    commit("old")
    old.finish()
    jobs = [partial(commit, "new"), partial(pair.b.client.delete_rollouts, rollout_ids=["old"])]
    assert {*pair.in_turn(threads, COUNTER, *jobs[:: 1 if first == "commit" else -1])} == {None, 1}
    assert pair.rows("SELECT data FROM images NATURAL JOIN image_uses") == [(b"picture",)]


def test_an_image_goes_when_its_last_two_users_are_deleted_at_once(pair, threads):
    for name in "xy":
        pair.a.client.start_rollout(name).finish()
    with connect(pair.store) as db:
        db.execute("INSERT INTO images VALUES ('digest', 'picture')")
        db.execute("INSERT INTO image_uses SELECT key, 'digest' FROM rollouts")
    jobs = [
        partial(r.client.delete_rollouts, rollout_ids=[n])
        for r, n in zip(pair[:2], "xy", strict=True)
    ]
    assert pair.in_turn(threads, COUNTER, *jobs) == [1, 1]
    assert not pair.rows("SELECT 1 FROM images")
