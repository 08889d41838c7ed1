"""How a full history finds its calls: echoes, rewrites, sub-agents and strategies."""

import copy
import json
import random
import re

import httpx
import openai
import pytest

from compaction.chat.template import Template
from compaction.chat.tokenizer import Tokenizer
from compaction.cli.main import main as command
from tests.support.agents import AGENTS, AnthropicAgent, OpenAIAgent, finished, said, shape
from tests.support.stack import TOOLS, free_port, running, tool, user

CACHED = {"cache_control": {"type": "ephemeral"}}
CLEARING = {"trigger": {"every_calls": 3}, "steps": [{"clear_tool_results": {"keep": 1}}]}


def after_two_turns(served, kind=OpenAIAgent, stream=False, **settings):
    """The history is: task, reply, result, reply, result. The system message precedes it."""
    agent = kind(served.client.start_rollout(**settings), stream)
    # No tokenizer would split them so, so only the sampled ids can give this prompt.
    ids = [*served.model.encode("<think>\n"), *served.model.spell("Odd")]
    served.engine.say(ids + served.model.encode(said("One.", "á")[8:]), said("", "b"))
    agent.step("first")
    agent.step("second")
    return agent


def replies(agent):
    return [message for message in agent.history if message["role"] == "assistant"]


def without_reasoning(agent):
    for message in replies(agent):
        del message["reasoning_content"]


def without_last_reasoning(agent):
    del replies(agent)[-1]["reasoning_content"]


def reasoning_renamed(agent):
    for message in replies(agent):
        message["reasoning"] = message.pop("reasoning_content")


def arguments_serialised_again(agent):
    for function in (message["tool_calls"][0]["function"] for message in replies(agent)):
        arguments = json.loads(function["arguments"]) | {"lines": 5.0}
        function["arguments"] = json.dumps(arguments, indent=2, sort_keys=True)


def tools_serialised_again(agent):
    agent.tools = json.loads(json.dumps(agent.tools, sort_keys=True))


def null_for_empty(agent):
    assert agent.history[3]["content"] is None
    agent.history[3]["content"] = ""


def text_as_parts(agent):
    for message in agent.history:
        text = message["content"] or ""
        message["content"] = [{"type": "text", "text": t} | CACHED for t in (text[:2], text[2:])]


def whitespace_around_replies(agent):
    for message in replies(agent):
        message["content"] = f"\n {message['content'] or ''}\n\n"


def cache_markers(agent):
    agent.tools = [agent.tools[0], agent.tools[1] | CACHED]
    agent.history[2] |= CACHED


def without_thinking_blocks(agent):
    for message in replies(agent):
        del message["content"][0]


def blocks_and_markers(agent):
    agent.prompt = [{"type": "text", "text": agent.prompt} | CACHED]
    agent.history[0]["content"] = [{"type": "text", "text": agent.history[0]["content"]} | CACHED]
    agent.history[1]["content"][-1]["input"] = {"lines": 5, "path": "á"}
    agent.history[2]["content"][0] |= {"content": [{"type": "text", "text": "first"}]} | CACHED


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (OpenAIAgent, without_reasoning),
        (OpenAIAgent, without_last_reasoning),
        (OpenAIAgent, reasoning_renamed),
        (OpenAIAgent, arguments_serialised_again),
        (OpenAIAgent, tools_serialised_again),
        (OpenAIAgent, null_for_empty),
        (OpenAIAgent, text_as_parts),
        (OpenAIAgent, whitespace_around_replies),
        (OpenAIAgent, cache_markers),
        (AnthropicAgent, without_thinking_blocks),
        (AnthropicAgent, blocks_and_markers),
    ],
)
def test_an_echo_matches_and_the_model_sees_its_sampled_tokens(served, kind, change):
    agent = after_two_turns(served, kind, refuse_rewrites=True)
    change(agent)
    agent.step()
    _, second, third = served.engine.log
    assert third.prompt[: len(second.prompt + second.ids)] == second.prompt + second.ids
    assert shape(finished(served, agent.rollout)) == [(None, 3)]


