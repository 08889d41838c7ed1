"""Retries, repeats, and replies that never arrive, over HTTP."""

import json
import threading
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from compaction import v1 as pb
from compaction.core.errors import UnavailableError
from compaction.store import calls as stored_calls
from tests.support.agents import AGENTS, OpenAIAgent, finished, said, shape
from tests.support.engine import Say
from tests.support.stack import free_port, scrape, wait_until

both = pytest.mark.parametrize("kind", AGENTS)


def calls(served, agent):
    return len(list(served.client.list_calls(agent.rollout.rollout_id)))


def heads(served, agent):
    request = pb.GetRolloutRequest(rollout_id=agent.rollout.rollout_id)
    return [head.call_id for head in served.stub.GetRollout(request).heads]


def started(served, kind=OpenAIAgent, **options):
    agent = kind(served.client.start_rollout(), **options)
    agent.step(timeout=30)
    agent.tell("Next.")
    return agent


def abandon(served, agent, stream=False, headers=()):
    """The agent hangs up on a call, which commits after that."""
    slow, before = served.engine.held(said("Lost.")), calls(served, agent)
    path = "/v1/chat/completions" if isinstance(agent, OpenAIAgent) else "/v1/messages"
    body = json.dumps(agent.request() | {"stream": stream})
    with closing(HTTPConnection(agent.sdk.base_url.host, agent.sdk.base_url.port)) as connection:
        connection.request(
            "POST", path, body, {"x-api-key": agent.rollout.api_key, **dict(headers)}
        )
        assert slow.started.wait(30)
    commit_unseen(served, agent, slow, before)


def commit_unseen(served, agent, slow, before):
    agent.sdk.models.list()  # By its answer, the server has seen the other connection close.
    slow.hold.set()
    wait_until(lambda: calls(served, agent) > before)


@both
@pytest.mark.parametrize("stream", [False, True])
def test_an_sdks_retry_joins_the_generation(start, threads, kind, stream):
    served = start(http_port=0, metrics_port=(port := free_port()))
    agent = started(served, kind, stream=stream, max_retries=8, timeout=0.2)
    slow, asking = served.engine.held(said("Slow.")), threads.submit(agent.step)
    wait_until(lambda: scrape(port)["retries_total"] or asking.done())
    slow.hold.set()
    assert asking.result().text == "Slow."
    assert shape(finished(served, agent.rollout)) == [(None, 2)]
    assert len(served.engine.log) == 2


@both
def test_a_retry_replays_a_reply_that_was_lost_on_the_way(served, kind):
    agent = started(served, kind)
    served.engine.say(said("Once."), said("Twice."))
    first, _ = agent.ask()
    assert agent.step(extra_headers={"x-stainless-retry-count": "1"}) == first
    assert shape(finished(served, agent.rollout)) == [(None, 2)]


@both
def test_a_deliberate_repeat_is_a_new_sample_on_a_branch(served, kind):
    agent = started(served, kind)
    served.engine.say(said("One."), said("Two."))
    assert (agent.ask()[0].text, agent.step().text) == ("One.", "Two.")
    agent.tell("Go on.")
    agent.step()
    assert shape(finished(served, agent.rollout)) == [(None, 2), ("branch", 2)]


def test_a_repeat_of_a_first_call_is_a_branch_and_either_reply_can_go_on(served):
    agent = OpenAIAgent(served.client.start_rollout(refuse_rewrites=True))
    served.engine.say(said("One."), said("Two."))
    (_, first), _ = agent.ask(), agent.ask()
    agent.history.append(first)
    agent.tell("Go on.")
    agent.step()
    assert shape(finished(served, agent.rollout)) == [(None, 2), ("branch", 1)]


def test_samples_that_differ_only_in_reasoning_are_told_apart_by_it(served):
    agent = started(served)
    served.engine.say(said("Same.", thought="Left."), said("Same.", thought="Right."))
    (_, first), _ = agent.ask(), agent.ask()
    agent.history.append(first)
    agent.tell("Go on.")
    agent.step()
    assert "Left." in served.engine.prompt()


def test_equal_requests_at_once_are_separate_samples(served, threads):
    agent = started(served)
    slow = [served.engine.held(said(text)) for text in "AB"]
    asking = [threads.submit(agent.ask) for _ in slow]
    assert all(say.started.wait(30) for say in slow)
    for say in slow:
        say.hold.set()
    assert {future.result()[0].text for future in asking} == {"A", "B"}
    assert shape(finished(served, agent.rollout)) == [(None, 2), ("branch", 1)]


@both
def test_an_idempotency_key_replays_its_call_and_refuses_another_body(served, kind):
    agent, keyed = started(served, kind), {"extra_headers": {"Idempotency-Key": "k"}}
    served.engine.say(said("Once."), said("Twice."))
    assert agent.ask(**keyed)[0] == agent.step(**keyed)
    agent.tell("Other.")
    with pytest.raises(kind.errors.BadRequestError, match="another body"):
        agent.step(**keyed)
    assert shape(finished(served, agent.rollout)) == [(None, 2)]


