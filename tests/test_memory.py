"""The collector goes by counts and not by bytes, so nothing large may be left to it."""

import gc

import pytest

from compaction import EngineFailedError, RolloutFinishedError
from compaction import v1 as pb
from compaction.core.tokens import Prompt
from tests.support.engine import Say, ScriptedEngine
from tests.support.stack import running, user, wait_until


@pytest.fixture
def prompts_in_cycles():
    def count():
        gc.collect()
        return sum(type(held) is Prompt for held in gc.get_referents(*gc.garbage))

    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    yield count
    gc.set_debug(0)
    gc.garbage.clear()


def test_a_failed_call_lets_go_of_its_prompt(qwen, prompts_in_cycles):
    for _ in range(3):
        qwen.engine.say(Say(status=500))
        with pytest.raises(EngineFailedError):
            qwen.client.start_rollout().generate([user("U")])
    assert prompts_in_cycles() == 0


def test_a_cancelled_call_lets_go_of_its_prompt(qwen, threads, prompts_in_cycles):
    for _ in range(3):
        slow, rollout = qwen.engine.held(), qwen.client.start_rollout()
        call = threads.submit(rollout.generate, [user("U")])
        assert slow.started.wait(10)
        rollout.finish(status="failed")
        assert isinstance(call.exception(), RolloutFinishedError)
    assert prompts_in_cycles() == 0


def test_so_does_one_that_fails_after_its_client_has_left(qwen, prompts_in_cycles):
    def pending(name):
        return qwen.stub.GetRollout(pb.GetRolloutRequest(rollout_id=name)).pending_call_ids

    def abandon():
        slow, name = qwen.engine.held(), qwen.client.start_rollout().rollout_id
        slow.status = 500
        asked = pb.CompactAndGenerateRequest(rollout_id=name, call_id="c", messages=[user("U")])
        call = qwen.stub.CompactAndGenerate.future(asked)
        assert slow.started.wait(10)
        call.cancel()
        assert pending(name)
        slow.hold.set()
        wait_until(lambda: not pending(name))

    for _ in range(3):
        abandon()
    assert prompts_in_cycles() == 0


def test_so_does_one_that_a_second_engine_answers(models, tmp_path, prompts_in_cycles):
    model = models("qwen3")
    with (
        ScriptedEngine(model) as one,
        ScriptedEngine(model) as other,
        running(model, one, tmp_path / "a.db", engines=[one.url, other.url]) as stack,
    ):
        other.script = one.script
        one.say(Say(status=500))
        assert stack.client.start_rollout().generate([user("U")]).content
        assert not one.script
        assert prompts_in_cycles() == 0
