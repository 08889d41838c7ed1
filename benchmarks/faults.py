"""Rollouts through a storm of faults, and then an audit: `python -m benchmarks.faults`.

Three replicas share a PostgreSQL server and a scripted engine. The seed fixes the order of the
faults and each worker's choices, but not how the processes interleave.
"""

import argparse
import asyncio
import itertools
import logging
import random
import re
import signal
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from compaction import AsyncClient, EngineFailedError, LimitExceededError
from tests.support.engine import Say, ScriptedEngine
from tests.support.models import Model
from tests.support.postgres import Postgres
from tests.support.stack import free_port, serve_process, user

REPLICAS, WORKERS, GROUP_SIZE, TURNS = 3, 256, 4, 6
STRATEGY = {"trigger": {"every_calls": 3}, "steps": [{"drop_turns": {"keep": 1}}]}
GARBAGE = [
    lambda reply: b"<html>Bad gateway",
    lambda reply: reply["choices"][0]["logprobs"]["content"].pop() and None,
    lambda reply: reply["choices"][0]["logprobs"]["content"][0].update(logprob=float("nan")),
    lambda reply: reply["choices"][0]["token_ids"].__setitem__(0, 2**30),
    lambda reply: reply["usage"].update(prompt_tokens=1),
]


@dataclass
class Logs:
    counts: Counter = field(default_factory=Counter)
    # What workers were told: replies by rollout and call id, and the rewards of finishes.
    answered: dict = field(default_factory=dict)
    rewards: dict = field(default_factory=dict)
    # By their messages, workers who give up on a call once it has reached the engine.
    impatient: dict = field(default_factory=dict)
    # What the followers got, and what the engine was sent and sampled.
    traces: list = field(default_factory=list)
    groups: list = field(default_factory=list)
    engine: list = field(default_factory=list)


class Cluster:
    """Each public method is a fault."""

    def __init__(self, stack, engine, seed):
        self._stack, self._engine, self._random = stack, engine, random.Random(seed)
        self._postgres = stack.enter_context(Postgres())
        config = engine.model.folder / "serve.yaml"
        config.write_text("{drain_seconds: 1, limits: {generation_seconds: 10}}")
        self._options = ["--model", engine.model.folder, "--engine", engine.url, "--config", config]
        self._options += ["--store", self._postgres.url()]
        self.ports, self._replicas = [free_port() for _ in range(REPLICAS)], {}

    async def _start(self, ports):
        def start(port):
            process = serve_process(*self._options, "--port", port)
            self._replicas[port] = self._stack.enter_context(process)

        await asyncio.gather(*(asyncio.to_thread(start, port) for port in ports))

    async def _restart(self, ports, how):
        for port in ports:
            self._replicas[port].send_signal(how)
        for port in ports:
            await asyncio.to_thread(self._replicas[port].wait)
        await self._start(ports)

    async def replica_killed(self):
        await self._restart([self._random.choice(self.ports)], signal.SIGKILL)

    async def replica_drained(self):
        await self._restart([self._random.choice(self.ports)], signal.SIGTERM)

    async def all_replicas_killed(self):
        await self._restart(self.ports, signal.SIGKILL)

    async def replica_frozen(self):
        replica = self._replicas[self._random.choice(self.ports)]
        replica.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(2)
        finally:
            replica.send_signal(signal.SIGCONT)

    async def postgres_restarted(self, crash=False):
        await asyncio.to_thread(self._postgres.stop, crash)
        await asyncio.to_thread(self._postgres.start)

    async def postgres_crashed(self):
        await self.postgres_restarted(crash=True)

    async def engine_stalled(self):
        self._engine.paused = "hang"
        await asyncio.sleep(2)
        self._engine.paused = None


FAULTS = [name for name in vars(Cluster) if not name.startswith("_")]


def misbehave(seed, logs, model):
    """Every sample has a text of its own, so that a trained one can be found in the log."""
    chance, serial, counts = random.Random(seed), itertools.count(), logs.counts

    def say(prompt):
        asked = re.findall(r"g[\d./]+ says \d+\.", model.decode(prompt))
        if asked and (give_up := logs.impatient.pop(asked[-1], None)):
            give_up()
        text, luck = f"Sample {next(serial)}.<|im_end|>", chance.random()
        if luck < 0.003:
            counts["generations that hung"] += 1
            return Say(text, hold=threading.Event())
        if luck < 0.025:
            counts["generations that failed"] += 1
            return Say(text, status=chance.choice([500, 503]))
        if luck < 0.05:
            counts["generations of garbage"] += 1
            return Say(f"Garbage. {text}", spoil=chance.choice(GARBAGE))
        return Say(text)

    return say


async def ask(rollout, text, impatient):
    call = asyncio.create_task(rollout.generate([user(text)]))
    impatient[text] = partial(call.get_loop().call_soon_threadsafe, call.cancel)
    return await call


