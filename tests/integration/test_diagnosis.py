"""Each cause of a gap, brought about on a real model."""

import copy

import numpy as np
import pytest
import torch

from compaction import Client, InvalidRequestError
from compaction import v1 as pb
from compaction.embedded import serving_in_thread
from compaction.engines.local import load_model, teacher_force
from compaction.training import diagnose
from tests.support.forcing import logits, play
from tests.support.models import SMOL


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "a.db"
    config = pb.ServerConfig(model=SMOL, store=str(store), port=0)
    with serving_in_thread(config) as address, Client(address) as client:
        yield client


@pytest.fixture(scope="module")
def traces(client):
    return play(client, max_tokens=24)


@pytest.fixture(scope="module")
def model():
    return load_model(SMOL)


@pytest.fixture(scope="module")
def trained(model, traces):
    """The model after one step of Adam."""
    trained = copy.deepcopy(model)
    ids = torch.tensor(traces[0].token_ids)[None].long()
    trained(ids, labels=ids).loss.backward()
    torch.optim.Adam(trained.parameters(), lr=2e-5).step()
    return trained


def forced(model, traces):
    return [np.array(teacher_force(model, trace.token_ids.tolist())) for trace in traces]


def tempered(traces, temperature, labels=slice(1, None)):
    for trace in traces:
        scores = (logits(trace.token_ids) / temperature).log_softmax(-1).numpy()
        yield np.r_[0, scores[np.arange(len(scores)), trace.token_ids[labels]]]


def check(traces, rows, cause, said=""):
    found = diagnose(traces, list(rows))
    print(f"{cause}: {found}")
    assert found.cause == cause
    assert said in found.explanation
    return found


def test_a_correct_trainer_agrees_whatever_it_has_outside_the_mask(model, traces):
    rows = [
        np.where(t.loss_mask, row, np.nan)
        for t, row in zip(traces, forced(model, traces), strict=True)
    ]
    assert check(traces, rows, "none").tokens == traces[0].rollout_trained_tokens
    rows[0][-1] = -np.inf
    check(traces, rows, "not_finite", "1 of")


def test_shifted_by_one(model, traces):
    rows = forced(model, traces)
    check(traces, [np.roll(row, -1) for row in rows], "shifted", "too early")
    check(traces, [np.roll(row, 1) for row in rows], "shifted", "too late")
    unshifted_labels = tempered(traces, 1, labels=slice(None, -1))
    check(traces, [np.roll(row, -1) for row in unshifted_labels], "shifted", "logits at position")


@pytest.mark.parametrize(("temperature", "way"), [(0.7, "lower"), (0.97, "lower"), (1.3, "higher")])
def test_the_trainer_has_another_temperature(traces, temperature, way):
    check(traces, tempered(traces, temperature), "temperature", way)


def test_the_trainer_leaves_the_sampling_out(client, model):
    cooled, cut = play(client, max_tokens=24, temperature=0.7), play(client, top_p=0.8)
    check(cooled, tempered(cooled, 0.7), "none")
    check(
        cooled,
        forced(model, cooled),
        "temperature",
        "higher than that of the logprobs (temperature=0.7)",
    )
    check(cut, forced(model, cut), "truncation", "top_p=0.8")


def test_stale_weights(traces, trained):
    check(traces, forced(trained, traces), "stale_weights")


def test_of_two_weight_versions_the_trainers_own_is_named(client, model, trained, traces):
    """Every other call is made to have been sampled by the newer weights."""
    mixed, rows = client.get_traces(traces[0].rollout_id), forced(trained, traces)
    for trace, row in zip(mixed, rows, strict=True):
        for number, span in enumerate(trace.proto.trace.spans):
            span.weight_versions.add(version=str(number), end=span.end - span.start)
            if number:
                span.logprobs = row[span.start : span.end].astype("<f4").tobytes()
    check(mixed, rows, "stale_weights", "version '1'")
    check(mixed, forced(model, traces), "stale_weights", "version '0'")


def test_traces_that_attend_to_those_before_their_boundary(model, traces):
    joined = np.array(teacher_force(model, np.concatenate([t.token_ids for t in traces]).tolist()))
    ends = np.cumsum([len(trace.token_ids) for trace in traces])
    check(traces, np.split(joined, ends[:-1]), "context")


def test_bfloat16_is_noise_and_hides_no_other_cause(model, traces):
    rounded = copy.deepcopy(model).to(torch.bfloat16)
    rows = forced(rounded, traces)
    check(traces, rows, "noise")
    check(traces, [np.roll(row, 1) for row in rows], "shifted")
    behind = traces[0].token_ids.tolist()
    late = [
        teacher_force(rounded, behind + t.token_ids.tolist())[len(behind) :] for t in traces[1:]
    ]
    check(traces, [rows[0], *late], "context")
    rounded.lm_head.register_forward_hook(lambda _, __, scores: scores / 0.8)
    check(traces, forced(rounded, traces), "temperature")


def test_rows_of_the_wrong_shape_are_refused(traces):
    with pytest.raises(InvalidRequestError, match="put a 0 before"):
        diagnose(traces, [trace.logprobs[1:] for trace in traces])
    with pytest.raises(InvalidRequestError, match="3 traces and 0 rows"):
        diagnose(traces, [])
    with pytest.raises(InvalidRequestError, match="no trained token"):
        diagnose([], [])
