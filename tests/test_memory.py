"""The collector goes by counts and not by bytes, so nothing large may be left to it."""

import gc

import pytest

from compaction import EngineFailedError, RolloutFinishedError
from compaction.service.prompts import Draft
from tests.support.engine import Say
from tests.support.stack import user


@pytest.fixture
def drafts_in_cycles():
    def count():
        gc.collect()
        return sum(isinstance(garbage, Draft) for garbage in gc.garbage)

    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    yield count
    gc.set_debug(0)
    gc.garbage.clear()


def test_a_failed_call_lets_go_of_its_prompt(qwen, drafts_in_cycles):
    for _ in range(3):
        qwen.engine.script.append(Say(status=500))
        with pytest.raises(EngineFailedError):
            qwen.client.start_rollout().generate([user("U")])
    assert drafts_in_cycles() == 0


def test_a_cancelled_call_lets_go_of_its_prompt(qwen, threads, drafts_in_cycles):
    for _ in range(3):
        slow, rollout = qwen.engine.held(), qwen.client.start_rollout()
        call = threads.submit(rollout.generate, [user("U")])
        assert slow.started.wait(10)
        rollout.finish(status="failed")
        assert isinstance(call.exception(), RolloutFinishedError)
    assert drafts_in_cycles() == 0
