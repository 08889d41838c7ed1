"""The vLLM engine against the scripted one. tests/integration runs it against a real server."""

import time

import pytest

from compaction import EngineFailedError, InvalidRequestError, LogprobModeError, UnavailableError
from tests.support.engine import Say, ScriptedEngine
from tests.support.models import SMOL3
from tests.support.stack import free_port, running, user

SHAPES = ["token_id", "token", "rust", "completions"]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_route_and_shape_gives_the_engines_ids_and_logprobs(start, shape):
    stack = start(engine={"shape": shape})
    reply = stack.client.start_rollout().generate([user("U")])
    (logged,) = stack.engine.log

    assert (reply.token_ids.tolist(), reply.logprobs.tolist()) == (logged.ids, logged.logprobs)
    assert ("prompt" in logged.settings) == (shape == "completions")
    unset = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    unset |= {"presence_penalty": 0, "frequency_penalty": 0, "seed": None, "n": 1, "logprobs": 0}
    assert unset.items() <= logged.settings.items()
    assert logged.settings["max_tokens"] == 32768 - len(logged.prompt)
    assert logged.settings["stop_token_ids"] == sorted(
        map(stack.model.id, stack.model.facts["stops"])
    )


def test_the_rollouts_sampling_is_laid_over_the_servers(start):
    stack = start(sampling={"temperature": 0.5, "top_k": 7, "stop": ["a"]})
    rollout = stack.client.start_rollout(sampling={"top_k": -1, "max_tokens": 9, "stop": ["zz"]})
    rollout.generate([user("U")])
    rollout.generate([user("U")], max_tokens=2)

    sent = [logged.settings for logged in stack.engine.log]
    assert [(s["temperature"], s["top_k"], s["stop"], s["max_tokens"]) for s in sent] == [
        (0.5, 0, ["zz"], 9),
        (0.5, 0, ["zz"], 2),
    ]


def test_one_seed_gives_each_call_its_own_and_the_same_again(qwen):
    for name in ("seeded-a", "seeded-b", "seeded-a"):
        rollout = qwen.client.start_rollout(name, sampling={"seed": 1})
        rollout.generate([user("U")])
        rollout.generate([user("U")])
        rollout.finish()
        qwen.client.delete_rollouts(rollout_ids=[name])
    seeds = [logged.settings["seed"] for logged in qwen.engine.log]
    assert len(set(seeds)) == 4
    assert seeds[:2] == seeds[4:]


def choice(**fields):
    return lambda reply: reply["choices"][0].update(fields)


def first_logprob(**fields):
    return lambda reply: reply["choices"][0]["logprobs"]["content"][0].update(fields)


def only(token_id, count=1):
    content = [{"token_id": token_id, "logprob": -1.0}] * count

    def spoil(reply):
        choice(token_ids=[token_id] * count, logprobs={"content": content}, weight_versions=[])(
            reply
        )
        reply["usage"]["completion_tokens"] = count

    return spoil


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            choice(logprobs={"content": [{"token_id": 1, "logprob": -1}]}),
            "3 token ids but 1 logprobs",
        ),
        (lambda reply: reply["usage"].update(prompt_tokens=5), "counted 5 prompt tokens"),
        (lambda reply: reply["usage"].update(completion_tokens=9), "counted 9 sampled tokens"),
        (choice(prompt_token_ids=[1, 2]), "did not echo the prompt"),
        (choice(token_ids=None), "no token ids"),
        (choice(logprobs=None), "no logprobs"),
        (choice(finish_reason="error"), "'error'"),
        (choice(weight_versions=[{"version": "v", "start": 0, "end": 99}]), "weight version"),
        (first_logprob(token_id=77), "other tokens"),
        (first_logprob(logprob=-9999.0), "not finite"),
        (first_logprob(logprob=12.5), "logits"),
        (first_logprob(logprob=float("nan")), "not valid"),
        (only(10**6), "outside the vocabulary"),
        (only(5, count=0), "no tokens"),
        (only(5, count=11), "at most 10"),
        (lambda reply: reply["choices"].extend(reply["choices"]), "not valid"),
        (lambda reply: b"<html>A proxy's page</html>", "not valid"),
    ],
)
def test_a_reply_that_fails_a_check_fails_the_call_and_stores_nothing(qwen, spoil, cause):
    qwen.engine.say(Say(spoil=spoil))
    rollout = qwen.client.start_rollout(sampling={"max_tokens": 10})
    with pytest.raises(EngineFailedError, match=cause):
        rollout.generate([user("U")])
    assert qwen.client.get_rollout(rollout.rollout_id).call_count == 0
    assert rollout.generate([user("U")]).content == "Fine."


