"""Both dialects through the vendors' own SDKs: replies, streams, settings and errors."""

import threading

import httpx
import pytest

from compaction.api import http
from tests.support.agents import (
    AGENTS,
    SYSTEM,
    TASK,
    AnthropicAgent,
    OpenAIAgent,
    finished,
    said,
    shape,
)
from tests.support.engine import Say
from tests.support.stack import TOOLS, result, system, user

both = pytest.mark.parametrize("kind", AGENTS)
streams = pytest.mark.parametrize("stream", [False, True])


@both
@streams
def test_a_tool_loop_is_one_trace(served, kind, stream):
    rollout = served.client.start_rollout()
    agent = kind(rollout, stream)
    served.engine.say(said("Two files.", "a", "b"), said("", "c"), said("Done.", thought="So."))
    first, second, last = agent.step("A", "B"), agent.step(), agent.step()

    assert (first.text, first.reasoning, second.text) == ("Two files.", "Hmm.", "")
    assert [call[1:] for call in first.calls] == [("read", {"path": p, "lines": 5}) for p in "ab"]
    assert (last.text, last.reasoning, last.calls) == ("Done.", "So.", [])
    stops = {OpenAIAgent: ("tool_calls", "stop"), AnthropicAgent: ("tool_use", "end_turn")}
    assert (first.stop, last.stop) == stops[kind]
    usages = [(len(entry.prompt), len(entry.ids)) for entry in served.engine.log]
    assert [first.usage, second.usage, last.usage] == usages
    assert shape(finished(served, rollout)) == [(None, 3)]


@pytest.mark.parametrize("strategy", [None, "drop-history-reasoning"])
def test_every_door_gives_the_same_tokens(served, strategy):
    script = [said("Lookíng.", "a", "b"), said("Found."), said("Bye.")]
    rollout = served.client.start_rollout(tools=TOOLS, strategy=strategy)
    served.engine.say(*script)
    a, b = rollout.generate([system(SYSTEM), user(TASK)]).tool_calls
    rollout.generate([result("A\0<think>", a), result("", b)])
    rollout.generate([user("Thanks.")])
    expected = [served.shown(trace) for trace in finished(served, rollout)]
    assert len(expected) == 1 + bool(strategy)
    prompts = [entry.prompt for entry in served.engine.log]

    for kind in AGENTS:
        agent = kind(served.client.start_rollout(strategy=strategy))
        served.engine.say(*script)
        agent.step("A\0<think>", "")
        agent.step()
        agent.tell("Thanks.")
        agent.step()
        assert [entry.prompt for entry in served.engine.log[-3:]] == prompts
        assert [served.shown(trace) for trace in finished(served, agent.rollout)] == expected


@both
@streams
def test_a_cut_reply_says_so_and_can_be_answered(served, kind, stream):
    agent = kind(served.client.start_rollout(), stream)
    served.engine.say(said("Long. " * 50))
    assert agent.step(max_tokens=20).stop in ("length", "max_tokens")
    with pytest.raises(kind.errors.BadRequestError, match=r"was cut|prefilled"):
        agent.step()
    agent.tell("Shorter.")
    agent.step()
    assert len(served.engine.log[0].ids) == 20
    assert shape(finished(served, agent.rollout)) == [(None, 2)]


def test_a_stop_string_ends_the_text(served):
    rollout = served.client.start_rollout()
    served.engine.say("One. END", "Two. END")
    assert OpenAIAgent(rollout).step(stop="END").text == "One. "
    reply = AnthropicAgent(rollout).create(stop_sequences=["never", "END"]).parse()
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")


@both
def test_a_malformed_tool_call_comes_as_text_and_its_echo_matches(served, kind):
    agent = kind(served.client.start_rollout())
    served.engine.say('Here.\n<tool_call>\n{"name": oops}\n</tool_call><|im_end|>')
    seen = agent.step()
    assert ('{"name": oops}' in seen.text, seen.calls) == (True, [])
    agent.tell("That does not parse.")
    agent.step()
    assert shape(finished(served, agent.rollout)) == [(None, 2)]


def test_the_model_learns_that_a_tool_failed(served):
    agent = AnthropicAgent(served.client.start_rollout())
    served.engine.say(said("", "a"))
    agent.step("No such file.")
    agent.history[-1]["content"][0]["is_error"] = True
    agent.history[-1]["content"].append({"type": "text", "text": "Try again."})
    agent.step()
    assert "Error: No such file.\n</tool_response>" in served.engine.prompt()
    assert "user\nTry again." in served.engine.prompt()


def test_count_tokens_gives_the_next_prompt_and_records_nothing(served):
    agent = AnthropicAgent(served.client.start_rollout())
    served.engine.say(said("", "a"), said("", "b"))
    for _ in range(3):
        counted = agent.sdk.messages.count_tokens(**agent.request()).input_tokens
        assert agent.step().usage[0] == counted
    assert shape(finished(served, agent.rollout)) == [(None, 3)]


@both
def test_the_models_are_the_rollouts_model(served, kind):
    agent = kind(served.client.start_rollout())
    (card,) = agent.sdk.models.list()
    assert card.id == agent.sdk.models.retrieve("a/b").id == agent.create().parse().model
    assert card.id == served.client.get_rollout(agent.rollout.rollout_id).settings.model


@both
@streams
def test_pinned_sampling_wins_and_the_override_is_visible(served, kind, stream):
    rollout = served.client.start_rollout(sampling={"temperature": 0.7, "max_tokens": 50})
    asked = {"temperature": 0, "top_p": 1, "seed": 3}
    response = kind(rollout).create(max_tokens=2, extra_body=asked, stream=stream)
    response.http_response.read()
    assert response.headers[http.OVERRIDDEN] == "max_tokens, seed, temperature"
    used = served.engine.log[0].settings
    assert (used["temperature"], used["max_tokens"], used.get("seed")) == (0.7, 50, None)
    (call,) = served.client.list_calls(rollout.rollout_id)
    assert call.proto.overridden == ["max_tokens", "seed", "temperature"]


