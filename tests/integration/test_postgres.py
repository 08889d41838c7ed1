"""Opening a PostgreSQL store, losing it, and the SDK's way between replicas."""

import asyncio
import itertools
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from compaction import (
    AsyncClient,
    Client,
    CompactionError,
    EngineFailedError,
    NotFoundError,
    StoreFailedError,
    UnavailableError,
)
from compaction.store import shared
from compaction.store.database import open_database
from tests.support.agents import OpenAIAgent, finished, shape
from tests.support.engine import Say, ScriptedEngine
from tests.support.postgres import PASSWORD, USER, connect
from tests.support.replicas import Proxy, two_replicas
from tests.support.stack import free_port, running, user, wait_until


@pytest.fixture
def engine(models):
    with ScriptedEngine(models("qwen3")) as engine:
        yield engine


def ask(store, query):
    async def run():
        db = await open_database(store)
        try:
            return await db.read(query)
        finally:
            await db.close()

    return asyncio.run(run())


def port(address):
    return int(address.rpartition(":")[2])


def test_replicas_that_start_at_once_make_one_store(postgres, threads):
    for store in (postgres.database() for _ in range(3)):
        assert len(set(threads.map(ask, [store] * 12, [shared.secret] * 12))) == 1


def test_commits_are_synced_even_if_the_database_says_otherwise(postgres):
    with connect(store := postgres.database()) as db:
        db.execute(f"ALTER DATABASE {db.info.dbname} SET synchronous_commit = off")
    assert ask(store, lambda db: db.execute("SHOW synchronous_commit").fetchone()) == ("on",)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("CREATE TABLE store_format AS SELECT 99 AS version", "format version 99"),
        ("CREATE TABLE calls (a int)", "another program"),
    ],
)
def test_a_newer_or_foreign_schema_is_refused_untouched(postgres, script, cause):
    with connect(store := postgres.database()) as db:
        db.execute(f"CREATE SCHEMA compaction; {script}")
        with pytest.raises(StoreFailedError, match=cause):
            ask(store, shared.secret)
        assert db.execute("SELECT 1 FROM pg_tables WHERE schemaname = 'compaction'").rowcount == 1


def test_a_database_that_cannot_hold_every_id_is_refused(postgres):
    with pytest.raises(StoreFailedError, match="must be UTF8"):
        ask(postgres.database("ENCODING LATIN1 TEMPLATE template0"), shared.secret)


def test_a_user_needs_only_a_schema_of_its_own(postgres):
    with connect(store := postgres.database()) as db:
        db.execute(f"CREATE USER plain PASSWORD '{PASSWORD}'")
        db.execute("CREATE SCHEMA compaction AUTHORIZATION plain")
    assert len(ask(store.replace(USER, "plain"), shared.secret)) == 32


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://compaction:hunter2@{at}/postgres", "authentication failed"),
        ("postgresql://{at}/postgres?user=compaction&password=hunter2", "authentication failed"),
        ("postgresql://u:hunter2@127.0.0.1:{closed}/db", "refused"),
        ("postgresql://u:a@hunter2@{at}/db", "percent-encoded"),
        ("postgresql://u:hunter2/a@{at}/db", "percent-encoded"),
        ("postgresql://u:hunter2%zz@{at}/db", "not valid"),
        ("postgresql://u:hunter2@[::1/db", "not valid"),
        ("postgresql+psycopg://u:hunter2@{at}/db", "postgresql:// URL"),
        ("host=127.0.0.1 password=hunter2", "postgresql:// URL"),
    ],
)
def test_an_error_names_its_cause_and_not_the_password(postgres, caplog, url, cause):
    caplog.set_level("DEBUG")
    with pytest.raises(CompactionError, match=cause) as failure:
        ask(url.format(at=f"127.0.0.1:{postgres.port}", closed=free_port()), shared.secret)
    assert "hunter2" not in f"{failure.value} {failure.value.__cause__} {caplog.text}"


