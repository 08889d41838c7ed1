"""Routed experts. The scripted engine's rows depend on each token and its position."""

import random

import numpy as np
import pytest

from compaction import EngineFailedError
from tests.support.engine import Say, ScriptedEngine, routing
from tests.support.stack import running, user

SHAPE = (3, 2)
ASKED = {"routed_experts": True}


@pytest.fixture(scope="module", params=["token_id", "completions"])
def moe(request, models, tmp_path_factory):
    model, store = models("qwen3"), tmp_path_factory.mktemp("store") / "a.db"
    with (
        ScriptedEngine(model, experts=SHAPE, shape=request.param) as engine,
        running(model, engine, store) as stack,
    ):
        yield stack


def aligned_traces(stack, rollout):
    rollout.finish(reward=1.0)
    traces = stack.traces(rollout)
    for trace in traces:
        np.testing.assert_array_equal(trace.routed_experts, routing(trace.token_ids[:-1], *SHAPE))
    return traces


def test_rows_stay_aligned_through_appends_aborts_boundaries_branches_and_summaries(moe):
    rng = random.Random(0)
    pieces = [Say("Go on", aborted=True), Say(" x", aborted=True), Say("Fine.<|im_end|>")]
    moe.engine.otherwise = lambda _: rng.choice([*pieces, pieces[-1]])
    traces = []
    for step in ({"drop_turns": {"keep": 1}}, {"summarize": {"keep": 1, "max_tokens": 200}}):
        strategy = {"trigger": {"every_calls": 3}, "steps": [step]}
        rollout = moe.client.start_rollout(sampling=ASKED, strategy=strategy)
        replies = [rollout.generate([user(f"U{turn}")]) for turn in range(8)]
        rollout.branch(replies[0]).generate([user("Another way")])
        rollout.branch(replies[2]).generate([user("A second pass from here")])
        rollout.generate([user("Be brief")], max_tokens=1)
        rollout.generate()
        rollout.generate([user("Anew")], replace_history=True)
        rollout.conversation("helper").generate([user("Help")])
        traces += aligned_traces(moe, rollout)
    moe.engine.otherwise = lambda _: Say()

    kinds = {trace.boundary and trace.boundary.kind for trace in traces}
    assert kinds == {None, "compaction", "branch", "rewrite"}
    assert "summary" in {span.purpose for trace in traces for span in trace.spans}


def test_only_new_rows_are_asked_for(moe):
    moe.engine.say("A<|im_end|>", Say([10, 11], aborted=True), "<|im_end|>")
    rollout = moe.client.start_rollout(sampling=ASKED)
    rollout.generate(token_ids=[7] * 100)
    rollout.generate(token_ids=[8] * 5)
    aligned_traces(moe, rollout)
    starts = [logged.settings["routed_experts_prompt_start"] for logged in moe.engine.log[-3:]]
    assert starts == [0, 101, 108]


def test_an_abort_before_any_token_and_a_stop_string_across_one_keep_the_alignment(moe):
    spell = moe.model.spell
    # vLLM sends rows with tokens only, so an abort before the first brings none.
    empty = Say([], aborted=True, spoil=lambda r: r["choices"][0].update(routed_experts=None))
    moe.engine.say(empty, Say(spell("ST"), aborted=True), spell("OP and on"))
    rollout = moe.client.start_rollout(sampling=ASKED | {"stop": ["STOP"]})
    assert rollout.generate([user("U")]).text == "STOP"
    rollout.generate([user("V")])
    assert len(aligned_traces(moe, rollout)) == 1


def test_an_engine_that_always_sends_every_row_is_aligned_too(moe):
    def every_row(reply):
        logged = moe.engine.log[-1]
        logged.settings["routed_experts_prompt_start"] = 0
        return moe.engine._reply(logged)

    moe.engine.say(Say(), Say(spoil=every_row))
    rollout = moe.client.start_rollout(sampling=ASKED)
    rollout.generate([user("U")])
    rollout.generate([user("V")])
    assert len(aligned_traces(moe, rollout)) == 1


def one_row_short(engine):
    def spoil(_):
        engine.log[-1].settings["routed_experts_prompt_start"] += 1
        return engine._reply(engine.log[-1])

    return spoil


@pytest.mark.parametrize("fault", ["returned none", "not valid", "rows of integers"])
def test_rows_that_are_missing_or_wrong_fail_the_call(moe, fault):
    def sending(rows):
        return lambda reply: reply["choices"][0].update(routed_experts=rows)

    spoil = {"returned none": sending(None), "not valid": sending("AAAA")}
    moe.engine.say(Say(spoil=spoil.get(fault) or one_row_short(moe.engine)))
    rollout = moe.client.start_rollout(sampling=ASKED)
    with pytest.raises(EngineFailedError, match=fault):
        rollout.generate([user("U")])
    assert moe.client.get_rollout(rollout.rollout_id).call_count == 0


def test_none_are_stored_unless_asked_for(moe):
    rollout = moe.client.start_rollout()
    rollout.generate([user("U")])
    assert moe.client.get_traces(rollout.rollout_id)[0].routed_experts is None