async def play(client, logs, name, group_id, chance):
    """One rollout. After an error the agent asks again, or says something else."""
    options = {"group_id": group_id, "group_size": GROUP_SIZE, "strategy": STRATEGY}
    rollout = await client.start_rollout(name, **options)
    logs.counts["rollouts"] += 1
    now_open = logs.counts["rollouts"] - len(logs.rewards)
    logs.counts["most open at once"] = max(logs.counts["most open at once"], now_open)
    said = itertools.count()
    for _ in range(TURNS):
        reply, text = None, f"{name} says {next(said)}."
        while reply is None:
            try:
                reply = await ask(rollout, text, logs.impatient if chance.random() < 0.05 else {})
            except (EngineFailedError, LimitExceededError, asyncio.CancelledError) as error:
                if asyncio.current_task().cancelling():
                    raise
                logs.counts[f"workers met {type(error).__name__}"] += 1
                text = chance.choice([text, f"{name} says {next(said)}."])
        logs.answered[name, reply.call_id] = (text, reply)
    await rollout.finish(reward := chance.random())
    logs.rewards[name] = reward


async def storm(cluster, logs, seed, rounds):
    over = asyncio.Event()

    async def team(number):
        for group_id in (f"g{number}.{n}" for n in itertools.count()):
            names = [f"{group_id}/{member}" for member in range(GROUP_SIZE)]
            plays = (play(client, logs, n, group_id, random.Random(f"{seed}{n}")) for n in names)
            await asyncio.gather(*plays)
            if over.is_set():
                return

    async def strike():
        for fault in random.Random(seed).sample(FAULTS * rounds, len(FAULTS) * rounds):
            # Paced by work, so that each fault meets a busy service.
            due = len(logs.answered) + WORKERS // 2
            while len(logs.answered) < due:
                await asyncio.sleep(0.05)
            await getattr(cluster, fault)()
            logs.counts[fault.replace("_", " ")] += 1
        over.set()

    async def follow(stream, found):
        async for one in stream:
            if one.group_id == "last":
                return
            found.append(one)

    await cluster._start(cluster.ports)
    addresses = [f"127.0.0.1:{port}" for port in cluster.ports]
    async with AsyncClient(addresses) as client, asyncio.TaskGroup() as tasks:
        tasks.create_task(follow(client.list_traces(follow=True), logs.traces))
        tasks.create_task(follow(client.list_groups(follow=True), logs.groups))
        await asyncio.gather(strike(), *map(team, range(WORKERS // GROUP_SIZE)))
        logs.counts["calls committed"] = sum([r.call_count async for r in client.list_rollouts()])
        await (await client.start_rollout(group_id="last", group_size=1)).finish()


def run(model, seed, rounds):
    logs = Logs()
    with ScriptedEngine(model) as engine, ExitStack() as stack:
        engine.otherwise, logs.engine = misbehave(seed, logs, model), engine.log
        asyncio.run(storm(Cluster(stack, engine, seed), logs, seed, rounds))
    logs.counts.update({"calls answered": len(logs.answered), "samples": len(logs.engine)})
    return logs


def audit(logs, model):
    """How often each promise was broken."""
    sampled = {tuple(logged.ids): logged for logged in logs.engine}
    spans = [(trace, span) for trace in logs.traces for span in trace.spans]
    trained = Counter((trace.rollout_id, span.call_id) for trace, span in spans)
    samples = Counter(tuple(t.token_ids[s.start : s.end].tolist()) for t, s in spans)

    def is_exact(trace, span):
        text, reply = logs.answered[trace.rollout_id, span.call_id]
        logged = sampled[tuple(reply.token_ids.tolist())]
        return (
            trace.token_ids[: span.end].tolist() == logged.prompt + logged.ids
            and trace.logprobs[span.start : span.end].tolist() == logged.logprobs
            and trace.loss_mask[span.start : span.end].all()
            and trace.loss_mask.sum() == sum(one.end - one.start for one in trace.spans)
            and model.decode(logged.prompt).count(text) == 1
            and "Garbage" not in reply.text
        )

    def not_once(seen):
        found, wanted = Counter(seen), Counter(logs.rewards.items())
        return (found - wanted).total() + (wanted - found).total()

    known = [(t, s) for t, s in spans if (t.rollout_id, s.call_id) in logs.answered]
    return {
        "answered calls lost": len(logs.answered.keys() - trained.keys()),
        "samples trained twice": samples.total() - len(samples),
        "trained but never answered": len(spans) - len(known),
        "not as the engine logged": sum(not is_exact(*one) for one in known),
        "rollouts not followed once": not_once(
            (trace.rollout_id, trace.reward) for trace in logs.traces if not trace.trace_index
        ),
        "rollouts not in one whole group": not_once(
            member for group in logs.groups if group.complete for member in group.rewards.items()
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=10, help="how often each fault strikes")
    arguments = parser.parse_args()
    logging.getLogger("compaction.client").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        model = Model(Path(folder), "qwen3")
        logs = run(model, arguments.seed, arguments.rounds)
        broken = audit(logs, model)
    for name, count in [*sorted(logs.counts.items()), *broken.items()]:
        print(f"{count:>8}  {name}")
    raise SystemExit(any(broken.values()))


if __name__ == "__main__":
    main()