@both
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_was_never_delivered_is_not_trained(served, kind, stream):
    agent = started(served, kind)
    abandon(served, agent, stream)
    assert shape(finished(served, agent.rollout)) == [(None, 1)]


def test_a_stream_that_is_left_after_it_began_is_not_trained(served, monkeypatch):
    monkeypatch.setattr("compaction.api.http.KEEP_ALIVE_SECONDS", 0.02)
    agent = started(served)
    slow = served.engine.held(said("Lost."))
    agent.create(stream=True).parse().close()
    assert slow.started.wait(30)
    commit_unseen(served, agent, slow, 1)
    assert shape(finished(served, agent.rollout)) == [(None, 1)]


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "k"}])
def test_asking_again_collects_an_undelivered_reply(served, headers):
    agent = started(served)
    abandon(served, agent, headers=headers)
    assert agent.step(extra_headers=headers).text == "Lost."
    assert shape(finished(served, agent.rollout)) == [(None, 2)]


def test_moving_on_from_an_undelivered_reply_is_no_rewrite(served):
    agent = started(served)
    abandon(served, agent)
    agent.tell("That timed out.")
    agent.step()
    traces = finished(served, agent.rollout)
    assert shape(traces) == [(None, 1), ("branch", 1)]
    assert not any("Lost." in served.shown(trace) for trace in traces)


def test_the_retry_of_a_failed_repeat_does_not_get_the_earlier_sample(served):
    agent = started(served, max_retries=1)
    served.engine.say(said("One."), Say(spoil=lambda reply: b"{}"), said("Two."))
    assert [agent.ask()[0].text for _ in range(2)] == ["One.", "Two."]


def test_a_failed_generation_leaves_nothing(served):
    agent = started(served)
    served.engine.say(Say(spoil=lambda reply: b"{}"))
    with pytest.raises(openai.InternalServerError):
        agent.step()
    agent.step()
    assert shape(finished(served, agent.rollout)) == [(None, 2)]


def test_a_rewrite_stays_one_if_its_first_reply_was_never_delivered(served):
    agent = started(served)
    agent.history[0]["content"] = "Fix it."
    abandon(served, agent)
    agent.step(max_tokens=500)
    assert shape(finished(served, agent.rollout)) == [(None, 1), ("rewrite", 1)]


@pytest.fixture
def outage(monkeypatch):
    """While it is set, the store cannot record a delivery."""
    away, real = threading.Event(), stored_calls.set_delivered

    def set_delivered(*arguments):
        if away.is_set():
            raise UnavailableError("The store is away.")
        real(*arguments)

    monkeypatch.setattr(stored_calls, "set_delivered", set_delivered)
    away.set()
    return away


def test_a_hang_up_while_the_store_is_away_is_recorded_before_the_finish(served, outage):
    agent = started(served)
    abandon(served, agent)
    outage.clear()
    assert shape(finished(served, agent.rollout)) == [(None, 1)]


def test_a_hang_up_while_the_store_is_away_is_recorded_once_it_is_back(served, outage):
    agent = started(served)
    before = heads(served, agent)
    abandon(served, agent)
    assert heads(served, agent) != before
    outage.clear()
    wait_until(lambda: heads(served, agent) == before, seconds=10)


def test_a_reply_whose_loss_is_not_recorded_yet_can_be_collected(served, outage):
    agent = started(served)
    abandon(served, agent)
    outage.clear()
    assert agent.step().text == "Lost."
    assert shape(finished(served, agent.rollout)) == [(None, 2)]


def test_moving_on_from_a_reply_whose_loss_is_not_recorded_yet_is_no_rewrite(
    start, outage, monkeypatch, caplog
):
    monkeypatch.setattr("compaction.service.deliveries._AGAIN_SECONDS", 600)
    stack = start(http_port=0)
    agent = started(stack)
    abandon(stack, agent)
    wait_until(lambda: "Cannot record yet" in caplog.text)
    outage.clear()
    agent.tell("That timed out.")
    agent.step()

    assert shape(finished(stack, agent.rollout)) == [(None, 1), ("branch", 1)]


def test_a_call_that_waits_its_turn_is_refused_when_its_rollout_finishes(start, threads):
    stack = start(http_port=0, metrics_port=(port := free_port()), limits={"calls_in_flight": 1})
    first, waiting, last = (OpenAIAgent(stack.client.start_rollout()) for _ in range(3))
    slow = stack.engine.held(said("Slow."))
    running = threads.submit(first.step)
    assert slow.started.wait(30)
    refused = threads.submit(waiting.step)
    wait_until(lambda: scrape(port)["calls_in_flight"] == 2)
    queued = threads.submit(last.step)
    wait_until(lambda: scrape(port)["calls_in_flight"] == 3)
    assert shape(finished(stack, waiting.rollout)) == [(None, 0)]
    assert refused.exception(30).code == "rollout_finished"
    slow.hold.set()
    assert (running.result(30).text, queued.result(30).stop) == ("Slow.", "stop")
    assert len(stack.engine.log) == 2
