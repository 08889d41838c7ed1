"""Plays groups of episodes on Ray, and reads their traces as a dataset.

python examples/ray_rollouts.py --model NAME_OR_DIR --engine URL    # the service as an actor
python examples/ray_rollouts.py --address HOST:PORT                 # or one that is running
"""

import argparse
import os
import uuid
from contextlib import nullcontext

import ray

from compaction.cluster import RolloutPool, ServiceHandle, read_traces, start_service

TASKS = [(17, 23), (41, 12), (8, 99), (64, 15)]


def episode(rollout, task):
    a, b = task
    question = f"What is {a} times {b}?"
    for attempt in range(3):
        reply = rollout.generate([{"role": "user", "content": question}])
        if str(a * b) in reply.content:
            return 0.5**attempt
        question = "That is wrong. Try again."
    return 0.0


def main(arguments):
    ray.init()
    if arguments.address:
        service = nullcontext(ServiceHandle(arguments.address))
    else:
        service = start_service(model=arguments.model, engines=arguments.engine)
    run = f"example-{uuid.uuid4().hex[:8]}"
    with service as handle:
        with RolloutPool(handle, workers=2, concurrency=8) as pool:
            options = {"strategy": "drop-history-reasoning", "sampling": {"max_tokens": 256}}
            results = pool.run(episode, TASKS, run=run, group_size=4, **options)
        rewards = [result.reward for result in results if result.reward is not None]
        traces = read_traces(handle, run).count()
        print(f"{traces} traces; {len(rewards)} rewards, which add up to {sum(rewards)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--address", default=os.environ.get("COMPACTION_ADDRESS"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", action="append", default=[])
    main(parser.parse_args())
