"""Random episodes keep the invariants, judged against the engine's own log."""

import random
import re
from dataclasses import dataclass

import pytest

from compaction import EngineFailedError, UnavailableError
from compaction import v1 as pb
from tests.support.engine import Logged, Say, ScriptedEngine
from tests.support.stack import TOOLS, result, running, system, user

CALLS = {
    "qwen3": '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>',
    "nemotron_3_nano": "<tool_call>\n<function=read>\n</function>\n</tool_call>\n",
}
STEPS = [
    [{"drop_reasoning": {"keep": 1}}],
    [{"drop_turns": {"keep": 2}}],
    [{"clear_tool_results": {"keep": 1, "clear_inputs": True}}],
]
TRIGGERS = [{"tokens": 900}, {"every_calls": 3}, {"user_message": True}]


@dataclass
class Made:
    """A call that was answered, as the client and the engine saw it."""

    request: pb.CompactAndGenerateRequest
    response: pb.CompactAndGenerateResponse
    logged: Logged
    parent: "Made | None"


class Episode:
    def __init__(self, stack, template, seed):
        self.stack, self.template, self.random = stack, template, random.Random(seed)
        self.made, self.labels = {}, iter(range(10**6))
        steps = self.random.choice([*STEPS, STEPS[0] + STEPS[1], None])
        self.strategy = {"trigger": self.random.choice(TRIGGERS), "steps": steps} if steps else {}
        self.rollout = stack.client.start_rollout(tools=TOOLS, strategy=self.strategy)

    def step(self):
        request, log = self.request(), self.stack.engine.log
        if self.random.random() < 0.15:
            self.fail(request)
            if self.random.random() < 0.5:
                return
        self.stack.engine.say(self.reply())
        response = self.stack.stub.CompactAndGenerate(request)
        parent = self.made.get(request.parent_call_id)
        self.made[request.call_id] = Made(request, response, log[-1], parent)
        if self.random.random() < 0.2:
            again, count = self.random.choice(list(self.made.values())), len(log)
            assert self.stack.stub.CompactAndGenerate(again.request) == again.response
            assert len(log) == count

    def fail(self, request):
        short = Say(spoil=lambda reply: reply["choices"][0]["logprobs"]["content"].clear())
        self.stack.engine.say(self.random.choice([Say(status=500), Say(status=502), short]))
        with pytest.raises((EngineFailedError, UnavailableError)):
            self.stack.client._send("CompactAndGenerate", request)

    def request(self):
        request = pb.CompactAndGenerateRequest(
            rollout_id=self.rollout.rollout_id, call_id=f"c{next(self.labels)}"
        )
        kinds = ["append", "branch", "compact", "rewrite", "sub-agent"]
        kind = self.random.choices(kinds, [12, 2, 2, 2, 1])[0] if self.made else "sub-agent"
        if kind != "sub-agent":
            ids = list(self.made)
            request.parent_call_id = self.random.choice(ids if kind == "branch" else ids[-1:])
        if kind in ("rewrite", "sub-agent"):
            request.messages.append(self.message(user))
        if kind == "rewrite":
            request.replace_history = True
            request.messages.append(self.made[request.parent_call_id].response.reply.message)
        if kind == "compact":
            request.compact.CopyFrom(pb.Strategy(steps=self.random.choice(STEPS)))
        roles = self.random.choices([user, result, system], [3, 5, 1], k=self.random.randrange(4))
        request.messages.extend(map(self.message, roles))
        return request

    def message(self, role):
        noise = self.random.choice(["", " <|im_end|>", " é日本\0", "\n\n", " </think>"])
        return pb.Message(**role(f"«{next(self.labels)}»{noise}"))

    def reply(self):
        """Unusual splits, cuts, foreign stops and empty replies."""
        model, pick = self.stack.model, self.random.choice
        opener = "<think>\n" if self.template == "qwen3" else ""
        ids = model.encode(opener) + pick([model.spell, model.encode])("thinking it over\n")
        ids += model.encode("</think>") + pick([model.spell, model.encode])("\n\nhello world ")
        ids += model.encode(CALLS[self.template] * self.random.randrange(3))
        stop = model.id(pick(model.facts["stops"]))
        cut = ids[: self.random.randrange(1, len(ids))]
        return self.random.choices([[*ids, stop], cut, [stop]], [8, 2, 1])[0]


def check_exact_and_once(episode, traces, excluded):
    seen = []
    for trace in traces:
        mask, logprobs = [0] * len(trace.token_ids), [0.0] * len(trace.token_ids)
        for span in trace.spans:
            logged = episode.made[span.call_id].logged
            assert trace.token_ids[: span.start].tolist() == logged.prompt
            assert trace.token_ids[span.start : span.end].tolist() == logged.ids
            if span.call_id not in excluded:
                seen.append(span.call_id)
                mask[span.start : span.end] = [1] * len(logged.ids)
                logprobs[span.start : span.end] = logged.logprobs
        assert (trace.loss_mask.tolist(), trace.logprobs.tolist()) == (mask, logprobs)
        first = episode.made[trace.spans[0].call_id]
        assert (trace.boundary is None) == (first.parent is None)
        assert trace.call_count == len(episode.made)
    assert sorted(seen) == sorted(set(episode.made) - excluded)


def check_declared(episode):
    continued = set()
    for made in filter(lambda made: made.parent, episode.made.values()):
        request, before = made.request, made.parent.logged.prompt + made.parent.logged.ids
        if made.logged.prompt[: len(before)] == before:
            expected = pb.BOUNDARY_KIND_BRANCH if request.parent_call_id in continued else 0
            continued.add(request.parent_call_id)
        elif request.replace_history:
            expected = pb.BOUNDARY_KIND_REWRITE
        else:
            assert episode.strategy or request.HasField("compact")
            expected = pb.BOUNDARY_KIND_COMPACTION
        assert made.response.boundary.kind == expected


def check_nothing_dropped(episode):
    for made in episode.made.values():
        shown = re.findall("«.*?»", episode.stack.model.decode(made.logged.prompt))
        new = re.findall("«.*?»", "".join(message.content for message in made.request.messages))
        assert len(shown) == len(set(shown))
        assert shown[len(shown) - len(new) :] == new


@pytest.fixture(
    scope="module", params=[("qwen3", 2**30), ("nemotron_3_nano", 1)], ids=["warm", "cold"]
)
def served(request, models, new_store):
    """With a cache of one byte, every call loads its parent from the store."""
    (template, cache_bytes), store = request.param, new_store()
    with (
        ScriptedEngine(models(template)) as engine,
        running(engine.model, engine, store, limits={"cache_bytes": cache_bytes}) as stack,
    ):
        yield stack, template


@pytest.mark.parametrize("seed", range(25))
def test_random_episodes_keep_the_invariants(served, seed):
    episode = Episode(*served, seed)
    for _ in range(40):
        episode.step()
    excluded = set(episode.random.sample(sorted(episode.made), episode.random.randrange(3)))
    episode.stack.client.resume_rollout(episode.rollout.rollout_id).finish(1.0, exclude=excluded)

    check_exact_and_once(episode, episode.stack.traces(episode.rollout), excluded)
    check_declared(episode)
    check_nothing_dropped(episode)
    episode.stack.client.delete_rollouts(rollout_ids=[episode.rollout.rollout_id])
