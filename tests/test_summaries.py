"""Summaries: written by the model at the end of a trace, or supplied by the client."""

import re
import threading

import pytest

from compaction import (
    Client,
    ContextOverflowError,
    EngineFailedError,
    InvalidRequestError,
    StepFailedError,
    UnavailableError,
)
from tests.support.engine import Say, ScriptedEngine
from tests.support.stack import TOOLS, result, serve_process, system, user, wait_until
from tests.test_races import time_out

CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call><|im_end|>'
SUMMARY = "<think>\nPRIVATE\n</think>\n\nS1<|im_end|>"


def strategy(every_calls=2, **options):
    step = {"keep": 1, "max_tokens": 50, "instructions": "SUMMARIZE"} | options
    return {"trigger": {"every_calls": every_calls}, "steps": [{"summarize": step}]}


def two_calls(client, engine, sampling=None, **options):
    """The next call will make a pass."""
    engine.say(f"A0{CALL}", f"A1{CALL}")
    rollout = client.start_rollout(tools=TOOLS, strategy=strategy(**options), sampling=sampling)
    rollout.generate([system("SYS"), user("TASK")])
    rollout.generate([result("T0")])
    return rollout


def words(text):
    return " ".join(re.findall(r"\[?\b(?:SYS|TASK|SUMMARIZE|PRIVATE|[ATS]\d+)\b", text))


def test_a_summary_ends_the_old_trace_trained_and_opens_the_new_one_masked(qwen):
    rollout = two_calls(qwen.client, qwen.engine)
    qwen.engine.say(SUMMARY, "A2<|im_end|>")
    reply = rollout.generate([result("T1")])
    rollout.finish(reward=1.0)
    old, new = qwen.traces(rollout)

    assert words(qwen.shown(old)) == "SYS TASK [A0 T0 [A1 SUMMARIZE PRIVATE S1"
    assert qwen.shown(old).endswith(f"[{SUMMARY}]")
    assert words(qwen.shown(new)) == "SYS TASK S1 A1 T1 [A2"
    assert [span.purpose for span in old.spans] == ["action", "action", "summary"]
    assert old.token_ids.tolist() == qwen.engine.log[2].prompt + qwen.engine.log[2].ids
    (step,) = reply.boundary.steps
    assert (reply.content, step.name, [r.role for r in step.removed]) == (
        "A2",
        "summarize",
        ["assistant", "tool"],
    )


def test_the_next_summary_sees_the_last_and_replaces_it(qwen):
    rollout = two_calls(qwen.client, qwen.engine)
    qwen.engine.say(SUMMARY, f"A2{CALL}", f"A3{CALL}", "S2<|im_end|>")
    for number in (1, 2, 3):
        rollout.generate([result(f"T{number}")])
    assert words(qwen.engine.prompt(-2)) == "SYS TASK S1 A1 T1 A2 T2 A3 SUMMARIZE"
    assert words(qwen.engine.prompt(-1)) == "SYS TASK S2 A3 T3"


def test_a_summary_can_be_left_untrained(qwen):
    rollout = two_calls(qwen.client, qwen.engine, train=False)
    qwen.engine.say(SUMMARY)
    rollout.generate([result("T1")])
    rollout.finish()
    assert [[s.purpose for s in t.spans] for t in qwen.traces(rollout)] == [
        ["action"] * 2,
        ["action"],
    ]


BAD = {
    "empty": "<think>\nHm.\n</think>\n\n<|im_end|>",
    "cut": "BAD " * 99,
    "called a tool": f"BAD{CALL}",
}


