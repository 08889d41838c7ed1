"""A replica that remembers a rollout's last bodies reads the next as one that does not."""

import asyncio
import copy
import json
import random
from collections import Counter

import httpx
import pytest

from compaction import v1 as pb
from compaction.api import anthropic, histories, openai, splitting
from compaction.core.errors import CompactionError
from tests.support.agents import AGENTS, finished, said, shape
from tests.support.stack import TOOLS, user

TEXTS = ["a", "b", "é", '"', "\\", "]}", '"},{"role":"user","content":"']
# Put into a body's bytes. Some leave it valid, with other messages or fields than it seems to have.
SCRAPS = [
    *(b",", b"]", b"[", b"}", b'"', b"\\", b" ", b"\xff", b"5,", b'{"role":"user"},'),
    *(b'],"messages":[', b'],"metadata":[', b'],"n":2,"user":[', b'"messages":[],'),
]


class Harness:
    """Mostly adds to its history, and now and then does anything else."""

    def __init__(self, rng, dialect):
        self.rng, self.dialect, self.earlier = rng, dialect, []
        self.path = "/v1/messages" if dialect is anthropic else "/v1/chat/completions"
        self.before, self.after, self.indent = {}, {}, rng.choice([None, None, 1])
        self.history = [user(rng.choice("ab"))]

    def body(self):
        self.earlier.append(copy.deepcopy(self.history))
        if self.rng.random() < 0.3:
            self.change()
        whole = self.before | {"messages": self.history} | self.after
        body = json.dumps(whole, indent=self.indent, ensure_ascii=False).encode()
        return self.spoil(body) if self.rng.random() < 0.2 else body

    def change(self):
        rng, history, move = self.rng, self.history, self.rng.randrange(6)
        if move == 0:
            self.history = copy.deepcopy(rng.choice(self.earlier))
        elif move == 1:
            rng.choice(history)["content"] = rng.choice(TEXTS)
        elif move == 2:
            rng.choice(history).pop("reasoning_content", None)
        elif move == 3:
            rng.choice(history[-4:])["cache_control"] = rng.randrange(3)
        else:
            tools = [TOOLS[:1], TOOLS]
            fields = {"max_tokens": [99, 999], "tools": tools}
            if self.dialect is anthropic:
                tools = [[{"name": name, "input_schema": {}}] for name in "fg"]
                fields |= {"tools": tools, "system": ["", "a", "b"]}
            name = rng.choice(list(fields))
            rng.choice([self.before, self.after])[name] = rng.choice(fields[name])

    def spoil(self, body):
        marks = [at + self.rng.randrange(2) for at, byte in enumerate(body) if byte in b"[]{},"]
        at = self.rng.choice(marks[-self.rng.choice([12, 999]) :])
        return body[:at] + self.rng.choice([b"", *SCRAPS]) + body[at + self.rng.randrange(2) :]

    def hear(self, reply):
        text = self.rng.choice(TEXTS)
        results = [{"type": "tool_result", "tool_use_id": "c", "content": text}] * 2
        several = self.dialect is anthropic and self.rng.random() < 0.3
        self.history += [reply, user(results if several else text)]


class Memory:
    """As much of the cache as reading needs."""

    kept = ()

    async def settings(self, row):
        return pb.RolloutSettings(tools_json=json.dumps(TOOLS))

    def bookmarks(self, row):
        return self.kept

    def keep_bookmarks(self, row, bookmarks, size):
        self.kept = bookmarks


@pytest.mark.parametrize("seed", range(8))
def test_a_body_gives_the_same_settings_digests_messages_and_errors(seed, monkeypatch):
    """With limits so low that histories grow past them."""
    monkeypatch.setattr(splitting, "_MOST_MESSAGES", 25)
    monkeypatch.setattr(splitting, "_BODY_SIGNS", [150, 10_000][seed % 2])
    rng, seen = random.Random(seed), Counter()

    async def read(memory, dialect, body):
        try:
            ask, history = await histories.read(memory, None, dialect, bytearray(body))
        except CompactionError as error:
            seen["refused"] += 1
            return type(error), str(error)
        seen["spared"] += len(history.last) < history.asked.length
        last = await history.since(history.asked.length - 1)
        return ask, history.asked, last, await history.since(0)

    async def play(warm):
        harnesses = [Harness(rng, rng.choice([openai, anthropic])) for _ in range(2)]
        for harness in rng.choices(harnesses, k=50):
            asking = (harness.dialect, harness.body())
            assert await read(warm, *asking) == await read(Memory(), *asking)
            harness.hear({"role": "assistant", "content": "x", "reasoning_content": "Hmm."})

    for _ in range(10):
        asyncio.run(play(Memory()))
    assert min(seen["refused"], seen["spared"]) > 50


@pytest.mark.parametrize("seed", range(2))
def test_a_replica_with_no_cache_gives_the_same_answers_and_traces(served, start, seed):
    def play(stack):
        rng, rollout, answers = random.Random(seed), stack.client.start_rollout(), []
        harnesses = [Harness(rng, dialect) for dialect in (openai, anthropic)]
        access = {"base_url": rollout.anthropic_base_url, "headers": {"x-api-key": rollout.api_key}}
        with httpx.Client(**access, verify=False) as http:
            for harness in rng.choices(harnesses, k=60):
                stack.engine.script.clear()
                stack.engine.say(said(rng.choice("xy"), thought=rng.choice("pq")))
                answer = http.post(harness.path, content=harness.body()).json()
                answers.append(answer.get("error") or answer["usage"])
                if "choices" in answer:
                    harness.hear(answer["choices"][0]["message"])
                elif "content" in answer:
                    harness.hear({"role": "assistant", "content": answer["content"]})
        traces = finished(stack, rollout)
        changes = [t.boundary and t.boundary.proto.first_changed_message for t in traces]
        return answers, shape(traces), changes, [trace.token_ids.tolist() for trace in traces]

    warm = play(served)
    assert warm == play(start(http_port=0, limits={"cache_bytes": 1}))
    assert "rewrite" in dict(warm[1])


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize("fields_change", [False, True])
def test_old_messages_of_agents_that_take_turns_are_not_parsed_again(
    served, monkeypatch, kind, fields_change
):
    rollout, parsed = served.client.start_rollout(), []
    agents = [kind(rollout, task=task, prompt=task) for task in ("One.", "Two.")]
    for dialect in (openai, anthropic):
        real = dialect.said
        monkeypatch.setattr(dialect, "said", lambda *a, real=real: parsed.append(1) or real(*a))
    for turn in range(8):
        for agent in agents:
            parsed.clear()
            served.engine.say(said("", "a"))
            agent.step(max_tokens=1000 - turn * fields_change)
            assert len(parsed) <= 5
    assert shape(finished(served, rollout)) == [(None, 8), (None, 8)]