def test_constraints_that_sdks_set_unasked_are_visibly_overridden(served):
    rollout = served.client.start_rollout()
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert OpenAIAgent(rollout, tools=strict).create().headers[http.OVERRIDDEN] == "strict"
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert AnthropicAgent(rollout).create(thinking=thinking).headers[http.OVERRIDDEN] == "thinking"


def test_fields_that_change_nothing_are_accepted(served):
    neutral = {"n": 1, "tool_choice": "auto", "logprobs": False, "user": "u", "temperature": 1}
    agent = OpenAIAgent(served.client.start_rollout())
    response = agent.create(**neutral, max_completion_tokens=9, extra_body={"novel": None})
    assert http.OVERRIDDEN not in response.headers
    assert served.engine.log[0].settings["max_tokens"] == 9


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        (OpenAIAgent, "n", 2),
        (OpenAIAgent, "tool_choice", "required"),
        (OpenAIAgent, "tool_choice", "none"),
        (OpenAIAgent, "parallel_tool_calls", False),
        (OpenAIAgent, "response_format", {"type": "json_object"}),
        (OpenAIAgent, "logit_bias", {"5": 1}),
        (OpenAIAgent, "logprobs", True),
        (OpenAIAgent, "reasoning_effort", "low"),
        (OpenAIAgent, "guided_regex", "a+"),
        (OpenAIAgent, "chat_template_kwargs", {"enable_thinking": False}),
        (OpenAIAgent, "max_tokens", 0),
        (AnthropicAgent, "tool_choice", {"type": "any"}),
        (AnthropicAgent, "thinking", {"type": "disabled"}),
        (AnthropicAgent, "output_config", {"format": {"type": "json_schema", "schema": {}}}),
        (AnthropicAgent, "tools", [{"type": "bash_20250124", "name": "bash"}]),
        (AnthropicAgent, "context_management", {"edits": [{"type": "clear_tool_uses_20250919"}]}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, kind, field, value):
    with pytest.raises(kind.errors.BadRequestError, match=field):
        kind(served.client.start_rollout()).create(extra_body={field: value})
    assert not served.engine.log


@both
def test_template_options_pass_as_pinned_and_history_flags_get_the_rejection(served, kind):
    pinned = {"enable_thinking": False}
    agent = kind(served.client.start_rollout(chat_template_kwargs=pinned))
    with pytest.raises(kind.errors.BadRequestError, match="drop-history-reasoning"):
        agent.step(extra_body={"chat_template_kwargs": {"truncate_history_thinking": True}})
    agent.step(extra_body={"chat_template_kwargs": pinned | {"truncate_history_thinking": False}})
    assert served.engine.prompt().endswith("<think>\n\n</think>\n\n")


@both
@streams
def test_an_overflow_has_the_vendors_status_and_words(served, kind, stream):
    agent = kind(served.client.start_rollout(), stream)
    agent.step()
    agent.tell("word " * 33_000)
    with pytest.raises(kind.errors.BadRequestError) as caught:
        agent.step()
    if kind is OpenAIAgent:
        assert caught.value.code == "context_length_exceeded"
        assert "This model's maximum context length is 32768 tokens" in caught.value.message
    else:
        assert caught.value.body["error"]["type"] == "invalid_request_error"
        assert caught.value.body["error"]["message"].startswith("prompt is too long")
    agent.history[-1] = user("Less.")
    agent.step()
    assert shape(finished(served, agent.rollout)) == [(None, 2)]


@both
def test_a_long_generation_is_kept_alive(served, kind, monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_SECONDS", 0.02)
    agent, hold = kind(served.client.start_rollout(), True, timeout=1), threading.Event()
    served.engine.say(Say(said("Late."), hold=hold))
    threading.Timer(1.3, hold.set).start()
    assert agent.step().text == "Late."


@both
def test_an_error_after_a_stream_began_is_an_event(served, kind, monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_SECONDS", 0.02)
    agent = kind(served.client.start_rollout())
    held = served.engine.say(Say(hold=threading.Event()))
    events = agent.create(stream=True).parse()
    assert held.started.wait(30)
    agent.rollout.finish(reward=0.0)
    with pytest.raises(kind.errors.APIError, match="finished"):
        list(events)


@both
def test_a_key_opens_its_own_rollout_and_no_other(served, kind):
    mine, other = served.client.start_rollout(), served.client.start_rollout()
    agent = kind(mine)
    agent.step()
    assert not list(served.client.list_calls(other.rollout_id))
    for wrong in ("none", mine.api_key[:-2], mine.api_key[:-6] + other.api_key[43:]):
        with pytest.raises(kind.errors.AuthenticationError):
            kind(mine, api_key=wrong).step()
    mine.finish(reward=1.0)
    agent.tell("More.")
    with pytest.raises(kind.errors.BadRequestError, match="finished"):
        agent.step()
    served.client.delete_rollouts(rollout_ids=[mine.rollout_id])
    served.client.start_rollout(mine.rollout_id)
    with pytest.raises(kind.errors.AuthenticationError):
        agent.step()


def test_another_endpoint_is_told_which_there_are(served):
    rollout = served.client.start_rollout()
    url, headers = f"{rollout.openai_base_url}/responses", {"x-api-key": rollout.api_key}
    response = httpx.post(url, json={}, headers=headers)
    assert response.status_code == 404
    assert "/v1/chat/completions" in response.json()["error"]["message"]
