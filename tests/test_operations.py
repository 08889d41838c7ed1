"""Metrics, logs, settings, draining and overload."""

import json
import os
from concurrent.futures import as_completed

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from compaction import Client, EngineFailedError, InvalidRequestError, UnavailableError
from compaction import v1 as pb
from compaction.v1.service_pb2_grpc import CompactionServiceStub
from tests.support.agents import OpenAIAgent
from tests.support.engine import Say, ScriptedEngine
from tests.support.stack import free_port, scrape, serve_process, user, wait_until

TOKEN, SECRET = "a-token-of-enough-length", "words-of-a-private-prompt"


def refuses(address, rollout):
    """With a deadline: a request that comes just as gRPC stops can wait out the whole drain."""
    request = pb.GetRolloutRequest(rollout_id=rollout.rollout_id)
    metadata = [("authorization", f"Bearer {TOKEN}")]
    with grpc.insecure_channel(address) as channel:
        asked = CompactionServiceStub(channel).GetRollout.future(request, 1, metadata)
        return asked.code() == grpc.StatusCode.UNAVAILABLE


def test_metrics_count_what_happened(start):
    stack = start(metrics_port=(port := free_port()))
    strategy = {"trigger": {"every_calls": 2}, "steps": [{"drop_turns": {"keep": 0}}]}
    rollout = stack.client.start_rollout(strategy=strategy)
    replies = [rollout.generate([user("U")], call_id=str(n)) for n in range(3)]
    rollout.branch(replies[1]).generate([user("U")], call_id="2")
    replies.append(rollout.generate([user("New")], replace_history=True))
    with pytest.raises(InvalidRequestError):
        rollout.generate([{"role": "nobody", "content": ""}])
    stack.client.start_rollout().finish()
    expected = {
        "calls_total action": 4,
        "tokens_total prompt": sum(len(call.prompt) for call in stack.engine.log),
        "tokens_total sampled": sum(len(call.ids) for call in stack.engine.log),
        "boundaries_total compaction": 1,
        "boundaries_total rewrite": 1,
        "boundaries_total branch": 0,
        "retries_total": 1,
        "errors_total " + InvalidRequestError.reason: 1,
        "cache_reads_total hit": 3,
        "engine_seconds_count": 4,
        "service_seconds_count": 4,
        "open_rollouts": 1,
        "calls_in_flight": 0,
    }
    found = scrape(port)
    assert {name: found[name] for name in expected} == expected


def test_remembered_bodies_count_in_the_cache_and_go_with_their_rollout(start):
    stack = start(http_port=0, metrics_port=(port := free_port()))
    agent = OpenAIAgent(stack.client.start_rollout())
    agent.history[0]["notes"] = "-" * 10**6
    agent.step()
    assert 10**6 < scrape(port)["cache_bytes"] < 2 * 10**6
    agent.rollout.finish()
    assert scrape(port)["cache_bytes"] < 10**5


def test_a_paused_engine_does_not_fail_liveness(start, threads):
    stack = start(metrics_port=(port := free_port()))
    rollout, stack.engine.paused = stack.client.start_rollout(), "hang"
    call = threads.submit(rollout.generate, [user("U")])
    wait_until(lambda: scrape(port)["calls_in_flight"])
    with grpc.insecure_channel(stack.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    stack.engine.paused = None
    assert call.result().content == "Fine."


@pytest.mark.parametrize("limit", [{"calls_waiting": 1}, {"bytes_waiting": 1500}])
def test_overload_queues_and_then_refuses(start, threads, limit):
    stack = start(limits={"calls_in_flight": 1, **limit})
    slow, question = stack.engine.held(), [user("U " * 500)]
    rollouts = [stack.client.start_rollout() for _ in range(3)]
    calls = {threads.submit(rollout.generate, question): rollout for rollout in rollouts}
    refused = next(as_completed(calls))
    with pytest.raises(UnavailableError, match=next(iter(limit))):
        refused.result()
    slow.hold.set()
    assert sorted(call.result().content for call in calls.keys() - {refused}) == ["Fine.", "Slow."]
    assert calls[refused].generate(question).content == "Fine."


def test_a_call_that_waits_its_turn_has_not_loaded_its_context(start, threads):
    limits = {"cache_bytes": 1, "tokens_in_flight": 1500}
    stack = start(limits=limits, metrics_port=(port := free_port()))
    rollouts = [stack.client.start_rollout() for _ in range(3)]
    for rollout in rollouts:
        rollout.generate(token_ids=[7] * 1000)
    slow = stack.engine.held()
    calls = [threads.submit(rollout.generate, token_ids=[7]) for rollout in rollouts]
    wait_until(lambda: slow.started.is_set() and scrape(port)["calls_in_flight"] == 3)
    assert scrape(port)["cache_reads_total miss"] == 1
    slow.hold.set()
    assert all(call.result().token_ids.size for call in calls)


def test_a_process_takes_settings_logs_no_secret_and_drains(models, tmp_path, threads, capfd):
    model, config = models("qwen3"), tmp_path / "config.yaml"
    sampling = {"max_tokens": 7}
    config.write_text(json.dumps({"model": "no", "store": "no", "sampling": sampling, "port": 1}))
    environment = os.environ | {
        "COMPACTION_MODEL": str(model.folder),
        "COMPACTION_STORE": "not-this-either",
        "COMPACTION_TOKEN": TOKEN,
        "COMPACTION_LOG_FORMAT": "json",
        "COMPACTION_HTTP_PORT": "0",
    }
    flags = ["--config", config, "--store", tmp_path / "test.db", "--port", 0]
    with (
        ScriptedEngine(model) as engine,
        serve_process(*flags, "--engine", engine.url, env=environment) as process,
        Client(process.address, token=TOKEN, retry_seconds=0) as client,
    ):
        rollout = client.start_rollout()
        engine.say(Say(status=500))
        with pytest.raises(EngineFailedError):
            rollout.generate([user(SECRET)])
        slow = engine.held()
        call = threads.submit(rollout.generate, [user(SECRET)])
        assert slow.started.wait(60)
        process.terminate()
        wait_until(lambda: refuses(process.address, rollout))
        slow.hold.set()
        assert call.result().content == "Slow."
        assert process.wait(60) == 0
    assert engine.log[-1].settings["max_tokens"] == 7
    assert (tmp_path / "test.db").exists()
    log = capfd.readouterr().err
    assert any(
        "Engine" in json.loads(line)["message"] for line in log.splitlines() if line[:1] == "{"
    )
    assert not any(secret in log for secret in (TOKEN, SECRET, rollout.api_key))
