"""A pool of engines: staying, spreading, failing over, joining and leaving."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from compaction import EngineFailedError, InvalidRequestError, UnavailableError
from tests.support.engine import Say, ScriptedEngine
from tests.support.models import SMOL3
from tests.support.stack import free_port, running, user, wait_until

# An engine may then be silent for a second.
IMPATIENT = {"limits": {"generation_seconds": 48}}


@pytest.fixture
def pool(models, tmp_path):
    with ExitStack() as stack:

        def pool(count=2, **settings):
            model = models("qwen3")
            engines = [stack.enter_context(ScriptedEngine(model)) for _ in range(count)]
            urls = [engine.url for engine in engines]
            served = running(model, engines[0], tmp_path / "a.db", engines=urls, **settings)
            return stack.enter_context(served).client, engines

        yield pool


def served_by(engines, rollout):
    before = [len(engine.log) for engine in engines]
    rollout.generate([user("U")])
    (engine,) = (e for e, count in zip(engines, before, strict=True) if len(e.log) > count)
    return engine


def at_home(client, engines):
    """A rollout, the engine that it stays on, and the other."""
    rollout = client.start_rollout()
    home = served_by(engines, rollout)
    return rollout, home, engines[1 - engines.index(home)]


def test_a_group_stays_on_one_engine_and_groups_spread(pool):
    client, engines = pool()
    homes = []
    for group in range(20):
        members = [client.start_rollout(group_id=f"g{group}", group_size=2) for _ in range(2)]
        homes.append({served_by(engines, rollout) for rollout in members * 2})
    assert {len(home) for home in homes} == {1}
    assert set.union(*homes) == set(engines)


def test_a_rollout_stays_where_it_is_when_an_engine_joins(pool):
    client, engines = pool(1)
    rollouts = [client.start_rollout() for _ in range(20)]
    assert {served_by(engines, rollout) for rollout in rollouts} == {*engines}
    with ScriptedEngine(engines[0].model) as new:
        client.add_engines(new.url)
        assert {served_by([*engines, new], rollout) for rollout in rollouts} == {*engines}
        assert new in {served_by([*engines, new], client.start_rollout()) for _ in range(20)}


def test_one_large_group_spills_over_instead_of_piling_up(pool):
    client, engines = pool(4)
    hold, started = threading.Event(), []
    for engine in engines:
        engine.otherwise = lambda _, engine=engine: started.append(engine) or Say(hold=hold)
    with ThreadPoolExecutor(80) as threads:
        for _ in range(80):
            threads.submit(client.start_rollout(group_id="g", group_size=80).generate, [user("U")])
        wait_until(lambda: len(started) == 80)
        hold.set()
    assert 16 < max(map(started.count, engines)) <= 1.25 * 80 / 4 + 16


@pytest.mark.parametrize(
    "fault", [Say(status=500), Say(status=503), Say(spoil=lambda _: b"garbage"), "gone"]
)
def test_a_call_fails_over_and_its_rollout_then_stays(pool, monkeypatch, fault):
    monkeypatch.setattr("compaction.engines.member._SHUNNED_SECONDS", 0)
    client, engines = pool()
    rollout, home, other = at_home(client, engines)
    home.close() if fault == "gone" else home.say(fault)
    reply = rollout.generate([user("U")])

    assert reply.logprobs.tolist() == other.log[0].logprobs
    assert served_by(engines, rollout) is other
    assert client.get_rollout(rollout.rollout_id).call_count == 3


def test_an_aborted_generation_goes_on_at_another_engine(pool):
    client, engines = pool()
    rollout, home, other = at_home(client, engines)
    home.say(Say("One", aborted=True, spoil=lambda _: setattr(home, "paused", "refuse")))
    other.say(" two<|im_end|>")
    assert rollout.generate([user("U")]).content == "One two"


def test_when_all_fail_the_call_does_unless_one_is_only_paused(pool):
    client, engines = pool()
    rollout, home, other = at_home(client, engines)
    other.otherwise = lambda _: Say(status=500)
    home.say(Say(status=500))
    with pytest.raises(EngineFailedError):
        rollout.generate([user("U")])
    home.say(Say(status=503))
    assert served_by(engines, rollout) is home


def test_one_rollouts_bad_request_moves_no_other(pool):
    client, engines = pool()
    rollout, home, other = at_home(client, engines)
    other.loras.add("tuned")
    for _ in range(12):
        assert served_by(engines, client.start_rollout(lora="tuned")) is other
    assert served_by(engines, rollout) is home


def test_calls_leave_an_engine_that_hangs_and_return_when_it_works(pool):
    client, engines = pool(**IMPATIENT)
    rollout, home, other = at_home(client, engines)
    home.paused = "hang"
    assert served_by(engines, rollout) is other
    assert {served_by(engines, client.start_rollout()) for _ in range(10)} == {other}
    home.paused = None
    wait_until(lambda: served_by(engines, client.start_rollout()) is home)


@pytest.mark.parametrize("cause", ["a long generation", "a pause of all engines"])
def test_silence_is_not_mistaken_for_a_hang(pool, threads, cause):
    client, engines = pool(**IMPATIENT)
    rollout, home, other = at_home(client, engines)
    long = home.say(Say(hold=threading.Event()))
    served = threads.submit(served_by, engines, rollout)
    assert long.started.wait(30)
    home.paused = other.paused = "hang" if "pause" in cause else None
    assert not long.hung_up.wait(3)
    home.paused = other.paused = None
    long.hold.set()
    assert served.result() is home


def test_a_removed_engine_finishes_its_generations_and_gets_no_more(pool, threads):
    client, engines = pool()
    rollout, home, other = at_home(client, engines)
    held = home.say(Say(hold=threading.Event()))
    served = threads.submit(served_by, engines, rollout)
    assert held.started.wait(30)
    client.remove_engines(home.url)
    held.hold.set()

    assert (served.result(), served_by(engines, rollout)) == (home, other)
    client.remove_engines([home.url, other.url])
    with pytest.raises(UnavailableError, match="no engine"):
        rollout.generate([user("U")])


def test_an_engine_that_would_not_do_is_refused_and_nothing_changes(pool, models):
    client, (engine,) = pool(1)
    with (
        ScriptedEngine(engine.model) as good,
        ScriptedEngine(engine.model, window=1024) as small,
        ScriptedEngine(models("nemotron_3_nano", SMOL3)) as foreign,
    ):
        causes = {small.url: "window is 1024", foreign.url: "tokenizer", "vllm": "a URL such as"}
        for url, cause in (causes | {f"http://127.0.0.1:{free_port()}": "is away"}).items():
            with pytest.raises(InvalidRequestError, match=cause):
                client.add_engines([good.url, url])
    assert client.list_engines() == [f"{engine.url}/"]


def test_added_engines_outlive_a_restart_and_are_listed_without_passwords(models, tmp_path):
    model = models("qwen3")
    with ScriptedEngine(model) as own, ScriptedEngine(model) as added:
        with running(model, own, tmp_path / "a.db") as stack:
            stack.client.add_engines(added.url.replace("//", "//me:secret@"))
            stack.client.remove_engines(own.url)
        with running(model, own, tmp_path / "a.db") as stack:
            assert stack.client.list_engines() == [f"{own.url}/", f"{added.url}/"]
            stack.client.remove_engines(own.url)
            assert served_by([own, added], stack.client.start_rollout()) is added
            stack.client.remove_engines(added.url)
            assert stack.client.list_engines() == []