def test_serve_shows_no_password_when_the_store_is_away(engine):
    store = f"postgresql://u:{PASSWORD}@127.0.0.1:{free_port()}/db"
    options = ["--model", engine.model.folder, "--engine", engine.url, "--store", store]
    command = [sys.executable, "-m", "compaction", "serve", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert "Cannot open the store" in done.stderr
    assert PASSWORD not in done.stdout + done.stderr


def test_a_write_whose_answer_is_lost_is_recorded_once(engine, postgres):
    with Proxy(postgres.port) as proxy:
        store = postgres.database().replace(f":{postgres.port}/", f":{proxy.port}/")
        with running(engine.model, engine, store) as stack, Client(stack.address) as client:

            def cut(send, *arguments, **options):
                proxy.cut_at = b"INSERT 0 1\0"
                answer = send(*arguments, **options)
                assert proxy.cut_at is None
                return answer

            rollout = cut(client.start_rollout, group_id="g", group_size=1)
            reply = cut(rollout.generate, [user("U")])
            assert len(engine.log) == 1  # So the commit had gone through.
            cut(rollout.finish, 1.0)
            ((trace,),) = (group.traces for group in client.list_groups())
    assert trace.logprobs[trace.loss_mask == 1].tolist() == reply.logprobs.tolist()


def test_while_the_database_is_away_requests_are_unavailable_and_then_go_on(
    engine, postgres, threads, caplog
):
    with (
        running(engine.model, engine, postgres.database()) as stack,
        Client(stack.address) as client,
        Client(stack.address, retry_seconds=1) as impatient,
    ):
        follower = threads.submit(lambda: next(client.list_traces(follow=True)))
        rollout, slow = client.start_rollout("r"), stack.engine.held()
        call = threads.submit(rollout.generate, [user("U")])
        assert slow.started.wait(10)
        postgres.stop(crash=True)
        try:
            for send in (impatient.start_rollout, lambda: list(impatient.list_traces())):
                with pytest.raises(UnavailableError, match="The store is away"):
                    send()
        finally:
            postgres.start()
        wait_until(lambda: list(client.list_rollouts()))
        slow.hold.set()
        assert call.result().content == "Slow."
        rollout.finish()
        assert follower.result().call_count == 1
    assert PASSWORD not in caplog.text


@pytest.fixture
def doors(engine, postgres):
    """Two replicas, each behind a proxy that can be closed."""
    with two_replicas(engine, postgres.database()) as pair, ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(port(one.address))) for one in pair[:2]]
        yield sorted(proxies, key=lambda proxy: str(proxy.port))


def addresses(doors):
    return ",".join(f"127.0.0.1:{door.port}" for door in doors)


def test_rollouts_spread_over_replicas_and_each_stays_on_its_own(engine, postgres, threads):
    with (
        two_replicas(engine, postgres.database()) as (a, b, _),
        Client([a.address, b.address]) as client,
    ):
        homes = []
        for rollout in map(client.start_rollout, "abcdefgh"):
            for _ in range(3):
                slow = a.engine.held()
                call = threads.submit(rollout.generate, [user("U")])
                assert slow.started.wait(10)
                homes.append(bool(a.client._get(rollout.rollout_id).pending_call_ids))
                slow.hold.set()
                call.result()
    assert homes[::3] == homes[1::3] == homes[2::3]
    assert len(set(homes)) == 2


@pytest.mark.parametrize("gone", [0, 1])
def test_workers_and_followers_go_on_when_a_replica_goes(doors, gone):
    async def play(client, name):
        rollout = await client.start_rollout(name)
        await rollout.generate([user("U")])
        return rollout

    async def run(following):
        async with AsyncClient(addresses(doors), retry_seconds=0) as client:
            first, *rollouts = [await play(client, name) for name in "abcdefgh"]
            await first.finish()
            assert next(following).rollout_id == "a"
            doors[gone].close()
            for rollout in rollouts:
                await rollout.generate([user("V")])
                await rollout.finish()

    with Client(addresses(doors), retry_seconds=0) as client:
        asyncio.run(run(following := client.list_traces(follow=True)))
        found = [(t.rollout_id, len(t.spans)) for t in itertools.islice(following, 7)]
        assert found == [(name, 2) for name in "bcdefgh"]
        doors[1 - gone].close()
        with pytest.raises(UnavailableError):
            next(following)