@pytest.mark.parametrize("kind", AGENTS)
def test_only_new_messages_are_rendered_and_tokenized(served, kind, monkeypatch):
    agent, given = after_two_turns(served, kind), []

    def watch(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: given.append(f"{a} {k}") or real(*a, **k))

    watch(Template, "render")
    watch(Tokenizer, "encode")
    agent.step()
    assert sum("second" in one for one in given) >= 2
    assert not any(old in one for one in given for old in ("first", "One.", "the bug"))


@pytest.mark.parametrize("own", ["functions.read:0", "b64_YQ", "b64_é"])
def test_a_models_own_call_ids_survive_a_harness_that_enforces_anthropics_pattern(served, own):
    agent = AnthropicAgent(served.client.start_rollout(refuse_rewrites=True))
    served.engine.say(said("", "a").replace('{"name"', f'{{"id": "{own}", "name"'))
    agent.step()
    use, answer = agent.history[1]["content"][-1], agent.history[2]["content"][0]
    use["id"] = answer["tool_use_id"] = re.sub(r"[^a-zA-Z0-9_-]", "_", use["id"])
    agent.step()
    first, second = served.client.list_calls(agent.rollout.rollout_id)
    assert (
        first.proto.reply.message.tool_calls[0].id == second.proto.messages[0].tool_call_id == own
    )


def edit(index, **fields):
    return lambda agent: agent.history[index].update(fields)


def keep(*indices, then=()):
    def change(agent):
        agent.history = [*(agent.history[index] for index in indices), *map(user, then)]

    return change


# Each with the first message that differs, and text that the prompt then has and lacks.
REWRITES = {
    "system": (lambda agent: setattr(agent, "prompt", "Be kind."), 0, "Be kind.", "Be brief."),
    "task": (edit(0, content="Fix it."), 1, "Fix it.", "Find the bug."),
    "old reply": (edit(1, content="Uno."), 2, "Uno.", "One."),
    "old result": (edit(2, content="[cleared]"), 3, "[cleared]", "first"),
    "old reasoning": (edit(1, reasoning_content="[cut]"), 2, "[cut]", "Odd"),
    "last reply": (edit(3, content="Two."), 4, "Two.", "</think>\n\n<tool_call>"),
    "last reasoning": (edit(3, reasoning_content="Other."), 4, "Other.", "<think>\nHmm."),
    "turn dropped": (keep(0, 3, 4), 2, "second", "first"),
    "summarised": (keep(0, then=["So far: little."]), 2, "So far: little.", "first"),
    "task summarised too": (keep(then=["So far: little."]), 1, "So far", "Find the bug."),
    "reply not echoed": (keep(0, 1, 2, then=["Again."]), 4, "Again.", '"b"'),
    "tools": (lambda agent: setattr(agent, "tools", [tool("grep")]), None, "grep", "weather"),
}


@pytest.mark.parametrize("name", REWRITES)
def test_a_change_starts_one_trace_and_names_its_first_message(served, name):
    change, first, has, lacks = REWRITES[name]
    agent = after_two_turns(served)
    change(agent)
    agent.step()
    assert has in served.engine.prompt()
    assert lacks not in served.engine.prompt()
    agent.tell("Go on.")
    agent.step()
    traces = finished(served, agent.rollout)
    assert shape(traces) == [(None, 2), ("rewrite", 2)]
    boundary = traces[1].boundary.proto
    named = boundary.first_changed_message if boundary.HasField("first_changed_message") else None
    assert (named, boundary.tools_changed) == (first, name == "tools")
    assert traces[0].conversation_id == traces[1].conversation_id


@pytest.mark.parametrize("name", ["system", "task", "old result", "tools"])
def test_replies_keep_their_sampled_tokens_through_a_rewrite(served, name):
    agent = after_two_turns(served)
    without_reasoning(agent)
    REWRITES[name][0](agent)
    agent.step()
    *before, last = served.engine.log
    for entry in before:
        assert str(entry.ids)[1:-1] in str(last.prompt)


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize("stream", [False, True])
def test_each_rewrite_adds_one_trace(served, kind, stream):
    agent = after_two_turns(served, kind, stream)
    served.engine.say(*(said("", path) for path in "cdef"))
    for _ in range(2):
        del agent.history[1:3]
        agent.step()
        agent.step()
    assert shape(finished(served, agent.rollout)) == [(None, 2), ("rewrite", 2), ("rewrite", 2)]