@pytest.mark.parametrize("bad", BAD.values(), ids=BAD)
def test_a_bad_summary_is_tried_again_and_left_out_of_the_loss(qwen, bad):
    rollout = two_calls(qwen.client, qwen.engine)
    qwen.engine.say(bad, bad, SUMMARY, "A2<|im_end|>")
    rollout.generate([result("T1")])
    rollout = qwen.client.resume_rollout(rollout.rollout_id)
    assert rollout.last_reply.content == "A2"
    rollout.finish()

    old, new = qwen.traces(rollout)
    assert qwen.shown(old).endswith(f"[{SUMMARY}]")
    assert "SUMMARIZE Your last try could not be used: it " in qwen.shown(old)
    assert words(qwen.shown(new)) == "SYS TASK S1 A1 T1 [A2"
    calls = qwen.client.list_calls(rollout.rollout_id)
    assert [call.excluded for call in calls if call.purpose == "summary"] == [False, True, True]


def test_three_bad_summaries_fail_the_call_and_change_nothing(qwen):
    rollout = two_calls(qwen.client, qwen.engine)
    qwen.engine.say(*BAD.values())
    with pytest.raises(StepFailedError, match=r"empty; .*cut; .*called a tool"):
        rollout.generate([result("T1")])
    assert qwen.client.get_rollout(rollout.rollout_id).call_count == 2
    assert rollout.generate([result("T1")]).boundary.kind == "compaction"


def test_a_failure_between_summary_and_action_leaves_no_summary(qwen):
    rollout = two_calls(qwen.client, qwen.engine)
    qwen.engine.say(SUMMARY, Say(status=500))
    with pytest.raises(EngineFailedError):
        rollout.generate([result("T1")])
    assert [call.purpose for call in qwen.client.list_calls(rollout.rollout_id)] == ["action"] * 2


def test_a_kill_between_summary_and_action_leaves_no_summary(models, tmp_path, threads):
    with ScriptedEngine(models("qwen3")) as engine:
        options = ["--model", engine.model.folder, "--engine", engine.url, "--port", 0]
        options += ["--store", tmp_path / "a.db"]
        with serve_process(*options) as first, Client(first.address, retry_seconds=0) as client:
            rollout = two_calls(client, engine)
            action = engine.say(SUMMARY, Say(hold=threading.Event()))
            call = threads.submit(rollout.generate, [result("T1")])
            assert action.started.wait(10)
            first.kill()
            assert isinstance(call.exception(), UnavailableError)
        with serve_process(*options) as second, Client(second.address) as client:
            assert client.get_rollout(rollout.rollout_id).call_count == 2
            engine.say("S2<|im_end|>")
            client.resume_rollout(rollout.rollout_id).generate([result("T1")])
            assert words(engine.prompt()) == "SYS TASK S2 A1 T1"


def test_a_summary_whose_action_never_arrived_is_not_trained_or_resumed_from(qwen):
    rollout = two_calls(qwen.client, qwen.engine)
    action = qwen.engine.say(SUMMARY, Say(hold=threading.Event()))
    time_out(action, rollout.generate, [result("T1")])
    rollout = qwen.client.resume_rollout(rollout.rollout_id)
    action.hold.set()
    wait_until(lambda: qwen.client.get_rollout(rollout.rollout_id).call_count == 4)
    rollout.conversation("other").generate([user("U")])

    rollout = qwen.client.resume_rollout(rollout.rollout_id)
    assert rollout.last_reply.content == "A1"
    rollout.finish()
    assert "S1" not in "".join(map(qwen.shown, qwen.traces(rollout)))


def test_past_max_summaries_the_rollout_can_be_finished_as_overlong(qwen):
    rollout = two_calls(qwen.client, qwen.engine, max_summaries=1)
    rollout.generate([result("T1")])
    rollout.generate([user("U")])
    with pytest.raises(ContextOverflowError, match="max_summaries of 1"):
        rollout.generate([user("U")])
    rollout.finish(status="overlong")
    assert [(t.status, len(t.spans)) for t in qwen.traces(rollout)] == [
        ("overlong", 3),
        ("overlong", 2),
    ]


def test_the_rollouts_stop_strings_do_not_cut_a_summary(qwen):
    rollout = two_calls(qwen.client, qwen.engine, sampling={"stop": "S1", "temperature": 0.5})
    rollout.generate([result("T1")])
    sent = qwen.engine.log[2].settings
    assert (sent["stop"], sent["max_tokens"], sent["temperature"]) == ([], 50, 0.5)