def test_a_follower_that_has_moved_once_can_move_back(doors):
    with Client(addresses(doors), retry_seconds=0) as client, Client(addresses(doors)) as worker:
        following = client.list_traces(follow=True)
        for n, door in enumerate([doors[0], doors[1], doors[0]]):
            worker.start_rollout(f"before {n}").finish()
            assert next(following).rollout_id == f"before {n}"
            rollout = worker.start_rollout(f"cut {n}")
            door.cut_at = b"cut %d" % n
            rollout.finish()
            assert (next(following).rollout_id, door.cut_at) == (f"cut {n}", None)


def test_a_call_that_one_replica_failed_and_a_cut_off_one_commits_is_not_trained(
    engine, doors, threads
):
    slow = Say("LOST<|im_end|>", hold=threading.Event())
    engine.say("A<|im_end|>", slow, Say(spoil=lambda reply: b"garbage"), "B<|im_end|>")
    with Client(addresses(doors)) as client:
        rollout = client.start_rollout("d")  # Its home is the first replica.
        rollout.generate([user("U")])
        call = threads.submit(rollout.generate, [user("V")])
        assert slow.started.wait(10)
        doors[0].close()
        assert isinstance(call.exception(), EngineFailedError)
        slow.hold.set()
        wait_until(lambda: client.get_rollout("d").call_count == 2)
        rollout.generate([user("W")])

        client.resume_rollout("d").finish()
        trained = [engine.model.decode(t.token_ids[t.loss_mask == 1]) for t in client.list_traces()]
    assert "".join(trained) == "A<|im_end|>B<|im_end|>"


def test_an_agent_on_http_and_a_weight_version_carry_over_to_another_replica(engine, postgres):
    with two_replicas(engine, postgres.database(), http_port=0) as (a, b, _):
        agent = OpenAIAgent(a.client.start_rollout("r"), False)
        for version, replica in enumerate([a, b, a, b]):
            a.client.set_weight_version(version)
            agent.sdk.base_url = replica.client.resume_rollout("r").openai_base_url
            agent.tell("More.")
            agent.step()
        traces = finished(b, agent.rollout)
    assert shape(traces) == [(None, 4)]
    assert [span.weight_versions[0].version for span in traces[0].proto.trace.spans] == list("0123")


def test_after_the_database_loses_commits_no_replica_goes_on_from_what_it_lost(
    engine, postgres, threads
):
    """As after a restore, or a failover to a standby that was behind."""
    with two_replicas(engine, postgres.database()) as (a, b, store), Client(a.address) as client:
        kept, waiting = map(client.start_rollout, ["kept", "waiting"])
        backup = postgres.dump(store)
        engine.say("LOST<|im_end|>", "LOST<|im_end|>", "LOST<|im_end|>")
        for rollout in (kept, waiting, client.start_rollout("lost", sampling={"max_tokens": 7})):
            rollout.generate([user("U")])
        slow = a.engine.held()
        call = threads.submit(waiting.generate, [user("V")])
        assert slow.started.wait(10)

        postgres.restore(store, backup)
        with pytest.raises(NotFoundError, match="no call 'c1'"):
            kept.generate([user("V")])
        for name in ("kept", "waiting"):
            b.client.resume_rollout(name).generate([user("U")], call_id="c1")
        slow.hold.set()
        call.result()
        assert "LOST" not in engine.prompt()
        kept.generate([user("V")])
        assert "LOST" not in engine.prompt()
        client.start_rollout("new", sampling={"max_tokens": 9}).generate([user("U")])
        assert engine.log[-1].settings["max_tokens"] == 9
