"""Both dialects on a real model, whose replies nobody scripted."""

from compaction import Client
from compaction.embedded import serve
from tests.support.agents import AGENTS, shape
from tests.support.models import SMOL


def test_sampled_replies_are_known_again_when_they_are_echoed(tmp_path):
    with (
        serve(model=SMOL, store=str(tmp_path / "test.db"), port=0, http_port=0) as address,
        Client(address) as client,
    ):
        for kind in AGENTS:
            rollout = client.start_rollout(sampling={"temperature": 1.5, "max_tokens": 12})
            agent, usages = kind(rollout, stream=True, tools=[]), []
            for _ in range(4):
                usages.append(agent.step().usage)
                agent.tell("Go on.")
            rollout.finish(reward=1.0)
            (trace,) = client.get_traces(rollout.rollout_id)
            assert shape([trace]) == [(None, 4)]
            assert [(span.start, span.end - span.start) for span in trace.spans] == usages