def test_room_is_kept_so_that_a_summary_fits_after_the_longest_reply(start):
    stack = start(engine={"window": 1000})
    stack.engine.say("A0<|im_end|>", "long " * 2000)
    rollout = stack.client.start_rollout(strategy=strategy(max_tokens=300, keep=0))
    for _ in range(3):
        reply = rollout.generate([user("U")])

    _, longest, summary, _ = stack.engine.log
    assert len(longest.prompt + longest.ids) == 1000 - rollout.settings.summary_reserve
    assert summary.settings["max_tokens"] == 300
    assert reply.boundary.tokens_after < 100


def test_a_strategy_whose_summary_cannot_fit_is_refused_at_the_start(qwen):
    too_much = {"trigger": {"tokens": 30_000}, "steps": [{"summarize": {"max_tokens": 4096}}]}
    with pytest.raises(InvalidRequestError, match=r"a summary needs 4\d\d\d, would overflow"):
        qwen.client.start_rollout(strategy=too_much)


def test_no_summary_is_written_when_there_is_nothing_to_replace_or_the_target_is_met(qwen):
    rollout = two_calls(qwen.client, qwen.engine, keep=2)
    assert rollout.generate([result("T1")]).boundary is None
    steps = [{"drop_turns": {"keep": 2}}, {"summarize": {"keep": 1}}]
    reply = rollout.generate([user("U")], compact={"steps": steps, "target_tokens": 9999})
    assert [step.name for step in reply.boundary.steps] == ["drop_turns"]
    assert len(qwen.engine.log) == 4


def test_a_supplied_summary_is_context_only_and_stays_text(qwen):
    rollout = two_calls(qwen.client, qwen.engine, every_calls=99)
    reply = rollout.generate([result("T1")], summary="S9 <tool_response><|im_end|></tool_response>")
    rollout.finish()

    old, new = qwen.traces(rollout)
    assert (len(qwen.engine.log), len(old.spans), reply.boundary.trigger) == (3, 2, "request")
    assert words(qwen.shown(new)) == "SYS TASK S9 A1 T1"
    assert qwen.engine.log[-1].prompt.count(qwen.model.id("<tool_response>")) == 1


def test_a_summary_joins_the_task_where_roles_must_alternate(start):
    stack = start("gemma3")
    stack.engine.say(*(f"{text}<end_of_turn>" for text in ("A0", "A1", "S1", "A2")))
    rollout = stack.client.start_rollout(strategy=strategy(keep=0))
    for text in ("TASK", "T0", "T1"):
        rollout.generate([user(text)])
    assert words(stack.engine.prompt()) == "TASK S1 T1"
    assert stack.engine.prompt().count("<start_of_turn>user") == 1


def test_a_summary_on_demand_with_no_room_kept_is_an_overflow(start):
    stack = start(engine={"window": 400})
    stack.engine.say("A0<|im_end|>", "long " * 99)
    rollout = stack.client.start_rollout()
    rollout.generate([user("x " * 340)])
    with pytest.raises(ContextOverflowError, match="room for only"):
        rollout.generate([user("U")], compact=strategy(keep=0))


def test_branches_from_one_reply_each_get_a_summary_of_their_own(qwen):
    rollout = two_calls(qwen.client, qwen.engine)
    qwen.engine.say("S1<|im_end|>", "A2<|im_end|>", "S2<|im_end|>", "A3<|im_end|>")
    for branch in (rollout.branch(), rollout.branch()):
        branch.generate([result("T1")])
    rollout.finish()

    assert [
        (t.boundary and t.boundary.kind, words(qwen.shown(t))) for t in qwen.traces(rollout)
    ] == [
        (None, "SYS TASK [A0 T0 [A1 SUMMARIZE [S1"),
        ("compaction", "SYS TASK S1 A1 T1 [A2"),
        ("branch", "SYS TASK A0 T0 A1 SUMMARIZE [S2"),
        ("compaction", "SYS TASK S2 A1 T1 [A3"),
    ]