@pytest.mark.parametrize(
    ("say", "error"),
    [
        (Say(status=400), EngineFailedError),
        (Say(status=500), EngineFailedError),
        (Say(status=502), UnavailableError),
    ],
)
def test_an_engine_that_is_away_is_told_from_one_that_fails(qwen, say, error):
    qwen.engine.say(say)
    with pytest.raises(error):
        qwen.client.start_rollout().generate([user("U")])


RESHAPING = [
    {"temperature": 0.7},
    {"temperature": 0},
    {"top_p": 0.9},
    {"top_k": 5},
    {"min_p": 0.1},
    {"repetition_penalty": 1.1},
    {"presence_penalty": 0.5},
    {"frequency_penalty": 0.5},
]


def test_raw_logprobs_are_refused_with_reshaped_sampling_unless_chosen(start):
    stack = start(engine={"processed": False})
    stack.client.start_rollout().generate([user("U")])
    for sampling in RESHAPING:
        with pytest.raises(LogprobModeError, match="--logprobs-mode processed_logprobs"):
            stack.client.start_rollout(sampling=sampling)

    rollout = stack.client.start_rollout(sampling={"temperature": 0.7, "raw_logprobs": True})
    reply = rollout.generate([user("U")])
    assert stack.client.get_call(rollout.rollout_id, reply.call_id).logprob_mode == "raw"


def test_processed_logprobs_are_refused_when_raw_ones_were_chosen(qwen):
    with pytest.raises(LogprobModeError, match="--logprobs-mode raw_logprobs"):
        qwen.client.start_rollout(sampling={"temperature": 0.7, "raw_logprobs": True})


def test_the_server_does_not_start_if_its_own_sampling_needs_another_mode(start):
    with pytest.raises(LogprobModeError):
        start(engine={"processed": False}, sampling={"top_p": 0.9})


def test_an_engine_that_comes_back_in_another_mode_is_noticed(start):
    stack = start(engine={"port": free_port()})
    rollout = stack.client.start_rollout(sampling={"temperature": 0.7})
    rollout.generate([user("U")])
    stack.engine.close()
    with pytest.raises(UnavailableError, match="is away"):
        rollout.generate([user("V")])
    with (
        ScriptedEngine(stack.model, processed=False, port=stack.engine.port),
        pytest.raises(LogprobModeError),
    ):
        rollout.generate([user("V")])


def test_an_engine_with_another_tokenizer_is_refused(models, tmp_path):
    with (
        ScriptedEngine(models("nemotron_3_nano", SMOL3)) as engine,
        pytest.raises(InvalidRequestError, match="tokenizer is not that of"),
        running(models("qwen3"), engine, tmp_path / "a.db"),
    ):
        pass


def test_an_engine_that_never_comes_is_named_without_its_password(start):
    url = f"http://me:secret@127.0.0.1:{free_port()}"
    with pytest.raises(UnavailableError, match=r"at http://127\.0\.0\.1:\d+/ is away") as failure:
        start(engines=[url], engine_wait_seconds=0.1)
    assert "secret" not in str(failure.value)


def test_the_engines_key_comes_from_the_environment(start, monkeypatch):
    with pytest.raises(EngineFailedError, match="VLLM_API_KEY"):
        start(engine={"key": "k"})
    monkeypatch.setenv("VLLM_API_KEY", "k")
    assert (
        start(engine={"key": "k"}).client.start_rollout().generate([user("U")]).content == "Fine."
    )


def test_a_rollout_stays_on_one_of_several_engines(models, tmp_path):
    model = models("qwen3")
    with (
        ScriptedEngine(model) as a,
        ScriptedEngine(model) as b,
        running(model, a, tmp_path / "a.db", engines=[a.url, f"{b.url}/v1"]) as stack,
    ):
        for number in range(30):  # Their homes depend on the ports, so a few could share one.
            rollout = stack.client.start_rollout(f"r{number}")
            rollout.generate([user(f"U{number}")])
            rollout.generate([user("V")])
    first_turns = [{tuple(logged.prompt[:6]) for logged in engine.log} for engine in (a, b)]
    assert all(first_turns)
    assert first_turns[0].isdisjoint(first_turns[1])


def test_an_engine_that_restarts_unseen_in_another_mode_is_noticed(start, monkeypatch):
    monkeypatch.setattr("compaction.engines.http._TRUSTED_SECONDS", 0.2)
    stack = start()
    rollout = stack.client.start_rollout(sampling={"temperature": 0.7})
    rollout.generate([user("U")])
    stack.engine.processed = False
    time.sleep(0.3)
    with pytest.raises(LogprobModeError):
        rollout.generate([user("V")])
