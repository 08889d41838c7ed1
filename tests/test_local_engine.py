"""The in-process engine, on a real model."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from compaction import Client, RolloutFinishedError
from compaction import v1 as pb
from compaction.embedded import serving_in_thread
from tests.support import docs, forcing
from tests.support.forcing import TOLERANCE, play, trace_error
from tests.support.models import SMOL, tokenizer_file
from tests.support.stack import user

STORY = ["Tell a long story."]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    config = pb.ServerConfig(
        model=SMOL, store=str(tmp_path_factory.mktemp("store") / "a.db"), port=0
    )
    with serving_in_thread(config) as address, Client(address) as client:
        yield client


def test_logprobs_match_teacher_forcing_across_boundaries_and_flattening_does_not(client):
    traces = play(client)
    assert [t.boundary and t.boundary.kind for t in traces] == [None, "compaction", "compaction"]
    assert max(map(trace_error, traces)) < TOLERANCE
    assert (
        forcing.flattened_error(traces, Tokenizer.from_file(tokenizer_file(SMOL))) > 50 * TOLERANCE
    )


@pytest.mark.parametrize(
    ("sampling", "shape"),
    [
        ({"temperature": 0.6}, lambda scores: scores / 0.6),
        ({"temperature": 0.6, "top_k": 5, "raw_logprobs": True}, lambda scores: scores),
        ({"top_k": 5}, lambda scores: TopKLogitsWarper(5)(None, scores)),
        ({"top_p": 0.8}, lambda scores: TopPLogitsWarper(0.8)(None, scores)),
        ({"min_p": 0.2}, lambda scores: MinPLogitsWarper(0.2)(None, scores)),
        ({"temperature": 0}, lambda scores: TopKLogitsWarper(1)(None, scores)),
    ],
)
def test_logprobs_are_those_of_the_sampling_distribution_unless_raw_is_chosen(
    client, sampling, shape
):
    (trace,) = play(client, STORY, **sampling)
    assert trace_error(trace, shape) < TOLERANCE


def test_penalties_are_part_of_the_sampling_distribution(client):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.7}
    (trace,) = play(client, STORY, **penalties)
    ids, start = torch.tensor(trace.token_ids).long(), trace.spans[0].start

    def shape(scores):
        scores = scores.clone()
        for n in range(start, len(ids)):
            row = RepetitionPenaltyLogitsProcessor(1.3)(ids[None, :n], scores[None, n - 1])[0]
            counts = torch.bincount(ids[start:n], minlength=len(row))
            scores[n - 1] = row - 0.4 * (counts > 0) + 0.7 * counts
        return scores

    assert trace_error(trace, shape) < TOLERANCE < trace_error(trace)


def test_a_prompt_longer_than_one_prefill_is_exact(client):
    (trace,) = play(client, ["Sum these up: " + " ".join(map(str, range(320)))], max_tokens=3)
    assert trace.spans[0].start > 1024
    assert trace_error(trace) < TOLERANCE


def test_a_seed_repeats_a_rollout_but_not_its_neighbour(client):
    def sampled(name):
        rollout = client.start_rollout(name, sampling={"seed": 3, "max_tokens": 10})
        ids = rollout.generate([user(STORY[0])]).token_ids
        rollout.finish()
        client.delete_rollouts(rollout_ids=[name])
        return ids

    first = sampled("a")
    assert np.array_equal(first, sampled("a"))
    assert not np.array_equal(first, sampled("b"))


def test_a_stop_string_ends_the_reply(client):
    rollout = client.start_rollout(sampling={"temperature": 0, "stop": "ranc", "max_tokens": 20})
    reply = rollout.generate([user("What is the capital of France?")])
    assert (reply.text, reply.content) == ("The capital of France", "The capital of F")


def test_finishing_frees_the_engine_from_an_endless_generation(client, threads):
    endless = client.start_rollout(sampling={"frequency_penalty": -2, "temperature": 0})
    call = threads.submit(endless.generate, [user(STORY[0])])
    with pytest.raises(TimeoutError):
        call.result(1)
    endless.finish()
    assert isinstance(call.exception(), RolloutFinishedError)
    assert (
        client.start_rollout().generate([user("Hi")], max_tokens=1, timeout=60).usage.sampled_tokens
        == 1
    )


def test_logprobs_match_teacher_forcing_across_a_summary_and_within_it(client):
    step = {"keep": 1, "max_tokens": 60, "instructions": "Which fruit was it? Answer in one word."}
    strategy = {"trigger": {"every_calls": 3}, "steps": [{"summarize": step}]}
    rollout = client.start_rollout(
        "summary", strategy=strategy, sampling={"max_tokens": 12, "seed": 0}
    )
    for question in forcing.QUESTIONS:
        rollout.generate([user(question)])
    before, after = client.get_traces("summary")

    assert [span.purpose for span in before.spans] == ["action"] * 3 + ["summary"]
    assert before.loss_mask[before.spans[-1].start :].all()
    assert [step.name for step in after.boundary.steps] == ["summarize"]
    print(f"Largest logprob error: {max(trace_error(before), trace_error(after)):.1e}")
    assert max(trace_error(before), trace_error(after)) < TOLERANCE


def test_the_docs_embedded_service_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docs.run(*docs.blocks("serving.md"))
    assert (tmp_path / "compaction.db").exists()
