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
            # A call's seed comes of the rollout's id and its own, which is random without a key.
            sampling = {"temperature": 1.5, "max_tokens": 12, "seed": 0}
            rollout = client.start_rollout(kind.__name__, sampling=sampling)
            agent, usages = kind(rollout, stream=True, tools=[]), []
            for key in "abcd":
                usages.append(agent.step(extra_headers={"Idempotency-Key": key}).usage)
                agent.tell("Go on.")
            rollout.finish(reward=1.0)
            (trace,) = client.get_traces(rollout.rollout_id)
            assert shape([trace]) == [(None, 4)]
            assert [(span.start, span.end - span.start) for span in trace.spans] == usages
