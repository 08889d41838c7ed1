"""The user's file of the recipes. Episodes take turns: three traces and reward 1, one and 0."""

import itertools
import os
from uuid import uuid4

from compaction.embedded import serve
from compaction.training.agent import Agent

STRATEGY = {"trigger": {"every_calls": 2}, "steps": [{"drop_turns": {"keep": 1}}]}
_turns = itertools.cycle([(5, 1.0), (2, 0.0)])


async def episode(rollout, task):
    calls, reward = next(_turns)
    await rollout.generate(list(task.get("raw_prompt") or task["prompt"]))
    for number in range(1, calls):
        await rollout.generate([{"role": "user", "content": f"And another, number {number}?"}])
    return reward


def service(engines):
    return serve(model=os.environ["MODEL"], engines=engines, store=f"{uuid4().hex}.db", port=0)


def make_agent(**sampling):
    return Agent(episode, service, strategy=STRATEGY, sampling={"max_tokens": 8} | sampling)


agent = make_agent()