def test_reasoning_may_be_left_out_and_come_back_even_across_a_rewrite(served):
    agent = after_two_turns(served)
    thoughts = [message["reasoning_content"] for message in replies(agent)]
    without_reasoning(agent)
    agent.history[0]["content"] = "Fix it."
    agent.step()
    for message, thought in zip(replies(agent), thoughts, strict=False):
        message["reasoning_content"] = thought
        agent.tell("More.")
        agent.step()
    assert shape(finished(served, agent.rollout)) == [(None, 2), ("rewrite", 3)]


def test_an_edit_is_a_rewrite_however_the_reply_before_it_was_first_echoed(served):
    agent = OpenAIAgent(served.client.start_rollout())
    served.engine.say(said("", "a"), said("", "b"))
    agent.step()
    thought = agent.history[1].pop("reasoning_content")
    agent.step()
    agent.history[1]["reasoning_content"], agent.history[2]["content"] = thought, "[cleared]"
    agent.step()
    assert shape(finished(served, agent.rollout)) == [(None, 2), ("rewrite", 1)]


@pytest.mark.parametrize("kind", AGENTS)
def test_a_harness_may_compact_its_own_history_after_a_compaction(served, kind):
    agent = kind(served.client.start_rollout(strategy=CLEARING))
    for turn in range(9):
        if turn == 5:
            agent.history[1:7] = [user("So far: little.")]
        served.engine.say(said("", str(turn)))
        agent.step(f"result {turn}" * 20)
        if turn == 5:
            sent = ("So far: little.", "result 3", "result 4")
            assert all(text in served.engine.prompt() for text in sent)
            assert "result 2" not in served.engine.prompt()
    traces = shape(finished(served, agent.rollout))
    assert traces == [(None, 3), ("compaction", 2), ("rewrite", 3), ("compaction", 1)]


@pytest.mark.parametrize("name", ["old result", "old reasoning", "tools"])
def test_the_strict_setting_refuses_a_rewrite_and_the_rollout_goes_on(served, name):
    agent = after_two_turns(served, refuse_rewrites=True)
    before = copy.deepcopy(agent.history)
    REWRITES[name][0](agent)
    with pytest.raises(openai.BadRequestError, match=r"from message [23]|the tools") as caught:
        agent.step()
    assert caught.value.code == "rewrite_refused"
    agent.history, agent.tools = before, TOOLS
    agent.step()
    assert shape(finished(served, agent.rollout)) == [(None, 3)]


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize("steps", [CLEARING["steps"], [{"summarize": {"keep": 1}}]])
def test_the_compacted_context_continues_behind_a_full_history(served, kind, steps):
    strategy = CLEARING | {"steps": steps}
    agent = kind(served.client.start_rollout(strategy=strategy, refuse_rewrites=True))
    summarizes = "summarize" in steps[0]
    for turn in range(6):
        served.engine.say(*[said("A summary.")] * (summarizes and turn == 3), said("", str(turn)))
        agent.step(f"result {turn}" * 20)
    assert "result 0" in str(agent.history)
    assert "result 0" not in served.engine.prompt()
    assert shape(finished(served, agent.rollout)) == [(None, 3 + summarizes), ("compaction", 3)]


