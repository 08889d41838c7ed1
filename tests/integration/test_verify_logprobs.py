"""`compaction verify` recomputing a real model's logprobs, in-process and on a real vLLM."""

import json
import re
import shutil
import struct
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from compaction import Client
from compaction import v1 as pb
from compaction.embedded import serving_in_thread
from tests.integration.test_real_vllm import stock_vllm
from tests.support.commands import command, edit_call
from tests.support.forcing import play
from tests.support.images import SMOL_VLM, WHOLE, png, showing
from tests.support.models import SMOL
from tests.support.stack import user


@pytest.fixture
def serve(tmp_path, capsys):
    @contextmanager
    def serve(**settings):
        config = pb.ServerConfig(store=str(tmp_path / "a.db"), port=0, **{"model": SMOL} | settings)
        with serving_in_thread(config) as address, Client(address) as client:
            yield client, command(capsys, "verify", address)

    return serve


def largest(printed):
    """The tables' last two columns."""
    rows = re.findall(r"^ +[\d,]+ +\S+ +(\S+)  (.+)$", printed, re.MULTILINE)
    return {name: float(error) for error, name in rows}


def check_that_damage_is_found(store, traces, verify, *scorer):
    """Both leave every invariant as it was."""
    name = traces[0].rollout_id

    def change_a_logprob(call):
        (first,) = struct.unpack("<f", call.reply.logprobs[:4])
        call.reply.logprobs = struct.pack("<f", first - 0.01) + call.reply.logprobs[4:]

    edit_call(store, name, traces[0].spans[0].call_id, change_a_logprob)
    printed = verify(name, *scorer, status=1)
    assert largest(printed)[f"{name}, trace 0"] == pytest.approx(0.01, abs=1e-3)
    assert "bfloat16" in printed
    verify(name, *scorer, "--tolerance", 0.02)
    verify(name, *scorer, "--tolerance", 0.02, "--mean-tolerance", 2e-4, status=1)

    def change_a_prompt_token_and_the_version(call):
        call.added_token_ids = (
            call.added_token_ids[:20] + b"\x07\x01\0\0" + call.added_token_ids[24:]
        )
        call.ClearField("weight_versions")
        call.weight_versions.add(version="other", end=call.usage.sampled_tokens)

    edit_call(store, name, traces[2].spans[0].call_id, change_a_prompt_token_and_the_version)
    verify(name)
    printed = verify(name, *scorer, "--tolerance", 0.02, status=1)
    assert re.findall(r"logprobs: trace (\d)", printed) == ["2"]
    errors = largest(printed)
    assert errors["compaction"] == errors["other"] > 0.02 > 1e-3 > errors[f"{name}, trace 1"]
    printed = verify(name, *scorer, "--weight-version", "other", status=1)
    assert f"Recomputed {traces[2].loss_mask.sum()} logprobs" in printed


def test_in_process(serve, tmp_path):
    with serve() as (client, verify):
        plain, cooled, cut = play(client), play(client, temperature=0.6), play(client, top_k=5)
        raw = play(client, top_k=5, raw_logprobs=True)
        report = verify("--model", SMOL)
        tokens = sum(traces[0].rollout_trained_tokens for traces in (plain, cooled, raw))
        assert f"Recomputed {tokens} logprobs" in report
        assert (
            f"({cut[0].rollout_trained_tokens} of the trained tokens): recorded after top_k"
            in report
        )
        check_that_damage_is_found(tmp_path / "a.db", plain, verify, "--model", SMOL)

        other = shutil.copytree(Path(hf_hub_download(SMOL, "config.json")).parent, tmp_path / "m")
        with (other / "tokenizer.json").open("a") as file:
            file.write(" ")
        assert "the rollout pinned" in verify("--model", other, status=2)
    print(report)


def test_in_process_with_images(serve, tmp_path):
    with serve(model=SMOL_VLM, image_options_json=json.dumps(WHOLE)) as (client, verify):
        strategy = {"trigger": {"images": 1}, "steps": [{"drop_images": {"keep": 1}}]}
        sampling = {"max_tokens": 4, "seed": 0, "temperature": 0.8}
        rollout = client.start_rollout("r", strategy=strategy, sampling=sampling)
        rollout.generate([user("Say each screen's colour.")])
        rollout.generate([showing(png(0))], call_id="red")
        rollout.generate([showing(png(1))], call_id="green")
        rollout.finish(1.0)
        traces = client.get_traces("r")
        report = verify("--model", SMOL_VLM)
        assert f"Recomputed {traces[0].rollout_trained_tokens} logprobs.\nPassed.\n" in report

        def show_the_other_image(call):
            call.images[0].digest = traces[0].images[0].digest

        edit_call(tmp_path / "a.db", "r", "green", show_the_other_image)
        verify()
        assert re.findall(r"logprobs: trace (\d)", verify("--model", SMOL_VLM, status=1)) == ["1"]
    print(report)


def test_on_vllm(serve, tmp_path):
    with stock_vllm() as url, serve(engines=[url]) as (client, verify):
        plain, raw = play(client), play(client, temperature=0.7, raw_logprobs=True)
        full = client.start_rollout("full")
        assert full.generate(token_ids=[100] * 511).usage.sampled_tokens == 1
        full.finish()
        report = verify("--engine", url)
        tokens = plain[0].rollout_trained_tokens + raw[0].rollout_trained_tokens
        assert f"Recomputed {tokens} logprobs" in report
        assert "(1 of the trained tokens): past the 511 tokens" in report
        assert f"Recomputed {tokens + 1} logprobs" in verify("--model", SMOL)
        check_that_damage_is_found(tmp_path / "a.db", plain, verify, "--engine", url)
    print(report)
