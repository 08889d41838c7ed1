"""Workers, the server and a trainer's ranks are real processes, and each gets SIGKILL at random."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import groupby

import pytest

from compaction import Client
from tests.support import fleet
from tests.support.commands import command
from tests.support.engine import ScriptedEngine
from tests.support.models import ROOT
from tests.support.postgres import Postgres
from tests.support.stack import free_port, wait_until

SERVER = ("server", 0)
WORKERS = [("worker", member) for member in range(fleet.MEMBERS)]
TRAINERS = [("trainer", rank) for rank in range(fleet.RANKS)]
VICTIMS = [SERVER] * 5 + WORKERS * 3 + TRAINERS * 3


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        yield tmp_path / "a.db"
    else:
        with Postgres() as server:
            yield server.database()


class Processes:
    def __init__(self, engine, store, folder, stack):
        self.engine, self.store, self.folder, self.stack = engine, store, folder, stack
        self.port, self.running = free_port(), {}
        self.address = f"127.0.0.1:{self.port}"

    def start(self, who, idle_seconds=3600):
        words = ["tests.support.fleet", *who, self.address, self.folder]
        if who == SERVER:
            words = ["compaction", "serve", "--model", self.engine.model.folder]
            words += ["--engine", self.engine.url, "--store", self.store, "--port", self.port]
        env = os.environ | {"COMPACTION_LIMITS": json.dumps({"idle_seconds": idle_seconds})}
        process = subprocess.Popen([sys.executable, "-m", *map(str, words)], cwd=ROOT, env=env)
        self.running[who] = self.stack.enter_context(process)
        self.stack.callback(process.kill)

    def kill(self, who):
        self.running[who].kill()
        assert self.running.pop(who).wait() == -signal.SIGKILL, f"{who} had died by itself"

    def trained(self):
        return [fleet.checkpoint(self.folder, rank)["trained"] for _, rank in TRAINERS]

    def wait_for_progress(self):
        """So that a kill hits a process at work, and not one that is still starting."""
        before = list(map(len, self.trained()))

        def moved():
            assert all(process.poll() is None for process in self.running.values())
            return all(len(now) > then for now, then in zip(self.trained(), before, strict=True))

        wait_until(moved, 120)


def wreak_havoc(processes, chance):
    for who in [SERVER, *WORKERS, *TRAINERS]:
        processes.start(who)
    for who in chance.sample(VICTIMS, len(VICTIMS)):
        processes.wait_for_progress()
        time.sleep(chance.uniform(0, 0.3))
        processes.kill(who)
        # Some of the server's lives close idle groups, while their late members are on their way.
        processes.start(who, idle_seconds=chance.choice([0.5, 3600]))
    processes.wait_for_progress()
    for who in [*WORKERS, SERVER, *TRAINERS]:
        processes.kill(who)


def test_a_trainer_that_saves_its_cursor_consumes_every_group_exactly_once(
    models, store, tmp_path, capsys
):
    with ScriptedEngine(models("qwen3")) as engine, ExitStack() as stack:
        processes = Processes(engine, store, tmp_path, stack)
        wreak_havoc(processes, random.Random(0))
        processes.start(SERVER, idle_seconds=0.5)
        client = stack.enter_context(Client(processes.address))
        members = defaultdict(list)
        wait_until(lambda: all(rollout.finished_at for rollout in client.list_rollouts()), 120)
        for rollout in (rollouts := list(client.list_rollouts())):
            members[rollout.group_id].append(rollout)
        wait_until(lambda: len(list(client.list_groups())) >= len(members))
        for _, rank in TRAINERS:
            fleet.train(client, tmp_path, rank, follow=False)

        trained = [group for rank in processes.trained() for group in rank]
        assert Counter(name for name, _, _ in trained) == dict.fromkeys(members, 1)
        for name, rewards, contents in trained:
            assert rewards == {rollout.rollout_id: rollout.reward for rollout in members[name]}
            assert contents == fleet.contents(t for one in rewards for t in client.get_traces(one))
        assert "Passed" in command(capsys, "verify", processes.address)()

    answered = [json.loads(path.read_text()) for path in tmp_path.glob("*.done")]
    rewards = {rollout.rollout_id: rollout.reward for rollout in rollouts}
    assert all(finish.items() <= rewards.items() for finish in answered)

    # The run was as rough as it was meant to be.
    statuses = Counter(rollout.status for rollout in rollouts)
    again = len((tmp_path / "reads").read_text().split()) - len(trained)
    in_order = sorted(rollouts, key=lambda rollout: rollout.finished_at)
    assert statuses["completed"] >= sum(map(len, answered)) > len(VICTIMS)
    assert statuses["abandoned"]
    assert again
    assert len(list(groupby(rollout.group_id for rollout in in_order))) > 1.5 * len(members)
    print(f"{len(members)} groups, {again} read again after a kill; rollouts: {dict(statuses)}")
