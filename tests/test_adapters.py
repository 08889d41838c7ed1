"""What the trainer adapters share, and NeMo-RL's data. The rest is in tests/integration."""

import asyncio
import subprocess
import sys
from contextlib import closing, contextmanager, nullcontext

import pytest

from compaction import InvalidRequestError, SettingsMismatchError, Trace
from compaction.training.agent import Agent
from compaction.training.nemo_rl import train_data
from compaction.training.rows import rollout_rows
from tests.support.docs import ADDRESS, run
from tests.support.engine import ScriptedEngine
from tests.support.forcing import STRATEGY
from tests.support.stack import free_port, scrape, user
from tests.support.trainers import recipe


def make_agent(stack, *outcomes, **options):
    """Each outcome is an episode's count of calls, and its reward or its error."""
    waiting = list(outcomes)

    async def episode(rollout, task):
        calls, reward = waiting.pop(0)
        for number in range(calls):
            await rollout.generate([user(f"Question {number}?")])
        if isinstance(reward, Exception):
            raise reward
        return reward

    return Agent(episode, lambda _: nullcontext(stack.address), strategy=STRATEGY, **options)


def play_group(stack, *outcomes, sampling=None, **options):
    agent = make_agent(stack, *outcomes, **options)
    return asyncio.run(agent.play_group([], {}, sampling or {}, len(outcomes)))


def test_the_package_and_the_agent_import_no_trainer_and_no_server():
    heavy = {"torch", "verl", "molt", "vllm", "aiohttp", "compaction.service"}
    code = f"import sys, compaction.training.agent; print(sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_one_service_is_opened_for_all_episodes_and_closed_with_the_agent(qwen):
    events = []

    @contextmanager
    def service(engines):
        events.append(engines)
        yield qwen.address
        events.append("closed")

    async def episode(rollout, task):
        return task["reward"]

    async def many():
        return await asyncio.gather(*(agent.play(["e"], {"reward": n}, {}) for n in range(4)))

    agent = Agent(episode, service)
    assert [trace.reward for (trace,) in asyncio.run(many())] == [0, 1, 2, 3]
    agent.close()
    assert events == [["e"], "closed"]


def test_the_documented_agent_plays_on_its_own_service_and_on_a_shared_one(
    start, tmp_path, monkeypatch
):
    stack, task = start(), {"prompt": [user("Begin.")]}
    own, shared = recipe("agents.md", "python")
    monkeypatch.chdir(tmp_path)
    names = run(own, {"Qwen/Qwen3-4B": str(stack.model.folder)})
    stack.engine.say("Not yet.<|im_end|>", "FINAL<|im_end|>")
    with closing(names["agent"]) as agent:
        (trace,) = asyncio.run(agent.play([stack.engine.url], task, {}))
    assert (trace.reward, trace.call_count) == (1.0, 2)

    names = run(shared, {ADDRESS: stack.address}, **names)
    with ScriptedEngine(stack.model) as theirs:
        for _ in range(2):  # Every worker process adds the same engines.
            asyncio.run(Agent(names["episode"], names["service"]).play([theirs.url], task, {}))
        assert len(stack.client.list_engines()) == 2


def test_traces_carry_the_version_that_the_loop_set(start):
    agent = make_agent(start(), (1, 1.0), (1, 1.0))
    for version in 3, 4:
        agent.set_weight_version([], version)
        assert asyncio.run(agent.play([], {}, {}))[0].oldest_version == version


def test_the_trainer_shapes_the_distribution_and_the_agent_limits_the_call(qwen):
    theirs = {"temperature": 0.5, "top_k": -1, "top_p": None, "max_tokens": 99}
    asyncio.run(make_agent(qwen, (1, 1.0), sampling={"max_tokens": 7}).play([], {}, theirs))
    sent = qwen.engine.log[-1].settings
    assert [sent[name] for name in theirs] == [0.5, 0, 1, 7]
    with pytest.raises(InvalidRequestError, match="temperature in the trainer's config"):
        make_agent(qwen, sampling={"temperature": 0.5})


@pytest.mark.parametrize("theirs", [{"top_k": -1}, {"top_k": None, "top_p": None}, {}])
def test_what_the_trainer_turns_off_or_leaves_out_is_off_whatever_the_server_says(start, theirs):
    stack = start(sampling={"top_k": 20, "top_p": 0.9, "min_p": 0.1, "max_tokens": 50})
    group = play_group(stack, (1, 1.0), sampling=theirs)
    sent = stack.engine.log[-1].settings
    assert [sent[name] for name in ("top_k", "top_p", "min_p", "max_tokens")] == [0, 1, 0, 50]
    assert len(train_data([group], sampling=theirs)["input_ids"]) == 1


