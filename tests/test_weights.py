"""Weight updates while rollouts run."""

import asyncio
import threading

import pytest

from compaction import (
    AsyncClient,
    EngineFailedError,
    InvalidRequestError,
    LimitExceededError,
    UnavailableError,
)
from tests.support.engine import Say, ScriptedEngine
from tests.support.stack import running, user, wait_until

SILENT = {"shape": "token"}  # As vLLM 0.24 and 0.29, it reports no version.


def versions(stack, rollout):
    (trace,) = stack.client.get_traces(rollout.rollout_id)
    return [[(v.version, v.start, v.end) for v in span.weight_versions] for span in trace.spans]


def aborted(engine, what, **then):
    """Is aborted after `what`, and leaves the engine with the attributes of `then`."""
    return Say(what, aborted=True, spoil=lambda _: vars(engine).update(then))


def play(client, run=None, group_id=None, group_size=None):
    rollout = client.start_rollout(run=run, group_id=group_id, group_size=group_size)
    rollout.generate([user("U")])
    rollout.finish(reward=1.0)
    return rollout


def test_an_aborted_generation_is_one_call_with_a_span_for_each_version(start):
    stack = start()
    engine = stack.engine
    engine.say(aborted(engine, [10, 11], version="1"), aborted(engine, [12]))
    engine.say(aborted(engine, [13], version="2"), [14, 15, 16, 17])
    rollout = stack.client.start_rollout(sampling={"max_tokens": 6, "seed": 0})
    reply = rollout.generate([user("U")])

    assert (reply.token_ids.tolist(), reply.finish_reason) == ([10, 11, 12, 13, 14, 15], "length")
    assert reply.logprobs.tolist() == [n for logged in engine.log for n in logged.logprobs]
    assert engine.log[-1].prompt == [*engine.log[0].prompt, 10, 11, 12, 13]
    assert versions(stack, rollout) == [[("default", 0, 2), ("1", 2, 4), ("2", 4, 6)]]
    assert [logged.settings["max_tokens"] for logged in engine.log] == [6, 4, 3, 2]
    assert len({logged.settings["seed"] for logged in engine.log}) == 4
    assert len({logged.salt for logged in engine.log}) == 3


def test_an_abort_at_the_very_end_of_a_reply_samples_nothing_more(qwen):
    qwen.engine.say(Say("Done<|im_end|>", aborted=True), Say([10, 11], aborted=True))
    rollout = qwen.client.start_rollout()
    assert rollout.generate([user("U")]).finish_reason == "stop"
    assert rollout.generate([user("U")], max_tokens=2).finish_reason == "length"
    assert len(qwen.engine.log) == 2


def test_a_stop_string_that_an_abort_splits_still_stops_the_reply(qwen):
    qwen.engine.say(Say(qwen.model.spell("a ST"), aborted=True), qwen.model.spell("OP and on"))
    reply = qwen.client.start_rollout(sampling={"stop": ["STOP"]}).generate([user("U")])
    assert (reply.text, reply.finish_reason, len(reply.logprobs)) == ("a STOP", "stop", 6)


def test_a_penalty_that_counts_the_replys_tokens_makes_an_aborted_reply_start_again(qwen):
    qwen.engine.say(Say("Lost", aborted=True), "Kept<|im_end|>")
    reply = qwen.client.start_rollout(sampling={"presence_penalty": 1}).generate([user("U")])
    assert reply.content == "Kept"


def test_a_part_sampled_reply_outlives_the_engine_going_away(qwen):
    qwen.engine.say(Say("One", aborted=True), Say(status=502), " two<|im_end|>")
    assert qwen.client.start_rollout().generate([user("U")]).content == "One two"


@pytest.mark.parametrize("how", ["hang", "refuse"])
def test_a_version_that_the_trainer_sets_during_a_pause_names_what_follows(start, threads, how):
    stack = start(engine=SILENT)
    engine = stack.engine
    stack.client.set_weight_version(1)
    engine.say(aborted(engine, [10, 11], paused=how), "<|im_end|>")
    rollout = stack.client.start_rollout()
    reply = threads.submit(rollout.generate, [user("U")])
    wait_until(lambda: engine.waiting if how == "hang" else engine.paused)
    stack.client.set_weight_version(2)
    engine.paused = None
    reply.result()

    assert versions(stack, rollout) == [[("1", 0, 2), ("2", 2, 3)]]
    assert engine.log[0].salt != engine.log[1].salt


def test_rollouts_start_while_the_engine_is_paused(start):
    stack = start()
    stack.engine.say(Say(status=502))
    with pytest.raises(UnavailableError):  # Now what is known of the engine is in doubt.
        play(stack.client)
    stack.engine.paused = "hang"
    stack.client.start_rollout(sampling={"temperature": 0.7})
    assert not stack.engine.waiting


def test_a_pause_that_never_ends_meets_the_limit_on_a_generation(start):
    stack = start(limits={"generation_seconds": 0.3})
    stack.engine.paused = "hang"
    with pytest.raises(LimitExceededError, match="generation_seconds"):
        play(stack.client)


def test_no_generation_starts_during_an_update_even_after_a_restart(models, tmp_path, threads):
    with ScriptedEngine(model := models("qwen3"), **SILENT) as engine:
        with (
            running(model, engine, tmp_path / "a.db") as stack,
            pytest.raises(ZeroDivisionError),
            stack.client.updating_weights(1),
        ):
            raise ZeroDivisionError
        with running(model, engine, tmp_path / "a.db") as stack:
            rollout = threads.submit(play, stack.client)
            with pytest.raises(TimeoutError):
                rollout.result(0.3)
            with stack.client.updating_weights("step-2"):
                assert not engine.log
            assert versions(stack, rollout.result()) == [[("step-2", 0, 3)]]


