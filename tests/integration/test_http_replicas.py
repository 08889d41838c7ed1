"""An agent behind a load balancer, whose requests reach either of two replicas."""

from tests.support.agents import OpenAIAgent, finished, said, shape
from tests.support.engine import ScriptedEngine
from tests.support.stack import running


def test_a_history_and_a_retry_are_known_on_another_replica(models, postgres):
    model, store = models("qwen3"), postgres.database()
    with (
        ScriptedEngine(model) as engine,
        running(model, engine, store, http_port=0) as one,
        running(model, engine, store, http_port=0) as other,
    ):
        agent = OpenAIAgent(rollout := one.client.start_rollout())
        there = other.client.resume_rollout(rollout.rollout_id).openai_base_url
        engine.say(*(said("", str(turn)) for turn in range(4)))
        for url in (rollout.openai_base_url, there) * 2:
            lost, _ = agent.ask()
            agent.sdk.base_url = url
            assert agent.step(extra_headers={"x-stainless-retry-count": "1"}) == lost
        assert shape(finished(one, rollout)) == [(None, 4)]