def test_an_episode_that_succeeds_counts_no_error(start):
    play_group(start(metrics_port=(port := free_port())), (1, 1.0))
    counts = scrape(port)
    assert counts["calls_total action"] == 1
    assert [name for name in counts if name.startswith("errors_total")] == []


def test_an_episode_that_raises_fails_its_rollout_and_leaves_the_baseline(qwen, caplog):
    group = play_group(qwen, (1, 1.0), (1, OSError("sandbox died")), (1, 0.0))
    assert list(group.advantages().values()) == [0.5, 0, -0.5]
    assert [trace.status for trace in group.traces] == ["completed", "failed", "completed"]
    assert "sandbox died" in caplog.text
    with pytest.raises(OSError, match="all died"):
        play_group(qwen, *[(0, OSError("all died"))] * 2)


def test_an_episode_may_finish_its_own_rollout_and_an_untrained_trace_is_no_row(qwen):
    async def episode(rollout, task):
        replies = [await rollout.generate([user(f"Question {n}?")]) for n in range(3)]
        await rollout.finish(0.25, exclude=[replies[-1].call_id])

    agent = Agent(episode, lambda _: nullcontext(qwen.address), strategy=STRATEGY)
    traces = asyncio.run(agent.play([], {}, {}))
    assert [(row.trace_index, row.reward) for row in rollout_rows(traces)] == [(0, 0.25)]


def test_rows_are_of_one_whole_rollout_with_a_reward(qwen):
    traces = play_group(qwen, (5, 1.0), (1, None)).traces
    assert rollout_rows(traces[:3]) == traces[:3]
    for wrong in [], traces[:2], traces[1:]:
        with pytest.raises(InvalidRequestError, match="all the traces of one rollout"):
            rollout_rows(wrong)
    with pytest.raises(InvalidRequestError, match="has no reward"):
        rollout_rows(traces[3:])


def test_nemo_rl_data_refuses_images_without_a_processor(qwen, monkeypatch):
    group = play_group(qwen, (1, 1.0))
    monkeypatch.setattr(Trace, "images", [object()])
    with pytest.raises(InvalidRequestError, match="Pass the model's processor"):
        train_data([group])


def test_an_estimator_gets_a_row_for_each_rewarded_rollout_of_a_group(qwen):
    class Estimator:
        def compute_advantage(self, prompt_ids, rewards, mask):
            assert len(prompt_ids.unique(dim=0)) == 1
            return (rewards - rewards.min())[:, None] * mask

    groups = [play_group(qwen, (5, 3.0), (1, None), (1, 1.0)), play_group(qwen, (1, 9.0), (1, 5.0))]
    data = train_data(iter(groups), estimator=Estimator())
    assert data["advantages"].amax(1).tolist() == [2, 2, 2, 0, 4, 0]


def test_nemo_rl_data_counts_rollouts_and_pads_with_masked_rows(qwen):
    group = play_group(qwen, (5, 1.0), (2, 0.0))
    data = train_data([group], rows_multiple=3, length_multiple=64)
    assert data["input_ids"].shape[1] % 64 == 0
    assert data["sample_mask"].tolist() == [1, 1, 1, 1, 0, 0]
    assert data["input_lengths"].tolist() == [*(len(t.token_ids) for t in group.traces), 2, 2]
    assert data["token_mask"].sum() == sum(len(call.ids) for call in qwen.engine.log)
    for row, (trace, advantage) in enumerate(zip(group.traces, [0.5] * 3 + [-0.5], strict=True)):
        at = row, slice(len(trace.token_ids))
        assert data["input_ids"][at].tolist() == trace.token_ids.tolist()
        assert data["generation_logprobs"][at].tolist() == trace.logprobs.tolist()
        assert data["advantages"][at].tolist() == (trace.loss_mask * advantage).tolist()
    with pytest.raises(SettingsMismatchError):
        train_data([group], sampling={"temperature": 0.5})


def test_nemo_rl_routes_lie_at_their_tokens_and_the_rest_hold_distinct_experts(start):
    stack = start(engine={"experts": (3, 2)})
    group = play_group(stack, (5, 1.0), (2, 0.0), sampling={"routed_experts": True})
    data = train_data([group], rows_multiple=5)
    assert data["routed_experts"].shape == (*data["input_ids"].shape, 3, 2)
    for routes, trace in zip(data["routed_experts"][:4], group.traces, strict=True):
        last = len(trace.token_ids) - 1
        assert routes[:last].tolist() == trace.routed_experts.tolist()
        assert routes[last:].reshape(-1, 2).unique(dim=0).tolist() == [[0, 1]]
    with pytest.raises(InvalidRequestError, match="Only some"):
        train_data([group, play_group(stack, (1, 1.0))])