def test_a_call_that_fails_over_during_an_update_waits_for_its_end(start, threads):
    stack = start(engine=SILENT)
    failing = stack.engine.say(Say(status=500, hold=threading.Event()))
    rollout = threads.submit(play, stack.client)
    assert failing.started.wait(30)
    with ScriptedEngine(stack.model, **SILENT) as other:
        stack.client.add_engines(other.url)
        with stack.client.updating_weights(5):
            failing.hold.set()
            with pytest.raises(TimeoutError):
                rollout.result(0.3)
        assert versions(stack, rollout.result()) == [[("5", 0, 3)]]


def test_the_engines_own_name_wins_and_shows_a_restart_that_lost_the_weights(start):
    stack = start()
    stack.client.set_weight_version(4)
    rollout = stack.client.start_rollout()
    for stack.engine.version in ("default", "5", "default"):
        rollout.generate([user("U")])
    assert [span[0][0] for span in versions(stack, rollout)] == ["4", "5", "default"]


def test_nothing_recorded_was_sampled_from_a_cache_that_other_weights_filled(start):
    stack = start()
    engine, rollout, kept = stack.engine, stack.client.start_rollout(), []
    for engine.version in ("1", "1", "2", "2", "1"):
        reply = rollout.generate([user("U")])
        assert reply.logprobs.tolist() == engine.log[-1].logprobs
        kept.append(engine.log[-1].salt)
    assert [kept.index(salt) for salt in kept] == [0, 0, 2, 2, 4]
    assert all(kept)


def test_the_user_can_choose_to_reuse_the_cache(start):
    stack = start(reuse_prefix_cache=True)
    for stack.engine.version in ("1", "2"):
        stack.client.set_weight_version(stack.engine.version)
        play(stack.client)
    assert [logged.salt for logged in stack.engine.log] == [None, None]


def test_a_reader_passes_over_a_whole_group_for_one_stale_token(start):
    stack = start()
    client, engine = stack.client, stack.engine
    engine.say(aborted(engine, [10], version="step-9"), "<|im_end|>")
    for group_id in ("stale", "stale", "fresh", "fresh"):
        play(client, group_id=group_id, group_size=2)

    def read(least):
        return [(g.group_id, g.oldest_version) for g in client.list_groups(min_version=least)]

    assert read(None) == read(0) == [("stale", 0), ("fresh", 9)]
    assert read(1) == read(lambda: 9) == [("fresh", 9)]
    assert read(10) == []
    assert [trace.oldest_version for trace in client.list_traces()] == [0, 9, 9, 9]


def test_staleness_is_not_guessed_for_tokens_with_no_version(start):
    stack = start(engine=SILENT)
    said = Say([10], aborted=True, hold=threading.Event())
    stack.engine.say(said, "<|im_end|>")
    worker = threading.Thread(target=play, args=[stack.client])
    worker.start()
    assert said.started.wait(30)
    stack.client.set_weight_version(3)
    said.hold.set()
    worker.join()

    assert [trace.oldest_version for trace in stack.client.list_traces()] == [None]
    with pytest.raises(InvalidRequestError, match="set_weight_version"):
        list(stack.client.list_groups(min_version=0))


def test_each_rollout_samples_from_its_own_adapter_in_summaries_too(qwen):
    qwen.engine.loras.add("tuned")
    summarizing = {"trigger": {"every_calls": 1}, "steps": [{"summarize": {"keep": 0}}]}
    tuned = qwen.client.start_rollout(lora="tuned", strategy=summarizing)
    tuned.generate([user("U")])
    play(qwen.client)
    qwen.client.resume_rollout(tuned.rollout_id).generate([user("V")])

    assert [logged.model for logged in qwen.engine.log] == ["tuned", "scripted", "tuned", "tuned"]
    with pytest.raises(EngineFailedError, match="`other` does not exist"):
        qwen.client.start_rollout(lora="other").generate([user("U")])


def test_a_restored_trainer_reads_nothing_that_its_lost_weights_sampled(start, threads):
    """The recipe of docs/weights.md. Version 6 comes twice, so min_version could not tell."""
    stack = start(engine=SILENT)
    client, engine = stack.client, stack.engine
    client.set_weight_version(6)
    play(client, "try-1")
    held = engine.say(Say(hold=threading.Event()))
    late = threads.submit(play, client, "try-1")
    assert held.started.wait(30)

    client.set_weight_version(5)
    wanted = [play(client, "try-2")]
    held.hold.set()
    late.result()
    client.set_weight_version(6)
    wanted.append(play(client, "try-2"))

    read = [trace for group in client.list_groups("try-2") for trace in group.traces]
    assert [t.rollout_id for t in read] == [rollout.rollout_id for rollout in wanted]
    assert [t.oldest_version for t in read] == [5, 6]
    assert engine.log[-1].salt != engine.log[0].salt


def test_a_bad_version_is_refused_and_nothing_waits(qwen):
    with pytest.raises(InvalidRequestError, match="integer"), qwen.client.updating_weights(1.5):
        pass
    with pytest.raises(LimitExceededError, match="id_bytes"):
        qwen.client.set_weight_version("v" * 513)
    qwen.client.start_rollout().generate([user("U")], timeout=10)


def test_the_async_client_does_the_same(start):
    stack = start(engine=SILENT)

    async def train():
        async with AsyncClient(stack.address) as client:
            await client.set_weight_version(1)
            await asyncio.to_thread(play, stack.client)
            async with client.updating_weights(2):
                await client.remove_engines(stack.engine.url)
                assert await client.list_engines() == []
                await client.add_engines([stack.engine.url])
            await asyncio.to_thread(play, stack.client)
            return [group.oldest_version async for group in client.list_groups(min_version=2)]

    assert asyncio.run(train()) == [2]
