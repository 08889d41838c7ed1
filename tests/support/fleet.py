"""A worker and a trainer that may be killed at any moment: `python -m tests.support.fleet`."""

import itertools
import json
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

from compaction import Client, GroupClosedError, RolloutExistsError, RolloutFinishedError

MEMBERS, RANKS, CALLS = 3, 2, 3
STRATEGY = {"trigger": {"every_calls": 2}, "steps": [{"drop_turns": {"keep": 1}}]}
_OVERLAPPING = 4


def work(client, folder, member):
    """Plays this member of one group after another, in an order of its own, for ever."""
    chance = random.Random(member)
    for first in itertools.count(0, _OVERLAPPING):
        for number in chance.sample(range(first, first + _OVERLAPPING), _OVERLAPPING):
            name, reward = f"g{number}-{member}", chance.random()
            if not (done := folder / f"{name}.done").exists():
                finished = False
                with suppress(GroupClosedError, RolloutFinishedError):  # It came too late.
                    finished = _play(client, name, number, reward)
                _save(done, {name: reward} if finished else {})


def _play(client, name, number, reward):
    """What a killed worker left open is resumed, failed, or left to be abandoned, in turn."""
    place = {"group_id": f"g{number}", "group_size": MEMBERS}
    try:
        rollout = client.start_rollout(name, strategy=STRATEGY, **place)
    except RolloutExistsError:
        if number % 3 == 1:
            client.fail_rollout(name, **place)
        if number % 3:
            return False
        rollout = client.resume_rollout(name)
    for call in range(CALLS):
        rollout.generate([{"role": "user", "content": f"{name}, call {call}"}])
        time.sleep(0.01)
    rollout.finish(reward)
    return True


def train(client, folder, rank, follow=True):
    """Its "weights" are the groups that it trained on. They are saved with the cursor."""
    path = folder / f"rank{rank}.json"
    state = checkpoint(folder, rank)
    groups = client.list_groups(cursor=state["cursor"], follow=follow, rank=rank, world_size=RANKS)
    for step, group in enumerate(groups, 1):
        with (folder / "reads").open("a") as reads:
            print(group.group_id, file=reads)
        if step % 3 == 0:  # Before the step, so that a kill always loses one.
            _save(path, state)
        state["trained"].append([group.group_id, group.rewards, contents(group.traces)])
        state["cursor"] = group.cursor
    _save(path, state)


def checkpoint(folder, rank):
    path = folder / f"rank{rank}.json"
    return json.loads(path.read_text()) if path.exists() else {"cursor": None, "trained": []}


def contents(traces):
    return sorted(
        [t.rollout_id, t.trace_index, t.token_ids.tolist(), (t.loss_mask * t.logprobs).tolist()]
        for t in traces
        if t.trace_count
    )


def _save(path, value):
    path.with_suffix(".partial").write_text(json.dumps(value))
    path.with_suffix(".partial").replace(path)


if __name__ == "__main__":
    role, number, address, folder = sys.argv[1:]
    with Client(address) as client:
        {"worker": work, "trainer": train}[role](client, Path(folder), int(number))