@pytest.mark.parametrize("step", [{"clear_tool_results": {"keep": 1}}, {"summarize": {"keep": 0}}])
def test_dropping_the_reply_of_a_call_that_compacted_compacts_again(served, step):
    """As mini-swe-agent does after a format error. Uncompacted, the prompt might not fit."""
    agent = after_two_turns(served, strategy={"trigger": {"every_calls": 2}, "steps": [step]})
    summary = [said("A summary.")] * ("summarize" in step)
    served.engine.say(*summary, said("", "c"), *summary, said("", "d"))
    agent.step("third")
    agent.history[-2:] = [user("That was no valid call.")]
    agent.step("fourth")
    assert "first" not in served.engine.prompt()
    assert "no valid call" in served.engine.prompt()
    traces = finished(served, agent.rollout)
    assert (traces[-1].boundary.kind, len(traces[-1].boundary.steps)) == ("rewrite", 1)
    assert command(["verify", agent.rollout.rollout_id, "--address", served.address]) == 0


def test_a_rewrite_is_never_a_compaction(served):
    agent = after_two_turns(served, strategy=CLEARING | {"trigger": {"every_calls": 2}})
    agent.history[0]["content"] = "Fix it."
    agent.step()
    assert "first" in served.engine.prompt()
    assert shape(finished(served, agent.rollout)) == [(None, 2), ("rewrite", 1)]


@pytest.mark.parametrize(
    ("other", "boundary"),
    [
        ({"prompt": "You search."}, None),
        ({"task": "Search.", "tools": TOOLS[:1]}, None),
        ({"task": "Search."}, "rewrite"),
    ],
)
def test_interleaved_agents_each_keep_their_trace(served, other, boundary):
    rollout = served.client.start_rollout()
    main, helper = OpenAIAgent(rollout), AnthropicAgent(rollout, **other)
    served.engine.say(*[said("", "same")] * 7)
    for agent in (main, helper, main, helper, helper, main, main):
        agent.step()
    assert shape(finished(served, rollout)) == [(None, 4), (boundary, 3)]


def test_a_request_without_tools_gets_the_rollouts(served):
    agent = OpenAIAgent(served.client.start_rollout(tools=TOOLS), tools=openai.omit)
    agent.step()
    assert "weather" in served.engine.prompt()
    agent.tools = TOOLS
    agent.tell("More.")
    agent.step()
    assert shape(finished(served, agent.rollout)) == [(None, 2)]


def test_a_history_outlives_the_server_and_rewrites_are_counted(served, new_store):
    ports = {"http_port": free_port(), "metrics_port": free_port()}
    server = (served.model, served.engine, new_store())
    with running(*server, **ports) as first:
        agent = after_two_turns(first)
    with running(*server, **ports) as second:
        agent.step()
        agent.history[0]["content"] = "Fix it."
        agent.tell("More.")
        agent.step()
        metrics = httpx.get(f"http://127.0.0.1:{ports['metrics_port']}/metrics").text
        rollout = second.client.resume_rollout(agent.rollout.rollout_id)
        assert shape(finished(second, rollout)) == [(None, 3), ("rewrite", 1)]
    assert 'compaction_boundaries_total{kind="rewrite"} 1.0' in metrics


@pytest.mark.parametrize("seed", range(6))
def test_whatever_a_harness_does_the_model_sees_its_history_and_each_reply_trains_once(
    served, seed
):
    """Few distinct texts, so that equal messages and replies are common."""
    rng, agent = random.Random(seed), OpenAIAgent(served.client.start_rollout())
    earlier = []
    for _ in range(25):
        move = rng.random()
        if move < 0.15 and earlier:
            agent.history = copy.deepcopy(rng.choice(earlier))
        elif move < 0.3 and len(agent.history) > 2:
            del agent.history[(at := rng.randrange(1, len(agent.history) - 1, 2)) : at + 2]
        elif move < 0.45:
            rng.choice(agent.history)["content"] = rng.choice("abxy")
        elif move < 0.55:
            agent.tools = rng.choice([TOOLS, TOOLS[:1]])
        earlier.append(copy.deepcopy(agent.history))
        served.engine.say(f"{rng.choice('xy')}<|im_end|>")
        request = copy.deepcopy(agent.request())
        agent.step()
        assert served.engine.prompt() == served.model.render(request["messages"], agent.tools)
        agent.tell(rng.choice("ab"))
    assert sum(calls for _, calls in shape(finished(served, agent.rollout))) == 25
